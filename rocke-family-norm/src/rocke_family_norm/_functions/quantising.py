"""Quantising, with vLLM's names and arguments. A number is about its code times its scale.

Each takes fp16, bf16 or fp32, and works along the last axis. `smooth` has an fp32 factor for each
column, by which the input is multiplied first.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import rocke
from rocke.family import ArrayLike, DTypeLike, read_dtype, read_float, read_integer
from rocke.plugin import dtype_name
from rocke.rows import CODES, QuantisedRows

_FP8 = [dtype_name(name) for name in CODES if name != "int8"]
_LEAST_EPS, _MX_BLOCK = 2.0**-100, 32


def _run(family: str, x: ArrayLike, *, called: str = "x", **options: Any) -> Any:
    """Its errors have the function's own names for the input, the result and its type."""
    try:
        return rocke.run(family, x, **options)
    except rocke.ArgumentError as error:
        names = {"x": called, "out": "out_q", "out_dtype": "dtype"}
        error.args = (re.sub(r"\w+", lambda word: names.get(word[0], word[0]), str(error)),)
        raise


def _fp8(dtype: DTypeLike | None) -> str | None:
    return None if dtype is None else read_dtype("dtype", dtype, _FP8)


def _by_groups(x: ArrayLike, group_size: int, eps: float, **options: Any) -> Any:
    """Tiles of rows split into the usual groups. Any other group is a block of one row."""
    if (eps := read_float("eps", eps)) < 0:
        raise rocke.ArgumentError(f"eps is {eps}; it must be at least 0")
    group_size = int(read_integer("group_size", group_size, least=1))
    options |= {"group_size": group_size, "least_amax": max(eps, _LEAST_EPS), "whole_groups": True}
    if group_size in QuantisedRows.group_size.values:
        return _run("quantise", x, **options)
    return _run("quantise_blocks", x, block_rows=1, **options)


def scaled_fp8_quant(
    input: ArrayLike, scale: ArrayLike | None = None, num_token_padding: int | None = None,
    scale_ub: ArrayLike | None = None, use_per_token_if_dynamic: bool = False,
    *, dtype: DTypeLike | None = None, smooth: ArrayLike | None = None, arch: str | None = None,
) -> tuple[ArrayLike, ArrayLike]:  # fmt: skip
    """fp8 codes of `[T, H]`, and their fp32 scale. Further leading axes count as tokens.

    Args:
        scale: One element, `[T, 1]`, or `[T, H / group]` for groups of 16 to 256. It is returned as
            it is. With None it is found: `[1]`, the tensor's `amax / limit`. The limit is 448 for
            e4m3, 224 for its FNUZ form, and 57344 for e5m2.
        num_token_padding: The results have at least so many rows. The added codes are 0.
        scale_ub: One fp32 element, which bounds each token's `amax`.
        use_per_token_if_dynamic: Find `[T, 1]` scales: `max(min(amax, scale_ub), 1/512) / limit`.
        dtype: Any 8-bit float. By default it is the target's own e4m3, which is FNUZ on gfx942.
    """
    if scale_ub is not None and (scale is not None or not use_per_token_if_dynamic):
        raise rocke.ArgumentError("scale_ub needs use_per_token_if_dynamic=True, and no scale")
    options: Any = {"out_dtype": _fp8(dtype), "smooth": smooth, "arch": arch}
    options |= {"num_token_padding": num_token_padding, "called": "input"}
    if scale is not None:
        return _run("quantise", input, scale=scale, flat_scales=True, **options), scale
    if use_per_token_if_dynamic:
        codes, scale = _run("quantise", input, scale_ub=scale_ub, flat_scales=True, **options)
    else:
        codes, scale = _run("quantise_tensor", input, **options)
    return codes, scale


def scaled_int8_quant(
    input: ArrayLike, scale: ArrayLike | None = None, azp: ArrayLike | None = None,
    symmetric: bool = True, *, smooth: ArrayLike | None = None, arch: str | None = None,
) -> tuple[ArrayLike, ArrayLike, ArrayLike | None]:  # fmt: skip
    """int8 codes, `round(input / scale) + azp` clamped; their fp32 scale; and `azp` or None.

    Args:
        scale: As for `scaled_fp8_quant`. With None, `[T, 1]` are found: each token's `amax / 127`.
        azp: The int32 zero point, of one element or `[T, 1]`, for a given scale that is asymmetric.
        symmetric: If False, a scale that is found is `(max - min) / 255`, and `azp` is
            `round(-128 - min / scale)`.
    """
    if (azp is None) != (scale is None or bool(symmetric)):
        raise rocke.ArgumentError("pass azp if, and only if, scale is given and symmetric is False")
    results = _run(
        "quantise", input, scale=scale, azp=azp, asymmetric=not symmetric, smooth=smooth,
        out_dtype="int8", flat_scales=True, called="input", arch=arch,
    )  # fmt: skip
    if scale is not None:
        return results, scale, azp
    return results[0], results[1], None if symmetric else results[2]


def per_token_group_quant_fp8(
    x: ArrayLike, group_size: int, eps: float = 1e-10, dtype: DTypeLike | None = None,
    column_major_scales: bool = False, out_q: ArrayLike | None = None,
    use_ue8m0: bool | None = None, *, smooth: ArrayLike | None = None, arch: str | None = None,
) -> tuple[ArrayLike, ArrayLike]:  # fmt: skip
    """fp8 codes of `[..., H]`, and fp32 scales of `[..., H / group_size]`.

    A group's scale is `max(amax, eps) / limit`.

    Args:
        group_size: Any that divides H.
        dtype: As for `scaled_fp8_quant`. By default it is that of `out_q`, if there is one.
        column_major_scales: The scales of neighbouring tokens are neighbours in memory.
        out_q: Where to write the codes.
        use_ue8m0: Round each scale up to a power of two. None is False.
    """
    codes, scales = _by_groups(
        x, group_size, eps, out_dtype=_fp8(dtype), column_major_scales=column_major_scales,
        out=out_q, use_ue8m0=use_ue8m0, smooth=smooth, arch=arch,
    )  # fmt: skip
    return codes, scales


def per_token_group_quant_int8(
    x: ArrayLike, group_size: int, eps: float = 1e-10, dtype: DTypeLike | None = None,
    *, column_major_scales: bool = False, smooth: ArrayLike | None = None, arch: str | None = None,
) -> tuple[ArrayLike, ArrayLike]:  # fmt: skip
    """As `per_token_group_quant_fp8`, with a limit of 127. `dtype` can only be int8."""
    out_dtype = read_dtype("dtype", "int8" if dtype is None else dtype, ["int8"])
    codes, scales = _by_groups(
        x, group_size, eps, out_dtype=out_dtype, column_major_scales=column_major_scales,
        smooth=smooth, arch=arch,
    )  # fmt: skip
    return codes, scales


def per_block_cast_to_fp8(
    x: ArrayLike, block_size: Sequence[int] = (128, 128), use_ue8m0: bool = False,
    *, dtype: DTypeLike | None = None, smooth: ArrayLike | None = None, arch: str | None = None,
) -> tuple[ArrayLike, ArrayLike]:  # fmt: skip
    """fp8 codes of `[..., N, K]`, and an fp32 scale for each block: `max(amax, 1e-4) / limit`.

    Args:
        block_size: A block's rows, a power of two up to 256, and its columns. The last blocks may
            be ragged, so by default the scales are `[..., ceil(N / 128), ceil(K / 128)]`.
    """
    if not isinstance(block_size, Sequence) or len(block_size) != 2:
        raise rocke.ArgumentError(f"block_size is {block_size!r}; pass its rows and its columns")
    rows, columns = (int(read_integer("block_size", size, least=1)) for size in block_size)
    if rows.bit_count() > 1 or rows > 256:
        raise rocke.ArgumentError(f"block_size has {rows} rows; use a power of two up to 256")
    codes, scales = _run(
        "quantise_blocks", x, block_rows=rows, group_size=columns, use_ue8m0=use_ue8m0,
        out_dtype=_fp8(dtype), smooth=smooth, arch=arch,
    )  # fmt: skip
    return codes, scales


def mx_quantize(
    x: ArrayLike, dtype: DTypeLike | None = None, *, round_up: bool = False,
    column_major_scales: bool = False, smooth: ArrayLike | None = None, arch: str | None = None,
) -> tuple[ArrayLike, ArrayLike]:  # fmt: skip
    """MX codes of `[..., K]`, and `float8_e8m0fnu` scales of `[..., ceil(K / 32)]`.

    A block with a NaN or an infinity has a scale of NaN.

    Args:
        dtype: OCP's e4m3, which is the default; e5m2; or `"fp4"`, in `ceil(K / 2)` pairs.
        round_up: Take the least power of two with which nothing is clamped. By default the scale is
            OCP's: `2**floor(log2(amax))` over the type's largest power of two.
    """
    known = [dtype_name(name) for name in ("fp8", "bf8", "fp4")]
    codes, scales = _run(
        "quantise_mx", x, out_dtype=read_dtype("dtype", "fp8" if dtype is None else dtype, known),
        round_up=round_up, column_major_scales=column_major_scales, smooth=smooth, arch=arch,
    )  # fmt: skip
    return codes, scales


def mxfp8_e4m3_quantize(
    x: ArrayLike,
    is_sf_swizzled_layout: bool = False,
    alignment: int = 0,
    *,
    arch: str | None = None,
) -> tuple[ArrayLike, ArrayLike]:
    """`mx_quantize` with `round_up`, in vLLM's form, whose scales are uint8.

    Swizzled scales are refused, and so is an `alignment` that would pad rows beyond a block.
    """
    if is_sf_swizzled_layout or alignment not in (0, _MX_BLOCK):
        name = "is_sf_swizzled_layout" if is_sf_swizzled_layout else f"an alignment of {alignment}"
        raise rocke.ArgumentError(f"{name} is not supported; the scales are plain rows, unpadded")
    codes, scales = _run("quantise_mx", x, scale_dtype="uint8", round_up=True, arch=arch)
    return codes, scales
