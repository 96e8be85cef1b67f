"""The ops behind attention, and their gradients. Each is pure: dropout's seed is an input."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import rocke
import rocke_family_attention as family
from rocke_torch._arguments import with_unit_stride
from rocke_torch._op import Gradient, Named, Op


def _add_result(named: Named) -> None:
    """Its heads lie inside its positions if q's do, so that merging them needs no copy."""
    q, v = named["q"], named["v"]
    if not q.dim() == named["k"].dim() == v.dim() == 4:
        raise rocke.ArgumentError("q, k and v need the axes [batch, heads, positions, features]")
    (batch, heads, positions, _), features = q.shape, v.shape[3]
    if q.stride(1) < q.stride(2) and (row := heads * features):
        shape, strides = (batch, heads, positions, features), (positions * row, features, row, 1)
        dtype = torch.bfloat16 if q.itemsize == 1 else q.dtype
        named["out"] = q.new_empty_strided(shape, strides, dtype=dtype)


def _sdpa(q: Any, k: Any, v: Any, is_causal: bool, out: Any = None, **named: Any) -> Any:
    causal = "top_left" if is_causal else None
    return rocke.run("attention", q, k, v, out, **named, causal=causal, return_lse=True)


def _sdpa_backward(
    grad: Any, q: Any, k: Any, v: Any, out: Any, lse: Any, is_causal: bool, **named: Any
) -> Any:
    causal = "top_left" if is_causal else None
    return rocke.run("attention_backward", grad, q, k, v, out, lse, **named, causal=causal)


def _flash(dense: Any, packed: Any, *first: Any, scale: float | None, **named: Any) -> Any:
    """Calls the function for packed sequences if the call has their starts."""
    if (named["cu_seqlens_q"] is None) != (named["cu_seqlens_k"] is None):
        raise rocke.ArgumentError("cu_seqlens_q and cu_seqlens_k go together; pass both or neither")
    if named["cu_seqlens_q"] is not None:
        return packed(*first, **named, softmax_scale=scale)
    return dense(
        *first, **{x: y for x, y in named.items() if "seqlen" not in x}, softmax_scale=scale
    )


def _flash_forward(**named: Any) -> Any:
    functions = family.flash_attn_func, family.flash_attn_varlen_func
    return _flash(*functions, **named, return_attn_probs=True)[:2]


def _flash_backward(grad: Any, **named: Any) -> Any:
    return _flash(family.flash_attn_backward, family.flash_attn_varlen_backward, grad, **named)


def _with_gradient(
    name: str, forward: Any, backward: Callable[..., Any], parameters: str, prepare: Any = None
) -> Op:
    """Makes the ops of both directions, and returns the forward one."""
    inputs = f"Tensor grad, Tensor out, Tensor lse, {parameters}"
    backward_op = Op(f"{name}_backward", backward, inputs, "(Tensor, Tensor, Tensor)")

    def save(tensors: Named, options: Named, result: tuple[Tensor, Tensor]) -> None:
        for bias, what in ("mask", "the mask"), ("alibi_slopes", "alibi_slopes"):
            if tensors.get(bias) is not None and tensors[bias].requires_grad:
                raise rocke.UnsupportedError(
                    f"{what} requires a gradient, which rocke::{name} does not compute; detach "
                    "it, or use PyTorch's attention"
                )
        tensors["out"], tensors["lse"] = result

    def differentiate(saved: Named, needed: set[str], grad: Any, grad_lse: Any) -> Named:
        grad = torch.zeros_like(saved["out"]) if grad is None else with_unit_stride(grad)
        dq, dk, dv = backward_op(grad=grad, **saved)
        if grad_lse is not None:
            grad, out = _standing_for(grad_lse if name == "sdpa" else grad_lse.mT, saved["out"])
            others = {**saved, "out": out, "v": torch.zeros_like(saved["v"])}
            more = backward_op(grad=grad, **others)
            dq, dk = dq + more[0], dk + more[1]
        return {"q": dq, "k": dk, "v": dv}

    gradient = Gradient(save, differentiate)
    return Op(name, forward, parameters, _PAIR, prepare=prepare, gradient=gradient)


def _standing_for(grad_lse: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
    """A gradient and a result that, with values of 0, make the kernel differentiate the LSE.

    It forms `dS = P * (dO @ V.T - sum(dO * O))`, and the LSE's share is `P * grad_lse`.
    """
    first = torch.arange(out.shape[-1], device=out.device) == 0
    return first.to(out.dtype).expand(out.shape), (first * -grad_lse[..., None]).to(out.dtype)


def _paged(**named: Any) -> Any:
    return family.flash_attn_varlen_func(**named, return_attn_probs=True)[:2]


_PAIR, _OUT, _WHERE = "(Tensor, Tensor)", "Tensor(a!) out", "str? emulate, str? arch"
_QKV, _NAMED_QKV = "Tensor q, Tensor k, Tensor v", "Tensor query, Tensor key, Tensor value"
_SDPA = "bool is_causal, float? scale, bool enable_gqa"
_FLASH = "bool causal, SymInt[] window_size, float softcap"
_BOUNDS = "SymInt? max_seqlen_q, SymInt? max_seqlen_k"
_DESCALES = "Tensor? q_descale, Tensor? k_descale, Tensor? v_descale"
_FP8 = f"{_NAMED_QKV}, {_DESCALES}, Tensor? attn_mask, {_SDPA}"
_fp8 = partial(family.fp8_attention, return_lse=True)

SDPA = _with_gradient(
    "sdpa",
    _sdpa,
    _sdpa_backward,
    f"{_QKV}, Tensor? mask, Tensor? seed, float dropout_p, bool is_causal, float? scale, {_WHERE}",
    _add_result,
)
FLASH = _with_gradient(
    "flash_attn",
    _flash_forward,
    _flash_backward,
    f"{_QKV}, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? alibi_slopes, Tensor? seed, "
    f"{_BOUNDS}, float dropout_p, float? scale, {_FLASH}, bool deterministic, {_WHERE}",
)
PAGED = Op(
    "flash_attn_paged",
    _paged,
    f"{_QKV}, Tensor cu_seqlens_q, Tensor cu_seqlens_k, {_BOUNDS}, float dropout_p, "
    f"float? softmax_scale, {_FLASH}, Tensor? alibi_slopes, Tensor block_table, {_WHERE}",
    _PAIR,
)
KVCACHE = Op(
    "flash_attn_with_kvcache",
    partial(family.flash_attn_with_kvcache, return_softmax_lse=True),
    "Tensor q, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor? k, Tensor? v, Tensor? rotary_cos, "
    "Tensor? rotary_sin, Tensor? cache_seqlens, Tensor? cache_batch_idx, Tensor? cache_leftpad, "
    f"Tensor? block_table, float? softmax_scale, {_FLASH}, bool rotary_interleaved, "
    f"Tensor? alibi_slopes, SymInt? num_splits, {_WHERE}",
    _PAIR,
)
UNIFIED = Op(
    "unified_attention",
    family.unified_attention,
    f"{_QKV}, {_OUT}, Tensor? cu_seqlens_q, SymInt? max_seqlen_q, Tensor? seqused_k, "
    f"SymInt? max_seqlen_k, Tensor? block_table, float? softmax_scale, {_FLASH}, {_DESCALES}, "
    f"Tensor? alibi_slopes, Tensor? output_scale, Tensor? qq_bias, Tensor? sinks, {_WHERE}, "
    "str? products",
    "()",
)
SAGE = Op(
    "sage_attention",
    partial(family.sage_attention, return_lse=True),
    f"{_NAMED_QKV}, Tensor? attn_mask, {_SDPA}, {_WHERE}",
    _PAIR,
)
SPARSE = Op(
    "block_sparse_attention",
    partial(family.block_sparse_attention, return_lse=True),
    f"{_NAMED_QKV}, Tensor? block_mask, Tensor? block_indices, Tensor? block_counts, "
    f"SymInt[] block_size, {_SDPA}, {_WHERE}, Tensor? attn_mask",
    _PAIR,
)
FP8 = Op("fp8_attention", _fp8, f"{_FP8}, {_WHERE}", _PAIR)
FP8_OUT = Op("fp8_attention_out", lambda **named: _fp8(**named)[1], f"{_FP8}, {_OUT}, {_WHERE}")
