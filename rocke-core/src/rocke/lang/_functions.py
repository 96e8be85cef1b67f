"""What one thread can do beside arithmetic: find its place, choose, load and store."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence

from rocke.ir import Pointer, Scalar, Vector, i1, i32
from rocke.ir._types import element_of, with_element
from rocke.lang._footprint import Footprint, Origin
from rocke.lang._lifting import elementwise, of_one_type
from rocke.lang._tracer import fail, tracer
from rocke.lang._value import (
    Value,
    arithmetic,
    as_value,
    compute,
    const,
    emit,
    require_type,
    traced,
    unify,
)
from rocke.target import Target


def current_target() -> Target:
    """The target of the kernel being built."""
    return tracer().target


def thread_id() -> Value:
    fresh = tracer().fresh_thread
    return compute("thread_id") if fresh is None else Value(fresh)


def block_id(axis: str = "x") -> Value:
    return compute("block_id", axis=axis)


def lane_id() -> Value:
    return thread_id() & current_target().wave_size - 1


def wave_id() -> Value:
    return uniform(thread_id() // current_target().wave_size)


def uniform(value: Value) -> Value:
    """An i32 that all the lanes of a wave agree on, marked so that it is kept once for them."""
    return compute("uniform", value)


@functools.partial(elementwise, alike=slice(1, 3))
def where(condition: Value | bool, a: Value | float, b: Value | float) -> Value:
    """`a if condition else b`, element by element. Both are computed."""
    first, second = unify(a, b)
    condition = as_value(condition, i1)
    if isinstance(condition.type, Vector) and isinstance(first.type, Scalar):
        spread = with_element(condition.type, first.type)
        first, second = as_value(first, spread), as_value(second, spread)
    mask = as_value(condition, with_element(first.type, condition.dtype))
    return compute("select", mask, first, second)


@of_one_type
def minimum(a: Value | float, b: Value | float) -> Value:
    """The smaller. Of a NaN and a number, the number."""
    return arithmetic("min", "fmin", a, b)


@of_one_type
def maximum(a: Value | float, b: Value | float) -> Value:
    """The larger. Of a NaN and a number, the number."""
    return arithmetic("max", "fmax", a, b)


@of_one_type
def fma(a: Value | float, b: Value | float, c: Value | float) -> Value:
    """`a * b + c`, rounded once."""
    return arithmetic(None, "fma", a, b, c)


def narrow_finite(a: Value, dtype: Scalar) -> Value:
    """`a.to(dtype)` for a vector of f32, but a tie may round either way, and a NaN may be lost.

    A target with no instruction for it may declare a cheaper `narrow_finite_<dtype>`, for pairs.
    """
    name = f"narrow_finite_{dtype}"
    if name not in tracer().ops or a.length % 2:
        return a.to(dtype)
    words = [compute(name, a[at], a[at + 1]) for at in range(0, a.length, 2)]
    return vector(words).bitcast(Vector(dtype, a.length))


def vector(items: Sequence[Value]) -> Value:
    """A vector of these scalars."""
    result = const(0, Vector(traced(items[0], "an element").dtype, len(items)))
    for index, item in enumerate(items):
        result = compute("insert", result, item, index=index)
    return result


def read_lane(value: Value, lane: Value) -> Value:
    """A scalar, or a vector of whole words, as another lane holds it. Every lane must take part."""
    count = value.length if isinstance(value.type, Vector) else 1
    if (bits := value.dtype.bits * count) < 32:
        pack = Vector(value.dtype, 32 // bits)
        return read_lane(as_value(value, pack).bitcast(i32), lane).bitcast(pack)[0]
    words = value.bitcast(Vector(i32, bits // 32))
    return vector([compute("lane_read", word, lane) for word in words]).bitcast(value.type)


def any_lane(condition: Value) -> Value:
    """Whether it holds in any lane of the wave. Every lane must take part."""
    return compute("lane_any", condition)


def rarely(condition: Value) -> Value:
    """The condition, with a hint to keep what it guards off the usual path."""
    return compute("rarely", condition)


def _space(address: Value) -> str:
    type = traced(address, "an address").type
    return type.space if isinstance(type, Pointer) else fail(f"an address is a pointer, not {type}")


def _access(address: Value, verb: str) -> str:
    """Notes one thread's "load" or "store" for `order_accesses`, and gives the name of its op."""
    if (space := _space(address)) == "global":
        tracer().note_access(Footprint(Origin(address.ssa), writes=verb == "store"))
    return f"{space}_{verb}"


def load(address: Value, type: Scalar | Vector, *, align: int | None = None) -> Value:
    """Read global or shared memory. `align` is in bytes, and by default one element's size."""
    element = element_of(require_type(type)) or fail(f"cannot load a {type}; load an i64")
    align = align or element.bytes
    return compute(_access(address, "load"), address, type=type, align=align)


def load_uniform(address: Value) -> Value:
    """An i32 that the kernel never writes, at a global address that a wave's lanes agree on.

    A target may declare a `uniform_load` that waits for no other access to global memory.
    """
    if "uniform_load" in tracer().ops:
        return compute("uniform_load", address)
    return load(address, i32)


def store(address: Value, value: Value, *, align: int | None = None) -> None:
    """Write global or shared memory."""
    emit(
        _access(address, "store"),
        address,
        value,
        align=align or traced(value, "what is stored").dtype.bytes,
    )


def race_free(pointer: Value) -> Value:
    """The same address, with a promise that no barrier need be derived for accesses through it.

    That holds if no other thread of the workgroup writes what one reads through it, or accesses
    what one writes: as when each store goes to its own part of a workspace.
    """
    _space(pointer)
    promised = pointer + 0
    tracer().race_free.add(promised.ssa)
    return promised


def barrier() -> None:
    """Wait for the whole workgroup, and for its loads and stores."""
    emit("global_fence", order="release")
    tracer().together("barrier")
    emit("global_fence", order="acquire")


def schedule_fence() -> None:
    """Keep the compiler from moving instructions across this point."""
    emit("schedule_fence")


@contextlib.contextmanager
def afresh() -> Iterator[None]:
    """A hint: what this block derives from the thread's number is computed here, and not earlier.

    A compiler would share an epilogue's addresses and masks with a prologue's, and so keep them in
    registers throughout the loop between. It needs a target that declares `thread_afresh`.
    """
    active, before = tracer(), tracer().fresh_thread
    if "thread_afresh" in active.ops:
        first = wave_id() * active.target.wave_size
        active.fresh_thread = compute("thread_afresh", first).ssa
    try:
        yield
    finally:
        active.fresh_thread = before


def schedule_interleaved(matrix: int, *, exponentials: int) -> None:
    """Ask the compiler to order the code since the last fence in `matrix` turns.

    Each has one matrix instruction and then `exponentials`, with what else those need. The
    stretch ends here, so a wait that follows stays behind it.
    """
    for _ in range(matrix):
        emit("schedule_turn", exponentials=exponentials)
    emit("schedule_join")
