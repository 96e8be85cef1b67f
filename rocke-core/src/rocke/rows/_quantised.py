"""A result that may be quantised by rows or by groups: its part of a signature, and its store."""

from __future__ import annotations

from typing import Any

import numpy as np

from rocke import lang
from rocke._dtypes import dtype_name
from rocke._runtime._devices import get_target
from rocke._trace._axes import arange
from rocke._trace._tensor import Tensor
from rocke._trace._tile import Range, Tile
from rocke._trace._types import as_dtype, fp8_fnuz
from rocke.expr import Condition, ceil_div, maximum, where
from rocke.family import (
    Binding,
    Constant,
    DType,
    Flag,
    Float,
    In,
    Option,
    Out,
    Signature,
    Size,
    is_one_of,
)
from rocke.ir import f32, i32
from rocke.parts import largest, quantise
from rocke.rows._rows import Rows

FLOATS = ("fp16", "bf16", "fp32")
"""The types that kernels compute from."""

CODES = ("fp8", "bf8", "fp8_fnuz", "bf8_fnuz", "int8")
"""The types that they quantise to."""

_FNUZ_LIMIT = 224.0
"""Half of OCP's 448, so that the same bytes serve either format, with half or twice the scale."""


_LEAST_AMAX = 2.0**-100
"""With it, any type's scale is a normal fp32."""


def positive(random: Any, shape: tuple[int, ...]) -> Any:
    """Test values for a tensor of scales or weights."""
    return random.uniform(0.5, 2, shape)


class QuantisedRows(Signature):
    """The base of a signature whose result, `out`, is quantised if `out_dtype` is one of `CODES`.

    Then `result * smooth` is about `out * scale`, with a scale for each row, or for each
    `group_size` of a row. A call gives that as `scale`, or else it is found, and is returned as
    `scales`: `max(min(amax, scale_ub), least_amax) / limit`. As in vLLM, `least_amax` is by default
    1e-10 for a group, and 1/512 for a row of fp8.
    """

    rows = Size()
    col = Size()
    dtype = DType(FLOATS, help="Of the input")
    out_dtype = DType((*FLOATS, *CODES), dtype, option=True, help="Of the result")
    group_size = Constant(0, at_least=0, values=(0, 16, 32, 64, 128, 256), help="0 is a row")
    groups = where(group_size == 0, 1, ceil_div(col, maximum(group_size, 1)))
    _floor = where(group_size > 0, 1e-10, where(out_dtype == "int8", _LEAST_AMAX, 1 / 512))
    least_amax = Float(_floor, at_least=_LEAST_AMAX, help="So that a scale is never 0")
    use_ue8m0 = Flag(False, help="Round each scale up to a power of two")
    column_major_scales = Option(bool)
    smooth = In("col", dtype="fp32", optional=True, random=positive)
    scale = In(
        "... groups", dtype="fp32", optional=True, broadcast=True, random=positive, vectors=False
    )
    scale_ub = In("", dtype="fp32", optional=True, broadcast=True, random=positive)
    out = Out("... col", dtype=out_dtype)
    scales = Out("... groups", dtype="fp32", optional=True, whole=True, vectors=False)

    _is_quantised = is_one_of(out_dtype, map(dtype_name, CODES))
    _finds_scales = scales.is_given
    has_scales = Condition(
        where(_is_quantised, scale.is_given != _finds_scales, True),
        "a result of {out_dtype} needs one of scale, which is given, and scales, which are found",
    )
    has_codes = Condition(
        _is_quantised | ~(scale.is_given | _finds_scales | smooth.is_given | (group_size > 0)),
        "a result of {out_dtype} takes no scales, groups or smoothing; ask for fp8 or int8",
    )
    bounds_scales = Condition(
        _finds_scales | ~(scale_ub.is_given | (use_ue8m0 == 1)),
        "scale_ub and use_ue8m0 are for scales that are found, so not with a given scale",
    )

    @classmethod
    def arrange(cls, call: Binding) -> None:
        """Binds the result. A subclass first binds an input that gives `rows` and `col`."""
        shape = (*call.sizes["rows"], call.sizes["col"])
        if "out" in call.given:
            call.array("out")
        dtype = call.fields.get("out_dtype") or call.fields["dtype"]
        group = call.fields.get("group_size")
        call.sizes["groups"] = groups = (shape[-1] + group - 1) // group if group else 1
        call.result("out", shape, dtype)
        if "scales" in call.given or not (dtype in FLOATS or "scale" in call.given):
            by_columns = bool(call.given.get("column_major_scales")) and len(shape) > 1
            call.result("scales", (*shape[:-1], groups), "fp32", transposed=by_columns)


def limit_of(dtype: Any) -> float:
    """The code to which a row's or a group's largest number is taken."""
    return _FNUZ_LIMIT if as_dtype(dtype) is fp8_fnuz else largest(dtype)


def native_fp8(arch: str | None) -> str:
    """The e4m3 format that a target multiplies: `fp8_fnuz`, or else OCP's `fp8`."""
    is_fnuz = get_target(arch or None).facts[f"target.multiplies_{dtype_name('fp8_fnuz')}"]
    return dtype_name("fp8_fnuz" if is_fnuz else "fp8")


def scale_of(amax: Tile, dtype: Any, least_amax: Tile, use_ue8m0: bool) -> Tile:
    """`max(amax, least_amax) / limit`, which `use_ue8m0` rounds up to a power of two."""
    scale: Tile = lang.maximum(amax, least_amax) / limit_of(dtype)
    return (scale.bitcast(i32) + 0x7FFFFF & 0x7F800000).bitcast(f32) if use_ue8m0 else scale


def quotient(values: Tile, scale: Tile, *, is_bounded: bool = False) -> Tile:
    """`values / scale`, rounded as a division is, by a reciprocal and one step of Newton's.

    Args:
        is_bounded: The scale was found from these values, so no quotient is infinite.
    """
    first = values * (inverse := 1 / scale)
    error = lang.fma(first, lang.where(lang.isinf(scale), 0, scale), -values)
    better = lang.fma(-error, inverse, first)
    result: Tile = better if is_bounded else lang.where(lang.isnan(better), first, better)
    return result


def codes_of(scaled: Tile, dtype: Any) -> Tile:
    """Clamped to the type's limit, and rounded to nearest even."""
    limit = limit_of(dtype)
    return quantise(
        lang.clamp(scaled, -limit, limit) if limit < largest(dtype) else scaled, 1, dtype
    )


def store_quantised(
    rows: Rows,
    at: tuple[Range, Range],
    values: Tile,
    /,
    *,
    out: Tensor,
    scale: Tensor | None,
    scales: Tensor | None,
    scale_ub: Tile | None,
    smooth: Tensor | None,
    group_size: int,
    least_amax: Tile,
    use_ue8m0: bool,
    divides: bool = False,
    **_: Any,
) -> None:
    """Stores a tile of a `QuantisedRows` result. A kernel passes on its `**others` for the rest.

    Args:
        divides: Round as a division by the scale does, and not as a product by its reciprocal.
    """
    row, col = at
    if not (scale or scales):
        out[at] = values
        return
    values = (values * smooth[col] if smooth else values).to(f32)
    group: Any = col.start // group_size if group_size else 0
    sizes = abs(values).filled(0)
    if has_groups := 0 < group_size < col.size:
        values, sizes = (each.split("col", i=group_size) for each in (values, sizes))
        group += arange(col=col.size // group_size)
    if scale:
        factor = scale[row, group]
    else:
        assert scales
        amax = sizes.max("i" if has_groups else "col") if group_size else rows.max(sizes)
        amax = amax if scale_ub is None else lang.minimum(amax, scale_ub)
        scales[row, group] = factor = scale_of(amax, out.dtype, least_amax, use_ue8m0)
    is_bounded = not scale and scale_ub is None
    scaled = quotient(values, factor, is_bounded=is_bounded) if divides else values * (1 / factor)
    out[at] = codes_of(scaled.merge("col", "i") if has_groups else scaled, out.dtype)


def quantised_reference(
    values: Any,
    /,
    *,
    out_dtype: str,
    group_size: int,
    least_amax: float,
    use_ue8m0: bool,
    smooth: Any = None,
    scale: Any = None,
    scale_ub: Any = None,
    **_: Any,
) -> tuple[Any, Any]:
    """`out` before it is rounded, and `scales`, in NumPy. It takes a reference's `**others`."""
    if out_dtype in FLOATS:
        return values, None
    values, limit = values if smooth is None else values * smooth, limit_of(out_dtype)
    group = group_size or max(values.shape[1], 1)
    if scale is None:
        padded = np.pad(abs(values), [(0, 0), (0, -max(values.shape[1], 1) % group)])
        amax = padded.reshape(len(values), padded.shape[1] // group, group).max(2)
        scale = amax.clip(None, scale_ub).clip(least_amax) / limit
        scale = np.exp2(np.ceil(np.log2(scale))) if use_ue8m0 else scale
    codes = values / scale.repeat(group, 1)[:, : values.shape[1]]
    return codes.clip(-128 if out_dtype == "int8" else -limit, limit), scale
