"""A tensor as a kernel sees it: indexing it loads a tile, and assigning to that stores one."""

from __future__ import annotations

import functools
import math
import numbers
from typing import Any, NoReturn

from attrs import frozen

from rocke._trace._access import access_fields, own_edge, range_axis
from rocke._trace._advice import Advising
from rocke._trace._axes import Span, whole
from rocke._trace._collectives import filled, take
from rocke._trace._elementwise import (
    add,
    as_node,
    both,
    broadcast,
    convert,
    filling,
    floor_divide,
    inside,
    is_never_negative,
    joint_edges,
    joint_shape,
    less,
    mapped,
    modulo,
    node_of,
    select,
    with_edges,
)
from rocke._trace._graph import graph
from rocke._trace._nodes import Affine, Load, Map, Node, Storage, Store, Unpack, ancestors
from rocke._trace._shapes import coarsened, merge, split
from rocke._trace._tile import Range, Tile, integer, node, operand, scalar
from rocke._trace._types import DType, Narrow, held_as, widened
from rocke.ir import f32, i1, i8
from rocke.lang import Value, encode
from rocke.lang._tracer import fail

_INNER = "'"
"""The name of an axis that no author's can have."""


def _is_packed(dtype: DType) -> bool:
    return isinstance(dtype, Narrow) and dtype.per_byte > 1


class Tensor(Advising):
    """A tensor in global memory. `x[m, n]` loads a tile, and `y[m, n] = tile` stores one.

    There is an index for each axis, in the declared order. It is a `Range`, an integer, a slice of
    known length, `:` for the whole axis, or any tile of integers, which gathers or scatters. The
    tile has the axes of the indices. Outside the tensor, loads give 0 and stores do nothing; a
    negative index is outside too. `x.at[m, n]` has the other ways to use those elements.
    A slice keeps its length, so past the axis's end it has zeros, where a `Range` has no elements.

    An axis that is declared as `k/128` is indexed as `k` is, and each element stands for 128.
    """

    def __init__(self, storage: Storage) -> None:
        self.storage = storage

    @property
    def dtype(self) -> DType:
        return self.storage.dtype

    @property
    def at(self) -> _Indexer:
        return _Indexer(self.storage)

    def __getitem__(self, indices: Any) -> Tile:
        return self.at[indices].load()

    def __setitem__(self, indices: Any, value: Tile | float) -> None:
        self.at[indices].store(value)

    def __repr__(self) -> str:
        return f"<Tensor {self.storage.name}>"

    def _refuse(self, *_: object) -> NoReturn:
        name = self.storage.name
        fail(f"{name} is a tensor in memory; index it for a tile, as in {name}[m, n]")

    __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = __iter__ = __neg__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __pow__ = __abs__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = _refuse

    def __eq__(self, other: object) -> bool:
        return self._refuse() if isinstance(other, Tile | int | float) else self is other

    __hash__ = object.__hash__

    def _remedy(self, name: str) -> str:
        if name in ("shape", "size", "numel", "ndim"):
            return "its sizes go by the names of its axes, so use size(name)"
        if name in ("stride", "strides", "data_ptr"):
            return "it has no pointer or strides, so index it, as in x[m, n]"
        if hasattr(Elements, name):
            return f"name the elements first, as in x.at[m, n].{name}(...)"
        return "it is in memory, so index it for a tile, as in x[m, n]"


@frozen
class _Indexer:
    tensor: Storage

    def __getitem__(self, given: Any) -> Elements:
        tensor, items = self.tensor, list(given) if isinstance(given, tuple) else [given]
        axes = [tensor.groups.get(axis, (axis, 1))[0] for axis in tensor.axes]
        rest = next((at for at, item in enumerate(items) if item is Ellipsis), len(items))
        del items[rest : rest + 1]
        if len(items) > len(axes):
            fail(f"{tensor.name} has the axes {axes}, but is given {len(items)} indices")
        items[rest:rest] = [slice(None)] * (len(axes) - len(items))
        names = [item.name for item in items if isinstance(item, Range)]
        if names != axes and sorted(names) == sorted(axes):
            fail(f"{tensor.name} has the axes {axes}, but is indexed by {names}; keep its order")
        return Elements(tensor, tuple(map(self._index, axes, items)))

    def __setitem__(self, *_: object) -> NoReturn:
        name = self.tensor.name
        fail(f"store by {name}[m, n] = tile, or by {name}.at[m, n].store(tile, mask=...)")

    def _index(self, axis: str, item: Any) -> Node:
        what = f"{self.tensor.name}'s index along {axis!r}"
        if isinstance(item, Span):
            fail(
                f"{what} is a run of stream-K, of no fixed length; loop from its start to its stop"
            )
        for given in (item.start, item.stop) if isinstance(item, slice) else (item,):
            if isinstance(given, numbers.Integral) and (place := int(given)) < 0:
                fail(f"{what} has {place}; to count from the end, use size({axis!r}) - {-place}")
        if not isinstance(item, slice):
            return integer(item, what)
        if item.start is item.stop is item.step is None:
            return node(whole(axis))
        start = scalar(0 if item.start is None else item.start, what)
        stop = start if item.stop is None else scalar(item.stop, what)
        length = Affine.of(stop) - Affine.of(start)
        if item.step is not None or length.terms or length.constant < 1:
            fail(
                f"{what} is a slice with a step, or with no constant length; compute the indices "
                "from a range, as in 2 * n + 1 or n.before(stop)"
            )
        return Range(axis, length.constant, start).node


@frozen(eq=False)
class Elements(Advising):
    """Some elements of a tensor, as `x.at[m, n]` names them.

    Where a `mask` is false, an element is left alone. So it is where the value does not
    exist. The atomic operations act once for each element of the indices, in no fixed order, and
    give what the tensor held.
    """

    _tensor: Storage
    _indices: tuple[Node, ...]

    def load(self, *, fill: Tile | float = 0, mask: Tile | None = None) -> Tile:
        """The tile, with `fill` for what is masked or lies outside the tensor.

        Integers are promoted if their type cannot hold the `fill`.
        """
        tensor, chosen = self._tensor, self._mask(mask)
        if tensor.groups:
            result = self._load_groups()
            result = select(chosen, result, graph().constant(0, result.dtype)) if chosen else result
        else:
            result = graph().add(Load(dtype=tensor.dtype, **self._fields(chosen)))
        filler = operand(fill, "the fill")
        if isinstance(filler, Node) or filler != 0 or math.copysign(1, filler) < 0:
            tests = [*self._bounds(), *filter(None, [chosen, inside(result.edges)])]
            result = filling(functools.reduce(both, tests) if tests else None, result, filler)
        return Tile(result)

    def store(self, value: Tile | float, *, mask: Tile | None = None) -> None:
        """Rounds the tile to the tensor's type, and writes it."""
        self._write(None, value, mask)

    def atomic_add(self, value: Tile | float, *, mask: Tile | None = None) -> Tile:
        return self._write("add", value, mask)

    def atomic_min(self, value: Tile | float, *, mask: Tile | None = None) -> Tile:
        return self._write("min", value, mask)

    def atomic_max(self, value: Tile | float, *, mask: Tile | None = None) -> Tile:
        return self._write("max", value, mask)

    def atomic_and(self, value: Tile | int, *, mask: Tile | None = None) -> Tile:
        return self._write("and", value, mask)

    def atomic_or(self, value: Tile | int, *, mask: Tile | None = None) -> Tile:
        return self._write("or", value, mask)

    def atomic_xor(self, value: Tile | int, *, mask: Tile | None = None) -> Tile:
        return self._write("xor", value, mask)

    def atomic_exchange(self, value: Tile | float, *, mask: Tile | None = None) -> Tile:
        return self._write("exchange", value, mask)

    def _mask(self, mask: Tile | None) -> Node | None:
        if mask is not None and node(mask, "the mask").dtype != i1:
            fail(f"a mask is true or false, not {node(mask).dtype}; compare it with something")
        return None if mask is None else node(mask)

    @property
    def _axes(self) -> list[tuple[str, int, Node]]:
        """For each axis, the one that indexes it, how many of that an element is for, the index."""
        groups, pairs = self._tensor.groups, zip(self._tensor.axes, self._indices, strict=True)
        return [(*groups.get(axis, (axis, 1)), index) for axis, index in pairs]

    def _bounds(self) -> list[Node]:
        lower = [less(-1, x) for x in self._indices if not is_never_negative(Affine.of(x))]
        return [*lower, *(less(index, graph().parameter(axis)) for axis, _, index in self._axes)]

    def _edges(self) -> set[Affine]:
        """Those that an access keeps within, whatever its mask."""
        edges = set[Affine]()
        for axis, group, index in self._axes:
            own = {own_edge(axis, index), *index.edges}
            edges |= own
            if group > 1 and (along := _whole_groups(index, group)):
                edges |= {coarsened(edge, along, index.shape[along], group) for edge in own}
        return edges

    def _fields(self, mask: Node | None) -> dict[str, Any]:
        active, tensor, axes = graph(), self._tensor, self._axes
        positions = frozenset(
            own
            for own, (axis, _, index) in zip(tensor.axes, axes, strict=True)
            if active.positions.get(Affine.of(index).scalar) == axis
        )
        sweeps = [
            x for axis, _, index in axes if (x := active.sweeps.get(index)) and x.axis == axis
        ]
        is_swept = len(sweeps) == len(axes) and mask is None
        fields = access_fields(tensor, [_in_groups(*each) for each in axes], mask, positions)
        return {**fields, "sweeps": sweeps if is_swept else None}

    def _load_groups(self) -> Node:
        """Each element comes once for each index that it stands for."""
        tensor, indices = self._tensor, self._indices
        dtype = tensor.dtype
        result: Node = Load(dtype=i8 if _is_packed(dtype) else dtype, **self._fields(None))
        result.edges = ()
        graph().add(result)
        for number, (_, group, index) in reversed(list(enumerate(self._axes))):
            along = _whole_groups(index, group)
            if isinstance(dtype, Narrow) and _is_packed(dtype) and number == len(indices) - 1:
                inner = along or _INNER
                shape = {**result.shape, inner: 2 * result.shape.get(inner, 1)}
                bytes_ = broadcast(result, {**shape, inner: shape[inner] // 2})
                own = {"operands": (bytes_,), "shape": shape, "axis": inner, "packed": dtype}
                result = graph().add(Unpack(dtype=dtype.wide, **own))  # type: ignore[arg-type]
                result = result if along else take(result, _INNER, modulo(index, 2))
            elif along and group > 1:
                result = merge(broadcast(result, {_INNER: group}), along, _INNER)
        result, edges = (
            broadcast(result, joint_shape(x.shape for x in indices)),
            joint_edges(indices),
        )
        if isinstance(result, Unpack):  # It stays one, so that it can be unpacked to any type.
            result.edges = edges
        return with_edges(result, edges)

    def _write(self, atomic: str | None, value: Tile | float, mask: Tile | None) -> Tile:
        tensor, given = self._tensor, operand(value, "what is stored")
        if not tensor.is_output:
            fail(f"{tensor.name} is an input; declare it as Out, or as InOut to update it")
        dtype, chosen = tensor.dtype, self._mask(mask)
        if isinstance(dtype, Narrow) and _is_packed(dtype):
            given, dtype = self._packed(as_node(given), dtype, mask), i8
        is_float = widened(as_node(given).dtype).kind == "float"
        if is_float and widened(dtype).kind == "int" and dtype != i1:
            fail(
                f"{tensor.name} holds {dtype}, not floats; say how to round, as in rint(x).to(i32)"
            )
        stored = as_node(given, dtype)
        if atomic and (isinstance(tensor.dtype, Narrow) or held_as(dtype).bits < 16):
            fail(f"{tensor.name} holds {tensor.dtype}, which has no atomic operations")
        fields = self._fields(chosen)
        for axis, extent in stored.shape.items():
            if (wanted := fields["shape"].get(axis)) != extent:
                remedy = "index both by one range" if wanted else _remedy(stored, axis)
                has = f"{wanted} along it" if wanted else f"no such axis in {[*fields['shape']]}"
                fail(
                    f"the tile has {extent} along {axis!r}, but {tensor.name}'s indices have "
                    f"{has}; {remedy}"
                )
        if exists := inside(x for x in stored.edges if x not in self._edges()):
            fields = self._fields(both(chosen, exists) if chosen else exists)
        return Tile(graph().add(Store(dtype=dtype, operands=(stored,), atomic=atomic, **fields)))

    def _packed(self, values: Node, dtype: Narrow, mask: Tile | None) -> Node:
        index = self._indices[-1]
        along = _whole_groups(index, 2)
        if not along or (mask is not None and along in node(mask).shape):
            fail(
                f"{dtype} is stored in pairs, so by an unmasked range that starts at an even index"
            )
        edges = joint_edges([values, index])
        wide = with_edges(broadcast(convert(values, f32), index.shape), edges)
        cuts_a_pair = any(
            x.scalar.multiple % 2 or len(x.tiles) > 1 for x in edges if along in x.axes
        )
        wide = filled(wide, [along], 0) if cuts_a_pair else wide
        pairs = split(with_edges(wide, ()), along, _INNER, 2)

        def pack(low: Value, high: Value) -> Value:
            order = [at + half for at in range(low.length) for half in (0, low.length)]
            return encode(low.pick(order, then=high), dtype.name).to(i8)

        packed = mapped("pack", pack, i8, take(pairs, _INNER, 0), take(pairs, _INNER, 1))
        return with_edges(packed, (coarsened(x, along, index.shape[along], 2) for x in edges))


def _remedy(stored: Node, axis: str) -> str:
    """For a stored tile's stray axis. Summing it would be wrong if a scale has brought it."""
    copies = (x for x in ancestors(stored) if isinstance(x, Map) and x.name == "copy")
    for copy in sorted(copies, key=lambda x: x.number):
        if isinstance(load := copy.operands[0], Load) and copy.size > load.size:
            for group in (n for own, n in load.tensor.groups.values() if own == axis):
                return (
                    f"{load.tensor.name} gives its element for each of the {group} along {axis!r}, "
                    "so for just one, index it by the range's `.start`; or else reduce the tile"
                )
    return f"reduce the tile, or rename() its axis, or index by a range along {axis!r}"


def _whole_groups(index: Node, group: int) -> str | None:
    """The axis along which it runs through whole groups, if it does."""
    along, is_power = range_axis(index), group.bit_count() == 1
    if along and is_power and not (index.shape[along] % group or _start(index).multiple % group):
        return along
    return None


def _start(index: Node) -> Affine:
    return Affine.of(index).scalar


def _in_groups(axis: str, group: int, index: Node) -> Node:
    """The index of each element's group, and only one for a group that the tile has whole."""
    if group == 1:
        return index
    along, start = range_axis(index), _start(index)
    size = index.shape[along] if along else 0
    if not along or not (_whole_groups(index, group) or group % size == start.multiple % size == 0):
        return floor_divide(index, group)
    if any(times % group for times in (start.constant, *dict(start.terms).values())):
        first = floor_divide(node_of(start), group)
        first.multiple = start.multiple // group if start.multiple % group == 0 else 1
    else:
        terms = frozenset((term, times // group) for term, times in start.terms)
        first = node_of(Affine(terms, start.constant // group))
    if not _whole_groups(index, group):
        return first
    edges = (x for x in index.edges if x != own_edge(axis, index))
    groups = add(first, graph().coordinates(along, size // group))
    return with_edges(groups, (coarsened(edge, along, size, group) for edge in edges))
