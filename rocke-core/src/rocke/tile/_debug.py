"""Prints, assertions and watches. `rocke._debug_sites` has the form of their records."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from attrs import frozen

from rocke._debug_sites import HEADER, Field, Kind, Site
from rocke._dtypes import dtype_name, scalar_type
from rocke._errors import ArgumentError
from rocke.ir import Type, Vector, i1, i8, i32, i64
from rocke.ir._types import signed
from rocke.lang import Value, atomic, block_id, branch, const, load, store, thread_id, when
from rocke.lang._tracer import fail, here, tracer
from rocke.tile._addressing import require_workgroup
from rocke.tile._tile import Tile


@frozen(eq=False)
class Shown:
    """A tile or a value to print or to watch, with a `dtype` or an `inside` of its own."""

    item: Tile | Value
    dtype: object = None
    inside: Tile | None = None


def debug_print(*items: object, dtype: object = None, inside: Tile | None = None) -> None:
    """Print a line for each workgroup that gets here, once the launch has ended.

    The lines come in the order of the workgroups, and then of execution. A tile is shown as a NumPy
    array. A value is shown once if the threads that got here agree, and otherwise for each.
    Anything else is shown as its `str`, which is taken while the kernel is traced.

    Args:
        dtype: How to read the tiles and values that are stored as that type is, such as "fp8".
        inside: An i1 tile of the elements that exist. The others are masked.
    """
    _Recorder("print", items, dtype, inside).append("records")


def debug_assert(
    condition: Tile | Value | bool,
    *message: object,
    dtype: object = None,
    inside: Tile | None = None,
) -> None:
    """Make the launch raise `rocke.DeviceAssertionError` unless all of the i1 `condition` holds.

    The kernel runs on. The error is for the first failure of the lowest workgroup that has one. Its
    message is as for `debug_print`, but with the failing thread's values, and the failing element
    of each tile that has no other axes than the condition.

    Args:
        dtype: As for `debug_print`.
        inside: An i1 tile of the elements that exist. The others pass.
    """
    if isinstance(condition, bool):
        condition = const(condition, i1)
    if not isinstance(condition, Tile | Value) or condition.dtype != i1:
        found = condition.dtype if isinstance(condition, Tile | Value) else repr(condition)
        fail(f"a condition is an i1, not {found}; compare it with something")
    failing: Tile | Value = ~condition
    if inside is not None:
        failing = _require_mask(inside) & failing
    recorder = _Recorder("assert", (Shown(failing), *message), dtype, inside)

    def record_if_first() -> None:
        # Each thread's word holds the lowest workgroup in which it has failed. So later failures
        # take no room, and the lowest workgroup's first one is always recorded.
        lowest, workgroup = _buffer() + HEADER.itemsize + thread_id() * 8, _workgroup()
        when(workgroup < atomic("min", lowest, workgroup), lambda: recorder.append("failures"))

    chunks = failing.chunks if isinstance(failing, Tile) else [failing]
    anywhere = functools.reduce(operator.or_, chunks)
    elements = list(anywhere) if isinstance(anywhere.type, Vector) else [anywhere]
    when(functools.reduce(operator.or_, elements), record_if_first)


def watch(
    name: str, item: Tile | Value | Shown, *, dtype: object = None, inside: Tile | None = None
) -> None:
    """Under `with rocke.emulate() as run:`, add `item` to the list `run.tiles[name][workgroup]`.

    A tile becomes a NumPy array with its layout's axes, in their order. A value becomes one with an
    entry for each thread, which is masked for those that did not get here. Elsewhere nothing is
    recorded. `dtype` and `inside` are as for `debug_print`.
    """
    if not isinstance(name, str):
        fail(f"a watch's name is text, not {name!r}")
    if not isinstance(item, Tile | Value | Shown):
        fail(f"only a tile or a traced value can be watched, not {item!r}")
    recorder = _Recorder("watch", (name, item), dtype, inside)
    when(load(_header("is_watching"), i64) != 0, lambda: recorder.append("records"))


def _buffer() -> Value:
    return Value(tracer().debug_buffer)


def _header(name: str) -> Value:
    assert HEADER.fields
    return _buffer() + HEADER.fields[name][1]


def _workgroup() -> Value:
    x, y, z = (block_id(axis).to(i64) for axis in "xyz")
    return (z * load(_header("grid_y"), i64) + y) * load(_header("grid_x"), i64) + x


def _require_mask(inside: object) -> Tile:
    if not isinstance(inside, Tile) or inside.dtype != i1:
        found = f"one of {inside.dtype}" if isinstance(inside, Tile) else repr(inside)
        fail(f"`inside` is a tile of i1, not {found}")
    return inside


def _storage(dtype: object) -> Type:
    """The IR's type for it, which has no sign."""
    try:
        storage: Type = signed(scalar_type(dtype))
    except ArgumentError as error:
        fail(str(error))
    return storage


def _shown(items: Sequence[object], dtype: object, inside: Tile | None) -> list[Shown | str]:
    """The items, with the keywords given to each of them that they apply to."""
    storage = None if dtype is None else _storage(dtype)
    bare = [item for item in items if isinstance(item, Tile | Value)]
    if storage and all(signed(item.dtype) != storage for item in bare):
        fail(f"{dtype_name(dtype)} is stored as {storage}, but no tile or value here is")

    def shown(item: object) -> Shown | str:
        if isinstance(item, Tile | Value):
            own = dtype if signed(item.dtype) == storage else None
            return Shown(item, own, inside if isinstance(item, Tile) else None)
        return item if isinstance(item, Shown) else str(item)

    return list(map(shown, items))


class _Recorder:
    """Declares a site, and writes the running thread's record of it."""

    def __init__(
        self, kind: Kind, items: Sequence[object], dtype: object, inside: Tile | None
    ) -> None:
        self._fields: list[Field] = []
        self._chunks: list[Sequence[Value]] = []
        if inside is not None:
            _require_mask(inside)
        parts = [x if isinstance(x, str) else self._add(x) for x in _shown(items, dtype, inside)]
        active = tracer()
        loops = tuple(first for first, _ in active.loops)
        self._number = len(active.debug_sites)
        active.debug_sites.append(Site(kind, here(), tuple(parts), tuple(self._fields), loops))

    def _add(self, shown: Shown) -> int:
        """Gives the number of its field."""
        item, inside = shown.item, None
        if not isinstance(item, Tile | Value):
            fail(f"Shown takes a tile or a traced value, not {item!r}")
        if shown.dtype is not None and (storage := _storage(shown.dtype)) != signed(item.dtype):
            fail(f"{dtype_name(shown.dtype)} is stored as {storage}, not as {item.dtype}")
        if shown.inside is not None:
            mask = _require_mask(shown.inside).layout.shape
            own = item.layout.shape if isinstance(item, Tile) else fail("a value has no `inside`")
            if any(own.get(axis, extent) != extent for axis, extent in mask.items()):
                fail(f"`inside` is {dict(mask)}, which does not fit a tile of {dict(own)}")
            inside = self._add(Shown(shown.inside))

        if isinstance(item, Tile):
            require_workgroup(item.layout)
            chunks, layout, shape = item.chunks, item.layout, [len(item.layout.elements)]
        else:
            chunks, layout, shape = (item,), None, [item.length] if _is_vector(item) else []
        name = "bool" if item.dtype == i1 else item.dtype
        stored = i8 if item.dtype == i1 else item.dtype
        name = dtype_name(name if shown.dtype is None else shown.dtype)
        self._fields.append(Field(name, stored.bytes, tuple(shape), layout, inside))
        self._chunks.append([chunk.to(stored) for chunk in chunks])
        return len(self._fields) - 1

    def append(self, area: str) -> None:
        """Write the record to the "records" or the "failures", or count it as dropped."""
        record = tracer().debug_sites[self._number].record
        start = atomic("add", _header(f"{area}_next"), const(record.itemsize, i64))

        def write() -> None:
            parts = {
                "site": [const(self._number, i32)],
                "thread": [thread_id()],
                "workgroup": [_workgroup()],
                "iterations": [Value(count).to(i64) for _, count in tracer().loops],
            } | {str(number): list(chunks) for number, chunks in enumerate(self._chunks)}
            assert record.fields
            base = _buffer() + start
            for name, values in parts.items():
                offset = record.fields[name][1]
                for value in values:
                    store(base + offset, value)
                    offset += value.dtype.bytes * (value.length if _is_vector(value) else 1)

        def drop() -> None:
            atomic("add", _header(f"{area}_dropped"), const(1, i64))

        branch(start < load(_header(f"{area}_end"), i64), write, drop)


def _is_vector(value: Value) -> bool:
    return isinstance(value.type, Vector)
