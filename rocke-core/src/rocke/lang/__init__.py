"""The kernel language: a builder, values with operators, and control flow."""

from rocke.lang._atomic import atomic, atomic_compare_exchange
from rocke.lang._builder import KernelBuilder
from rocke.lang._control import branch, loop, when, while_loop
from rocke.lang._functions import (
    afresh,
    any_lane,
    barrier,
    block_id,
    ceil_div,
    current_target,
    divmod_unsigned,
    exp2,
    fma,
    lane_id,
    load,
    load_uniform,
    log2,
    maximum,
    minimum,
    narrow_finite,
    race_free,
    rarely,
    read_lane,
    schedule_fence,
    schedule_interleaved,
    sqrt,
    store,
    thread_id,
    uniform,
    vector,
    wave_id,
    where,
)
from rocke.lang._lifting import elementwise
from rocke.lang._narrow import decode, encode
from rocke.lang._value import Value, compute, const, emit

__all__ = [
    "KernelBuilder", "Value", "afresh", "any_lane", "atomic", "atomic_compare_exchange", "barrier",
    "block_id", "branch", "ceil_div", "compute", "const", "current_target", "decode",
    "divmod_unsigned", "elementwise", "emit", "encode", "exp2", "fma", "lane_id", "load",
    "load_uniform", "log2", "loop", "maximum", "minimum", "narrow_finite", "race_free", "rarely",
    "read_lane", "schedule_fence", "schedule_interleaved", "sqrt", "store", "thread_id", "uniform",
    "vector", "wave_id", "when", "where", "while_loop",
]  # fmt: skip
