"""What the kernels over `[tokens, heads, head_size]` share: their tiles, and how a head is cut.

A tile's rows are neighbouring heads, which run on from one token to the next. So `rows` tokens make
as many tiles as a token has heads, and each tile is full, whether there is one head or 71. One grid
serves several tensors: its second axis counts the tiles of them all.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

from rocke import ArgumentError, expr
from rocke.dsl import Tensor, Tile, arange, current_target, f32, full, grid, i32, stack, u32, where
from rocke.family import ALIGNMENT, Binding, Config, Constant, DType, Signature, Size, choice
from rocke.layout import Layout, steps
from rocke.rows import FLOATS

MOST_HEADS, MOST_HEAD_SIZE = 2**20, 8192
_NO_HEAD = 2**29
INDICES = ("int64", "int32")

Pair = tuple[Tile, Tile]


class Heads(Signature):
    """The base of a signature whose tensors have some heads for each token."""

    tokens = Size()
    head_size = Constant(at_most=MOST_HEAD_SIZE)
    dtype = DType(FLOATS)


class HeadTiling(Config):
    """`vectors` is how many accesses of 16 bytes a thread makes to each tensor, at least."""

    waves = choice(2, 1, 4, 8)
    vectors = choice(2, 1, 4, 8)

    @classmethod
    def usual(cls, head_size: Any) -> Self:
        """For a candidate. It reads no count of tokens, so one kernel serves prefill and decode."""
        return cls(waves=expr.where(head_size > 1024, 8, 2))


def heads_per_thread(heads: Any, head_size: Any, rotary_dim: Any) -> Constant:
    """Declares how many of a token's heads a thread takes, with one load of their angles."""
    fits = (head_size <= 512) & (rotary_dim * 2 > head_size)
    usual = expr.where(fits & (heads > 1), 2, 1)
    return Constant(usual, values=(1, 2), option=False, help="The heads that share their angles")


def tiles_of(group: Any, *heads: Any) -> Any:
    """The length of the grid's second axis, for tensors with those counts of heads."""
    return sum(expr.ceil_div(count, group) for count in heads)


class Head:
    """A head, cut into pieces of one width so that a thread holds both elements of each pair.

    A piece is a tile over `rows` and `d`, with zeros past its end. Those that rotate come first.

    Attributes:
        rows: The rows in a tile. Each is one head, or else a `group` of one token's heads.
    """

    def __init__(
        self, config: HeadTiling, dtype: Any, head_size: int, rotary_dim: int = 0,
        is_neox: bool = False, offset: int = 0, group: int = 1,
    ) -> None:  # fmt: skip
        self._half, self._is_neox, self._group = rotary_dim // 2, is_neox, group
        turning = self._half if is_neox else rotary_dim
        self._width = width = max(_power(turning or head_size), _power(head_size) // 8, 4)
        starts = range(offset, offset + rotary_dim, turning or 1)
        self._columns = [_columns(width, start, turning) for start in starts]
        for start in range(rotary_dim, head_size, width):
            self._columns.append(_columns(width, start, head_size - start))
        self._vector = min(ALIGNMENT // dtype.bytes, width)
        self._threads = config.waves * current_target().wave_size
        each = max(config.vectors // len(self._columns), 1) * self._vector
        self.rows = max(self._threads * _power(each) // width, 2)

    def grid(self, heads: str, tokens: str = "tokens") -> tuple[Tile, Tile]:
        """This workgroup's first token, and the number of its tile along the axis `heads`."""
        blocks: Any = {tokens: self.rows, heads: 1}
        own, tile = grid(**blocks)
        return own.start, tile

    def tiles(self, heads: Tile) -> Tile:
        """How many tiles a tensor with so many heads has along that axis."""
        return (heads + (self._group - 1)) // self._group

    def locate(self, first_token: Tile, tile: Tile, heads: Tile) -> Pair:
        """The token of each row, and its head or heads, in that tile of a tensor with so many."""
        row, count = (tile * self.rows + arange(rows=self.rows)).to(u32), self.tiles(heads)
        token = row // count.to(u32)
        own = (row - token * count.to(u32)).to(i32)
        if self._group > 1:
            own = arange(group=self._group) * count + own
            own = where(own < heads, own, _NO_HEAD)
        return first_token + token.to(i32), own

    def load(self, tensor: Tensor, *at: Tile) -> list[Tile]:
        """The pieces. The axis that comes first in a load goes to registers, so that is `group`."""
        at = (full(at[0], at[-1]), *at[1:]) if at else at
        return [tensor.at[(*at, d)].load(mask=mask) for d, mask in self._columns]

    def store(self, tensor: Tensor, at: Sequence[Tile], pieces: Sequence[Tile]) -> None:
        for (d, mask), piece in zip(self._columns, pieces, strict=True):
            tensor.at[(*at, d)].store(piece, mask=mask)

    def angles(self, cos_sin_cache: Tensor, position: Tile) -> Pair:
        """The cosine and the sine for each pair, from a table that has them side by side."""
        pairs = self._width if self._is_neox else self._width // 2
        halves = (_columns(pairs, start, self._half) for start in (0, self._half))
        cos, sin = (cos_sin_cache.at[position, d].load(mask=mask) for d, mask in halves)
        return cos.to(f32), sin.to(f32)

    def pairs(self, pieces: Sequence[Tile]) -> Pair:
        """The first and the second element of each pair, in fp32."""
        if self._is_neox:
            return pieces[0].to(f32), pieces[1].to(f32)
        both = pieces[0].to(f32).split("d", side=2)
        return both.take("side", 0), both.take("side", 1)

    def rotated(self, pieces: Sequence[Tile], cos: Pair, sin: Pair) -> list[Tile]:
        """The pieces, with each pair (x, y) as (x cos[0] - y sin[0], y cos[1] + x sin[1])."""
        x, y = self.pairs(pieces)
        turned = x * cos[0] - y * sin[0], y * cos[1] + x * sin[1]
        own = turned if self._is_neox else [stack(side=turned).merge("d", "side")]
        return [*own, *pieces[len(own) :]]

    def sum(self, pieces: Sequence[Tile]) -> Tile:
        """The sum over each head, in an order that no stride changes."""
        first, *others = pieces
        bases = [*steps("d", self._vector, self._width), *steps("rows", 1, self.rows)]
        bases += steps("group", 1, self._group)
        lanes, threads = (n.bit_length() - 1 for n in (current_target().wave_size, self._threads))
        own = (*steps("d", 1, self._vector), *bases[threads:])
        layout = Layout(first.shape, own, bases[:lanes], bases[lanes:threads])
        return sum(others, first).in_layout(layout).sum("d")


def _power(size: int) -> int:
    """The least power of two that is not below it."""
    return 1 << (size - 1).bit_length()


def _columns(width: int, start: int, count: int) -> tuple[Tile, Tile | None]:
    """The indices of a piece, and its mask if it has fewer columns than `width`."""
    d = arange(d=width)
    return d + start, d < count if count < width else None


def bind_heads(call: Binding, name: str, heads: str, lead: Sequence[int]) -> None:
    """Binds a tensor that is updated, of the shape `lead` and then its heads, flattened or not."""
    array, size = call.array(name), call.fields["head_size"]
    last = array.shape[len(lead) :]
    is_flat = len(last) == 1 and last[0] % size == 0
    if array.shape[: len(lead)] != tuple(lead) or not (is_flat or last[1:] == (size,)):
        tokens = "".join(f"{each}, " for each in lead)
        raise ArgumentError(
            f"{name} has the shape {array.shape}, but needs ({tokens}heads * {size}) or "
            f"({tokens}heads, {size}), with a token for each position"
        )
    call.result(name, array.shape, array.dtype)
    if is_flat:
        step = array.strides[-1]
        array = array.view((*lead, last[0] // size, size), (*array.strides[:-1], step * size, step))
    call.tensors[name], call.sizes[heads] = array, array.shape[-2]
