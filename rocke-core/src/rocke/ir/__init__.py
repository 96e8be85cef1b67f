"""Typed SSA IR with structured control flow: its data, text form, verifier and passes."""

from rocke.ir._dce import eliminate_dead_code
from rocke.ir._dialect import Dialect, Flavor
from rocke.ir._nodes import Attribute, KernelDef, Location, Op, Parameter, Region, SSAValue
from rocke.ir._opdef import OpDef
from rocke.ir._ops import CORE_OPS
from rocke.ir._simplify import optimize
from rocke.ir._text import parse, serialize
from rocke.ir._types import (
    Pointer,
    Scalar,
    Token,
    Type,
    Vector,
    bf16,
    f16,
    f32,
    f64,
    global_ptr,
    i1,
    i8,
    i16,
    i32,
    i64,
    shared_ptr,
    tensor_map_ptr,
    u8,
    u16,
    u32,
    u64,
)
from rocke.ir._verify import Diagnostic, verify
from rocke.ir._waits import Queue, derive_waits

__all__ = [
    "CORE_OPS", "Attribute", "Diagnostic", "Dialect", "Flavor", "KernelDef", "Location", "Op",
    "OpDef", "Parameter", "Pointer", "Queue", "Region", "SSAValue", "Scalar", "Token", "Type",
    "Vector", "bf16", "derive_waits", "eliminate_dead_code", "f16", "f32", "f64", "global_ptr",
    "i1", "i8", "i16", "i32", "i64", "optimize", "parse", "serialize", "shared_ptr",
    "tensor_map_ptr", "u8", "u16", "u32", "u64", "verify",
]  # fmt: skip
