"""One thread's atomic updates of global memory: relaxed, and at the scope of the device."""

from __future__ import annotations

from rocke._errors import choices
from rocke.ir import Scalar, Vector, bf16, f16, global_ptr
from rocke.lang._footprint import Footprint, Origin
from rocke.lang._tracer import fail, tracer
from rocke.lang._value import Value, compute, traced, unify

_ON_INTEGERS = {name: name for name in ("add", "min", "max", "and", "or", "xor")}
_ON_INTEGERS["exchange"] = "xchg"
_ON_UNSIGNED = _ON_INTEGERS | {"min": "umin", "max": "umax"}
_ON_FLOATS = {"add": "fadd", "min": "fmin", "max": "fmax", "exchange": "xchg"}


def atomic(operation: str, address: Value, value: Value) -> Value:
    """Combine `value` into global memory in one indivisible step, and return what was there.

    The operation is "add", "min", "max", "and", "or", "xor" or "exchange" on integers of 32 or 64
    bits; "add", "min", "max" or "exchange" on f32 and f64; and "add" on f16 and bf16, or on a pair
    of them. The address is aligned to the value's size, and the tensor must have all of the
    target's `min_atomic_bytes` round it. It orders no other access: to pass data between
    workgroups, use `reduce_across_workgroups` or `arrive`.
    """
    name = operation_of(operation, traced(value, "an atomic's operand").type)
    _note(address)
    return compute("atomic", address, value, operation=name)


def atomic_compare_exchange(address: Value, expected: Value | int, value: Value | int) -> Value:
    """Store `value` if global memory holds `expected`, in one step, and return what was there.

    The values are integers of 32 or 64 bits. Compare floats by their bits, with `bitcast`.
    """
    expected, value = unify(expected, value)
    type = value.type
    if not isinstance(type, Scalar) or type.kind != "int" or type.bits < 32:
        fail(f"atomic_compare_exchange takes integers of 32 or 64 bits, not {type}")
    _note(address)
    return compute("atomic_compare_exchange", address, expected, value)


def operation_of(operation: str, type: object) -> str:
    """The `atomic` op's name for an operation on that type, if there is one."""
    if operation not in _ON_INTEGERS:
        fail(f"no atomic operation {operation!r}; {choices(str(operation), list(_ON_INTEGERS))}")
    if type in (f16, bf16, Vector(f16, 2), Vector(bf16, 2)):
        known = {"add": "fadd"}
    elif not isinstance(type, Scalar) or type.bits < 32:
        fail(f"atomics take numbers of 32 or 64 bits, f16 and bf16, not {type}")
    elif type.kind == "float":
        known = _ON_FLOATS
    else:
        known = _ON_UNSIGNED if type.is_unsigned else _ON_INTEGERS
    if operation not in known:
        fail(f"there is no atomic {operation!r} of {type}; it has {', '.join(known)}")
    return known[operation]


def _note(address: Value) -> None:
    if traced(address, "an address").type != global_ptr:
        fail(f"an atomic's address is a pointer to global memory, not {address.type}")
    tracer().note_access(Footprint(Origin(address.ssa), writes=True, is_atomic=True))
