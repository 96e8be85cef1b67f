"""The language of `@rocke.kernel`: tiles over named axes, whose layouts are inferred.

    @rocke.kernel
    def matmul(a: In["m k", f16], b: In["k n", f16], c: Out["m n", f16], *, BM=128, BN=128):
        m, n = grid(m=BM, n=BN)
        sums = zeros(m, n)
        for k in pipelined(k=64):
            sums += dot(a[m, k], b[k, n])
        c[m, n] = sums

`docs/language.md` is its manual. The element-wise functions are those of `rocke.lang`.
"""

from rocke._trace._axes import arange, current_target, grid, pipelined, size, tiles, whole
from rocke._trace._debug import watch
from rocke._trace._dot import dot
from rocke._trace._explicit import explicit
from rocke._trace._functions import full, reduce, scan, sort, stack, zeros
from rocke._trace._rewrite import inline
from rocke._trace._tensor import Elements, Tensor
from rocke._trace._tile import Range, Tile
from rocke._trace._types import bf8, bf8_fnuz, e8m0, fp4, fp8, fp8_fnuz, i4, u4
from rocke._trace._workgroups import reduce_cluster, reduce_grid
from rocke.family import In, InOut, Out
from rocke.ir import bf16, f16, f32, f64, i1, i8, i16, i32, i64, u8, u16, u32, u64
from rocke.lang import (
    ceil,
    ceil_div,
    clamp,
    copysign,
    cos,
    count_leading_zeros,
    erf,
    exp,
    exp2,
    expm1,
    floor,
    fma,
    isfinite,
    isinf,
    isnan,
    log,
    log1p,
    log2,
    maximum,
    minimum,
    mul_high,
    philox,
    popcount,
    random_bits,
    random_normal,
    random_uniform,
    reciprocal,
    rint,
    rsqrt,
    sigmoid,
    sin,
    sqrt,
    tanh,
    trunc,
    where,
)

__all__ = [
    "Elements", "In", "InOut", "Out", "Range", "Tensor", "Tile", "arange", "bf8", "bf8_fnuz",
    "bf16", "ceil", "ceil_div", "clamp", "copysign", "cos", "count_leading_zeros", "current_target",
    "dot", "e8m0", "erf", "exp", "exp2", "explicit", "expm1", "f16", "f32", "f64", "floor", "fma",
    "fp4", "fp8", "fp8_fnuz", "full", "grid", "i1", "i4", "i8", "i16", "i32", "i64", "inline",
    "isfinite", "isinf", "isnan", "log", "log1p", "log2", "maximum", "minimum", "mul_high",
    "philox", "pipelined", "popcount", "random_bits", "random_normal", "random_uniform",
    "reciprocal", "reduce", "reduce_cluster", "reduce_grid", "rint", "rsqrt", "scan", "sigmoid",
    "sin", "size", "sort", "sqrt", "stack", "tanh", "tiles", "trunc", "u4", "u8", "u16", "u32",
    "u64", "watch", "where", "whole", "zeros",
]  # fmt: skip
