"""The tensors that are fused into a product: the scales, the bias and the epilogue's inputs."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np

from rocke import ArgumentError
from rocke.expr import Expr, Term, ceil_div, field, gcd, maximum, where
from rocke.family import ALIGNMENT, Binding, Declaration, broadcast_to, is_number, is_one_of
from rocke.plugin import Axis, Fact, Input, Tensor, choices, scalar_type
from rocke_family_gemm._inputs import (
    BEFORE_ACTIVATION,
    GATED,
    KINDS,
    LEAST_AXES,
    NUMBER,
    SCALES,
    Kind,
    read_inputs,
)
from rocke_family_gemm._signature._matrices import IS_GATED, MAX_SIZE, Stack

_LONGEST_VECTOR = 8
_BY_ROWS = field("order_c") == "R"
_LENGTHS = {"m": where(_BY_ROWS, field("outer_c"), field("inner_c")), "n": field("N")}

PLACEMENT = ("batch_stride", "ld", "inc", "align", "value")
"""The fields of each input. `inc` steps along its one axis. With two, it steps along C's inner
axis, and `ld` along the other. For blocks, it steps along K. `value` is that of a number."""


class Fused(Stack):
    """An input in `KINDS`. By default it is dense, and the batch shares it unless `stacked`."""

    number = float

    def __init__(self, name: str, *, stacked: Term = False) -> None:
        self._kinds, self._stacked, self._kind = KINDS[name], stacked, field(f"inputs.{name}")
        dtypes = dict.fromkeys(x.dtype for x in self._kinds.values() if x.dtype != NUMBER)
        super().__init__(dtypes=tuple(dtypes), optional=True)

    @property
    def kinds(self) -> Sequence[str]:
        return tuple(self._kinds)

    def read_kind(self, word: str) -> str:
        if word not in self._kinds:
            raise ArgumentError(f"{self.name} cannot be {word!r:.40}; {choices(word, self._kinds)}")
        return word

    def _is(self, holds: Callable[[Kind], object]) -> Term:
        words = [word for word, kind in self._kinds.items() if holds(kind)]
        return bool(words) and is_one_of(self._kind, words)

    def _by_kind(self, value: Callable[[Kind], Term], absent: Term = 0) -> Expr:
        term = absent
        for word, kind in self._kinds.items():
            term = term if (own := value(kind)) is absent else where(self._kind == word, own, term)
        return where(self._kind == "", absent, term)

    def _field(self, prefix: str) -> Expr:
        return field(f"{prefix}_{self.name}")

    def _length(self, axis: str) -> Expr:
        if axis == "n" and self.name not in BEFORE_ACTIVATION:
            return where(IS_GATED, field("N") // 2, field("N"))
        return _LENGTHS[axis]

    def _blocks(self, kind: Kind) -> tuple[Term, Term]:
        """How many blocks of scales there are across K, and along it."""
        return kind.blocks_along(self._length(kind.axes[0])), ceil_div(field("K"), kind.block[1])

    @property
    def _values(self) -> Expr:
        """How many values it has for one matrix."""
        return self._by_kind(
            lambda x: math.prod(self._blocks(x) if x.block else map(self._length, x.axes))
        )

    @property
    def itemsize(self) -> Term:
        return self._by_kind(lambda x: 4 if x.dtype == NUMBER else scalar_type(x.dtype).bytes, 4)

    def steps(self) -> Iterator[Declaration]:
        name, is_scale = self.name, self.name in SCALES
        stride = functools.partial(Input, least=-MAX_SIZE - 1, most=MAX_SIZE)
        dense = 0 if self._stacked is False else where(self._stacked, self._values, 0)
        yield stride(f"batch_stride_{name}", default=dense)
        if is_scale:
            yield Fact(f"block_{name}", self._by_kind(lambda x: x.block[1] if x.block else 0))
        blocks = ceil_div(field("K"), maximum(self._field("block"), 1))
        yield stride(f"ld_{name}", default=blocks if is_scale else field("inner_c"))
        yield stride(f"inc_{name}", default=1)
        yield Input(f"align_{name}", default=ALIGNMENT, least=1 if is_scale else 2, most=MAX_SIZE)
        yield Input(f"value_{name}", float, 1.0)

    @property
    def longest_vector(self) -> Expr:
        """The elements in its longest access along C's inner axis, or 0 if it has none."""
        is_matrix, aligned = self._is(lambda x: x.axes == "mn"), self._field("align")
        along_n, along_m = self._is(lambda x: x.axes == "n"), self._is(lambda x: x.axes == "m")
        is_inner = self.is_given & (where(_BY_ROWS, along_n, along_m) | is_matrix)
        # A vector of over 16 bytes is read in parts.
        size = where(self._is(lambda x: x.dtype == "fp32"), 4, 2)
        elements = where(aligned % ALIGNMENT == 0, _LONGEST_VECTOR, ceil_div(aligned, size))
        whole = gcd(elements, where(is_matrix, self._field("ld"), 0), self._field("batch_stride"))
        return where(is_inner, where(self._field("inc") == 1, whole, 1), 0)

    @property
    def is_near(self) -> Expr:
        """Whether 32 bits reach across any tile of it."""
        lead, step = self._field("ld"), self._field("inc")
        return (self._kind == "") | (lead >= 0) & (step >= 0) & (lead + step <= 2**20)

    def extent(self) -> Sequence[Axis]:
        """Its extent for C callers. The axes go with C's, but a block scale's last is along K."""
        lead, step = self._field("ld"), self._field("inc")

        def axis(number: int, by_rows: str, by_columns: str, stride: Expr) -> Axis:
            def stride_of(kind: Kind) -> Term:
                along = (step if kind.axes == x else 0 for x in (by_rows, by_columns))
                return stride if len(kind.axes) == 2 else where(_BY_ROWS, *along)

            size = where(_BY_ROWS, self._length(by_rows), self._length(by_columns))
            sizes = self._by_kind(lambda x: self._blocks(x)[number] if x.block else size, size)
            return Axis(sizes, self._by_kind(stride_of))

        batch = Axis(field("batch"), self._field("batch_stride"))
        return batch, axis(0, "m", "n", lead), axis(1, "n", "m", step)

    def state(self, array: Tensor, fields: dict[str, Any]) -> None:
        """States where it lies. The stride of an axis with one element must not spoil a vector."""
        if not array.size:
            return
        batch, rows, columns = (
            stride // array.itemsize if size > 1 else 0
            for size, stride in zip(array.shape, array.strides, strict=True)
        )
        kind = read_inputs(fields["inputs"])[self.name]
        lead, step = {
            "": (0, 1),
            "m": (0, rows),
            "n": (0, columns),
            "mk": (rows, columns),
            "nk": (columns, rows),
            "mn": (rows, columns) if fields["layout"][2] == "R" else (columns, rows),
        }[kind.axes]
        values = batch, lead, step, math.gcd(array.address, ALIGNMENT)
        fields |= {f"{x}_{self.name}": n for x, n in zip(PLACEMENT, values, strict=False)}


def access_steps(*inputs: Fused) -> tuple[Fact, ...]:
    """How long the accesses to all the inputs can be, and whether they are all near."""
    has_none, vectors = field("inputs") == "", (each.longest_vector for each in inputs)
    are_near = functools.reduce(operator.and_, (each.is_near for each in inputs))
    return (
        Fact("vector_inputs", where(has_none, 1, gcd(_LONGEST_VECTOR, field("inner_c"), *vectors))),
        Fact("near_inputs", has_none | are_near),
    )


def bind_fused(
    call: Binding, a: Tensor, b: Tensor, spread: Callable[[str, Tensor], Tensor]
) -> list[str]:
    """Binds the fused inputs that the call has, and gives the names of the arrays among them.

    Args:
        a, b: The operands, with the same batch axes.
        spread: Broadcasts an input that is no scale to a stack of matrices.
    """
    planned = read_inputs(call.planned.inputs if call.planned else "")
    readings = _block_readings(call.given.get("scale_b_blocks"), call.fields.get("activation"))
    scaled = {"scale_a": (*a.shape[:-1], call.fields["K"])}
    scaled["scale_b"] = (*b.shape[:-2], call.fields["K"], b.shape[-1])
    for name in filter(call.given.__contains__, KINDS):
        if not isinstance(call.given[name], Tensor):
            kind = Kind(NUMBER, "")
            call.fields[f"value_{name}"] = _number(name, call.given.pop(name))
        elif name in SCALES:
            own = scaled[name], planned.get(name), readings if name == "scale_b" else (False,)
            kind, call.tensors[name] = _scale(name, call.array(name), *own)
        else:
            matrices = spread(name, call.array(name))
            kind, call.tensors[name] = _spread_of(name, matrices, planned.get(name))
        call.kinds[name] = next(word for word, each in KINDS[name].items() if each == kind)
    return [name for name in KINDS if name in call.tensors]


def _number(name: str, value: Any) -> float:
    """A number as an fp32. Calls are recognised by equality, so -0 becomes 0."""
    if not is_number(value):
        raise ArgumentError(f"{name} is a {type(value).__name__}; pass an array or a number")
    try:
        with np.errstate(over="ignore"):
            return float(np.float32(value)) + 0.0
    except (OverflowError, ValueError, TypeError):
        raise ArgumentError(f"{name} is {value!r:.40}; pass a number that a float holds") from None


def _block_readings(scale_b_blocks: object, activation: object) -> tuple[bool, ...]:
    """What `Kind.by_halves` may be for `scale_b`, from the caller's options."""
    is_gated, words = activation == GATED, ("whole", "halves")
    if scale_b_blocks is None:
        return (False, True) if is_gated else (False,)
    if not (isinstance(scale_b_blocks, str) and scale_b_blocks in words):
        known = choices(str(scale_b_blocks), words)
        raise ArgumentError(f"scale_b_blocks {scale_b_blocks!r:.40} is unknown; {known}")
    if scale_b_blocks == "halves" and not is_gated:
        raise ArgumentError(f"scale_b_blocks is 'halves', but b has halves only with {GATED}")
    return (scale_b_blocks == "halves",)


def _scale(
    name: str,
    scale: Tensor,
    operand: tuple[int, ...],
    planned: Kind | None,
    readings: Collection[bool],
) -> tuple[Kind, Tensor]:
    """A scale's kind and matrices. Its shape tells the kind, but for blocks across a gate."""
    *batch, rows, columns = operand
    turn = 1 if SCALES[name] == "m" else -1
    length, depth = (rows, columns)[::turn]
    given = scale.shape

    def is_offered(kind: Kind) -> bool:
        if kind.block and kind.block[0] > 1 and length % (2 * kind.block[0]):
            return kind.by_halves in readings
        return not kind.by_halves or kind == planned  # Both readings mean the same here.

    kinds = [x for x in KINDS[name].values() if x.dtype == scale.dtype and is_offered(x)]
    if len(given) < 2:
        scale = scale.view((scale.size, 1)[::turn], (sum(scale.strides), 0)[::turn])

    def shape_of(kind: Kind) -> tuple[int, ...]:
        if kind.block:
            return (kind.blocks_along(length), -(-depth // kind.block[1]))[::turn]
        return (length if kind.axes else 1, 1)[::turn]

    matching = [kind for kind in kinds if shape_of(kind) == scale.shape[-2:]]
    if len(given) < 2 and scale.size not in (1, length):
        matching = []  # or one for each matrix of a batch could pass for one for each block
    if not matching:
        words = {kind: word for word, kind in KINDS[name].items()}
        known = ", ".join(f"{shape_of(kind)} for {words[kind]}" for kind in kinds)
        raise ArgumentError(
            f"{name} has the shape {given}; for an operand of {(rows, columns)}, pass {known}"
        )
    is_covered = planned in matching or (planned in kinds and not matching[0].axes)
    kind = planned if planned and is_covered else matching[0]
    if kind != planned and kind._replace(by_halves=not kind.by_halves) in matching:
        size, half = kind.block[0], length // 2
        raise ArgumentError(
            f"{name} has the shape {given}, which fits two readings with {GATED}: blocks of {size} "
            f"that run through all {length} columns of b, or that begin anew in each half of "
            f"{half}; pass scale_b_blocks='whole' for the first, or 'halves' for the second"
        )
    return kind, broadcast_to(name, scale, (*batch, *shape_of(kind)))


def _spread_of(name: str, matrices: Tensor, planned: Kind | None) -> tuple[Kind, Tensor]:
    """An input's kind, or the plan's if that can read it: one for elements can read a row.

    The array keeps one element along each axis that it does not vary along, so a copy is small.
    """
    varying = (axis for axis, stride in zip("mn", matrices.strides[-2:], strict=True) if stride)
    axes = "".join(sorted({*varying, *LEAST_AXES[name]}))
    axes = planned.axes if planned and {*axes} <= {*planned.axes} else axes
    *batch, m, n = matrices.shape
    shape = (*batch, m if "m" in axes else min(m, 1), n if "n" in axes else min(n, 1))
    return Kind(matrices.dtype, axes), matrices.view(shape, matrices.strides)
