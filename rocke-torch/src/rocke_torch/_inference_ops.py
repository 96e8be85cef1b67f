"""The ops that have no gradient. Each hands its arguments, by name, to a family's function."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import rocke_family_attention as attention
import rocke_family_gemm as gemm
from rocke_torch._attention_ops import flash_fake, result_dtype
from rocke_torch._bridge import call
from rocke_torch._gemm_op import columns_after, read_spec
from rocke_torch._library import common_shape, define

EPILOGUE_INPUTS = ("y0", "y1", "y2", "y3")

_OUT = "Tensor(a!) out"
_PAIR = "(Tensor, Tensor)"
_FUSED = (
    "Tensor? scale_a, Tensor? scale_b, Tensor? bias, str? activation, Tensor? residual, "
    "float? output_scale, ScalarType out_dtype, bool fast_accum"
)
_MORE = (
    *("Tensor? output_scales", "str? spec", "str? scale_b_blocks", "str? epilogue"),
    *(f"Tensor? {name}" for name in EPILOGUE_INPUTS),
)
_QKV = "Tensor query, Tensor key, Tensor value"
_SDPA = "bool is_causal, float? scale, bool enable_gqa"
_FLASH = "float? softmax_scale, bool causal, SymInt[] window_size, float softcap"
_DESCALES = "Tensor? q_descale, Tensor? k_descale, Tensor? v_descale"


def _define(
    name: str,
    function: Callable[..., Any],
    fake: Callable[..., Any],
    parameters: str,
    results: str,
    *optional: str,
) -> None:
    """The op takes the parameters, `emulate`, and then `arch` and others that default to None.

    `function` and `fake` take them by name.
    """
    declared = [*parameters.split(", "), "str? emulate"]
    later = ["str? arch", *optional]
    names = [each.split()[1] for each in (*declared, *later)]

    def kernel(first: Tensor, *others: Any) -> Any:
        given = zip(names[1:], others, strict=False)
        options = {x: value for x, value in given if value is not None or x in required}
        result = call(function, options.pop("emulate"), first, **options)
        return None if results == "()" else result

    required = names[: len(declared)]
    define(
        name,
        kernel,
        lambda *arguments: fake(**dict(zip(names, arguments, strict=False))),
        writes=tuple(re.findall(r"!\)\?? (\w+)", parameters)),
        schema=f"({', '.join([*declared, *(f'{each}=None' for each in later)])}) -> {results}",
    )


def _product(function: Callable[..., Any]) -> Callable[..., Any]:
    """A schema has no unions or mappings, so some of the function's arguments come in parts."""

    def multiply(a: Any, *, output_scale: Any, spec: str | None = None, **options: Any) -> Any:
        inputs = [options.pop(name) for name in EPILOGUE_INPUTS if name in options]
        output_scale = options.pop("output_scales", output_scale)
        return function(
            a, **options, output_scale=output_scale, epilogue_inputs=inputs, spec=read_spec(spec)
        )

    return multiply


def _paged(q: Any, **options: Any) -> Any:
    return attention.flash_attn_varlen_func(q, **options, return_attn_probs=True)[:2]


def _nothing(**_: Any) -> None:
    """The results of an op that only writes in place."""


def empty_product(a: Tensor, b: Tensor, activation: str | None, out_dtype: Any, **_: Any) -> Tensor:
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


_matmul, _grouped_matmul = _product(gemm.matmul), _product(gemm.grouped_matmul)
_DENSE, _GROUPED = (
    f"Tensor a, Tensor b, {_FUSED}",
    f"Tensor a, Tensor b, Tensor group_sizes, {_FUSED}",
)
_define("scaled_gemm", _matmul, empty_product, _DENSE, "Tensor", *_MORE)
_define("gemm_out", _matmul, _nothing, f"{_DENSE}, {_OUT}, Tensor(b!)? workspace", "()", *_MORE)
_define("grouped_gemm", _grouped_matmul, _grouped, _GROUPED, "Tensor", *_MORE)
_define("grouped_gemm_out", _grouped_matmul, _nothing, f"{_GROUPED}, {_OUT}", "()", *_MORE)

_define(
    "sage_attention",
    partial(attention.sage_attention, return_lse=True),
    _attended,
    f"{_QKV}, Tensor? attn_mask, {_SDPA}",
    _PAIR,
)
_FP8 = f"{_QKV}, {_DESCALES}, Tensor? attn_mask, {_SDPA}"
_fp8 = partial(attention.fp8_attention, return_lse=True)
_define("fp8_attention", _fp8, _attended, _FP8, _PAIR)
_define(
    "fp8_attention_out",
    lambda query, **options: _fp8(query, **options)[1],
    lambda **options: _attended(**options)[1],
    f"{_FP8}, {_OUT}",
    "Tensor",
)
_define(
    "block_sparse_attention",
    partial(attention.block_sparse_attention, return_lse=True),
    _attended,
    f"{_QKV}, Tensor? block_mask, Tensor? block_indices, Tensor? block_counts, "
    f"SymInt[] block_size, {_SDPA}",
    _PAIR,
    "Tensor? attn_mask",
)
_define(
    "flash_attn_paged",
    _paged,
    lambda q, k, v, **_: flash_fake(q, k, v),
    "Tensor q, Tensor k, Tensor v, Tensor cu_seqlens_q, Tensor cu_seqlens_k, "
    f"SymInt? max_seqlen_q, SymInt? max_seqlen_k, float dropout_p, {_FLASH}, "
    "Tensor? alibi_slopes, Tensor block_table",
    _PAIR,
)
_define(
    "flash_attn_with_kvcache",
    partial(attention.flash_attn_with_kvcache, return_softmax_lse=True),
    lambda q, k_cache, v_cache, **_: flash_fake(q, k_cache, v_cache),
    "Tensor q, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor? k, Tensor? v, Tensor? rotary_cos, "
    "Tensor? rotary_sin, Tensor? cache_seqlens, Tensor? cache_batch_idx, Tensor? cache_leftpad, "
    f"Tensor? block_table, {_FLASH}, bool rotary_interleaved, Tensor? alibi_slopes, "
    "SymInt? num_splits",
    _PAIR,
)
_define(
    "unified_attention",
    attention.unified_attention,
    _nothing,
    f"Tensor q, Tensor k, Tensor v, {_OUT}, Tensor? cu_seqlens_q, SymInt? max_seqlen_q, "
    f"Tensor? seqused_k, SymInt? max_seqlen_k, Tensor? block_table, {_FLASH}, {_DESCALES}, "
    "Tensor? alibi_slopes, Tensor? output_scale, Tensor? qq_bias, Tensor? sinks",
    "()",
    "str? products",
)
