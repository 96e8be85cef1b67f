"""The `unified_attention` of vLLM and of AITER."""

from __future__ import annotations

import re
from typing import Any

from rocke import ArgumentError
from rocke_family_attention._functions._options import attend, flash_options
from rocke_family_attention.conventions import integer, refuse_features


def unified_attention(
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    cu_seqlens_q: Any,
    max_seqlen_q: int,
    seqused_k: Any,
    max_seqlen_k: int,
    softmax_scale: float,
    causal: bool,
    window_size: Any,
    block_table: Any,
    softcap: float | None,
    q_descale: Any,
    k_descale: Any,
    v_descale: Any,
    alibi_slopes: Any = None,
    output_scale: Any = None,
    qq_bias: Any = None,
    sinks: Any = None,
    *,
    seq_threshold_3D: int | None = None,
    num_par_softmax_segments: int | None = None,
    softmax_segm_output: Any = None,
    softmax_segm_max: Any = None,
    softmax_segm_expsum: Any = None,
    use_td: bool = False,
    backend: str | None = None,
    kv_quant_mode: int | None = None,
    k_scale_cache: Any = None,
    v_scale_cache: Any = None,
    q_scales: Any = None,
    mm_prefix_range: Any = None,
    mm_prefix_clamp_sliding_window: bool = False,
    rswa_prefix_lens: Any = None,
    rswa_window: int | None = None,
    use_alibi_sqrt: bool = False,
    chunk_lookback: int = -1,
    shuffled_kv_cache: bool | None = False,
    skip_reduce: bool = False,
    products: str | None = None,
    arch: str | None = None,
) -> Any:
    """Packed queries against a paged cache that already holds this step's keys. Writes `out`.

    As in vLLM, a descale applies only to a tensor in fp8, and without `causal` a window of
    `(left, 0)` reaches equally far both ways. With `products="fp8"`, fp8 queries are multiplied as
    in `fp8_attention`, and not decoded.

    The keywords up to `backend` tune the originals' kernels, and change nothing here. Those from
    `kv_quant_mode` to `skip_reduce` are refused by name if they ask for a feature.
    """
    refuse_features(
        kv_quant_mode=kv_quant_mode, k_scale_cache=k_scale_cache, v_scale_cache=v_scale_cache,
        q_scales=q_scales, mm_prefix_range=mm_prefix_range, rswa_prefix_lens=rswa_prefix_lens,
        rswa_window=rswa_window, use_alibi_sqrt=use_alibi_sqrt, chunk_lookback=chunk_lookback,
        shuffled_kv_cache=shuffled_kv_cache, skip_reduce=skip_reduce,
    )  # fmt: skip
    options = flash_options(softmax_scale, causal, window_size, softcap)
    if not options["causal"] and options["window_right"] == 0:
        options["window_right"] = options["window_left"]
    return attend(
        q, k, v, out, **options,
        cu_seqlens_q=cu_seqlens_q, max_seqlen_q=integer("max_seqlen_q", max_seqlen_q),
        seqused_k=seqused_k, max_seqlen_k=integer("max_seqlen_k", max_seqlen_k),
        block_table=block_table, q_descale=_if_fp8("q", q, q_descale),
        k_descale=_if_fp8("k", k, k_descale), v_descale=_if_fp8("v", v, v_descale),
        alibi_slopes=alibi_slopes, output_scale=output_scale, qq_bias=qq_bias, sinks=sinks,
        products=products, arch=arch,
    )  # fmt: skip


def _if_fp8(name: str, array: Any, descale: Any) -> Any:
    """vLLM passes its layer's scales whatever the cache holds."""
    if descale is None:
        return None
    if not hasattr(array, "dtype"):
        raise ArgumentError(
            f"{name}_descale applies only to fp8, but {name} is a {type(array).__name__} with no "
            "dtype; pass an array that has one, or None as the descale"
        )
    return descale if re.search("e4m3|e5m2", str(array.dtype), re.IGNORECASE) else None
