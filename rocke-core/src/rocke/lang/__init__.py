"""The kernel language: a builder, values with operators, and control flow."""

from rocke.lang._atomic import atomic, atomic_compare_exchange
from rocke.lang._bits import count_leading_zeros, mul_high, popcount
from rocke.lang._builder import KernelBuilder
from rocke.lang._cluster import cluster_barrier, cluster_rank
from rocke.lang._control import branch, loop, when, while_loop
from rocke.lang._functions import (
    afresh,
    any_lane,
    barrier,
    block_id,
    current_target,
    fma,
    lane_id,
    load,
    load_uniform,
    maximum,
    minimum,
    narrow_finite,
    race_free,
    rarely,
    read_lane,
    schedule_fence,
    schedule_interleaved,
    store,
    thread_id,
    uniform,
    vector,
    wave_id,
    where,
)
from rocke.lang._lifting import elementwise
from rocke.lang._math import (
    ceil,
    clamp,
    copysign,
    cos,
    erf,
    exp,
    exp2,
    expm1,
    floor,
    isfinite,
    isinf,
    isnan,
    log,
    log1p,
    log2,
    reciprocal,
    rint,
    rsqrt,
    sigmoid,
    sin,
    sqrt,
    tanh,
    trunc,
)
from rocke.lang._narrow import decode, encode
from rocke.lang._operators import ceil_div, divmod_unsigned
from rocke.lang._random import philox, random_bits, random_normal, random_uniform
from rocke.lang._value import Value, compute, const, emit

__all__ = [
    "KernelBuilder", "Value", "afresh", "any_lane", "atomic", "atomic_compare_exchange", "barrier",
    "block_id", "branch", "ceil", "ceil_div", "clamp", "cluster_barrier", "cluster_rank", "compute",
    "const", "copysign", "cos", "count_leading_zeros", "current_target", "decode",
    "divmod_unsigned", "elementwise", "emit", "encode", "erf", "exp", "exp2", "expm1", "floor",
    "fma", "isfinite", "isinf", "isnan", "lane_id", "load", "load_uniform", "log", "log1p", "log2",
    "loop", "maximum", "minimum", "mul_high", "narrow_finite", "philox", "popcount", "race_free",
    "random_bits", "random_normal", "random_uniform", "rarely", "read_lane", "reciprocal", "rint",
    "rsqrt", "schedule_fence", "schedule_interleaved", "sigmoid", "sin", "sqrt", "store", "tanh",
    "thread_id", "trunc", "uniform", "vector", "wave_id", "when", "where", "while_loop",
]  # fmt: skip
