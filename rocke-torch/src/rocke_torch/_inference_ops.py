"""The ops that have no gradient. Each hands its arguments, by name, to a family's function."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import rocke_family_attention as attention
import rocke_family_gemm as gemm
from rocke_torch._attention_ops import flash_fake, result_dtype
from rocke_torch._bridge import call
from rocke_torch._gemm import columns_after
from rocke_torch._library import common_shape, define

_PAIR = "(Tensor, Tensor)"
_FUSED = (
    "Tensor? scale_a, Tensor? scale_b, Tensor? bias, str? activation, Tensor? residual, "
    "float? output_scale, ScalarType out_dtype, bool fast_accum"
)
_QKV = "Tensor query, Tensor key, Tensor value"
_SDPA = "bool is_causal, float? scale, bool enable_gqa"
_FLASH = "float? softmax_scale, bool causal, int[] window_size, float softcap"
_DESCALES = "Tensor? q_descale, Tensor? k_descale, Tensor? v_descale"


def _define(
    name: str,
    function: Callable[..., Any],
    fake: Callable[..., Any],
    parameters: str,
    results: str,
    **fixed: Any,
) -> None:
    """The op takes the parameters, and then `emulate`. `fake` takes them by name."""
    names = [parameter.split()[1] for parameter in parameters.split(",")]

    def kernel(*arguments: Any) -> Any:
        first, *others, emulate = arguments
        result = call(
            function, emulate, first, **dict(zip(names[1:], others, strict=True)), **fixed
        )
        return None if results == "()" else result

    define(
        name,
        kernel,
        lambda *arguments: fake(**dict(zip(names, arguments, strict=False))),
        writes=tuple(re.findall(r"!\) (\w+)", parameters)),
        schema=f"({parameters}, str? emulate) -> {results}",
    )


def _scaled(a: Tensor, b: Tensor, activation: str | None, out_dtype: Any, **_: Any) -> Tensor:
    batch = common_shape(a.shape[:-2], b.shape[:-2])
    columns = [columns_after(activation, b.shape[-1])] if b.dim() > 1 else []
    return a.new_empty((*batch, *a.shape[-2:-1], *columns), dtype=out_dtype)


def _grouped(a: Tensor, b: Tensor, activation: str | None, out_dtype: Any, **_: Any) -> Tensor:
    return a.new_empty(a.shape[0], columns_after(activation, b.shape[-1]), dtype=out_dtype)


def _attended(
    query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool, **_: Any
) -> tuple[Tensor, Tensor]:
    own = 3 if enable_gqa else 2
    common = common_shape(*(each.shape[:-own] for each in (query, key, value)))
    rows = (*common, *query.shape[-own:-1])
    out = query.new_empty(*rows, value.shape[-1], dtype=result_dtype(query))
    return out, query.new_empty(rows, dtype=torch.float32)


_define("scaled_gemm", gemm.matmul, _scaled, f"Tensor a, Tensor b, {_FUSED}", "Tensor")
_define(
    "grouped_gemm",
    gemm.grouped_matmul,
    _grouped,
    f"Tensor a, Tensor b, Tensor group_sizes, {_FUSED}",
    "Tensor",
)
_define(
    "sage_attention",
    attention.sage_attention,
    _attended,
    f"{_QKV}, Tensor? attn_mask, {_SDPA}",
    _PAIR,
    return_lse=True,
)
_define(
    "fp8_attention",
    attention.fp8_attention,
    _attended,
    f"{_QKV}, {_DESCALES}, Tensor? attn_mask, {_SDPA}",
    _PAIR,
    return_lse=True,
)
_define(
    "block_sparse_attention",
    attention.block_sparse_attention,
    _attended,
    f"{_QKV}, Tensor? block_mask, Tensor? block_indices, Tensor? block_counts, int[] block_size, "
    f"{_SDPA}",
    _PAIR,
    return_lse=True,
)
_define(
    "flash_attn_with_kvcache",
    attention.flash_attn_with_kvcache,
    lambda q, k_cache, v_cache, **_: flash_fake(q, k_cache, v_cache),
    "Tensor q, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor? k, Tensor? v, Tensor? rotary_cos, "
    "Tensor? rotary_sin, Tensor? cache_seqlens, Tensor? cache_batch_idx, Tensor? cache_leftpad, "
    f"Tensor? block_table, {_FLASH}, bool rotary_interleaved, Tensor? alibi_slopes, int num_splits",
    _PAIR,
    return_softmax_lse=True,
)
_define(
    "unified_attention",
    attention.unified_attention,
    lambda **_: None,
    "Tensor q, Tensor k, Tensor v, Tensor(a!) out, Tensor cu_seqlens_q, SymInt max_seqlen_q, "
    f"Tensor seqused_k, SymInt max_seqlen_k, Tensor block_table, {_FLASH}, {_DESCALES}, "
    "Tensor? alibi_slopes, Tensor? output_scale, Tensor? qq_bias, Tensor? sinks",
    "()",
)
