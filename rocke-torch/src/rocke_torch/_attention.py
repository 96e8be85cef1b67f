"""The attention functions. Each has the parameters of its namesake in the family."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

import rocke
import rocke_family_attention as family
from rocke_family_attention import conventions
from rocke_family_attention.conventions import scalar
from rocke_torch import _attention_ops as ops
from rocke_torch._arguments import (
    autocast,
    broadcast_shapes,
    broadcast_to,
    namesake,
    require_tensors,
)
from rocke_torch._op import Named
from rocke_torch._seed import seed_for


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    seed: Tensor | int | None = None,
    return_lse: bool = False,
    arch: str | None = None,
    emulate: str | None = None,
) -> Any:
    """Shapes are `[..., heads, positions, features]`, and causal is top-left.

    The mask broadcasts, and gets no gradient. True means attend, and a float is added to the score.
    `return_lse` gives `(out, lse)`, and gradients flow through both.
    """
    require_tensors(query=query, key=key, value=value)
    q, k, v, mask, lead = with_four_axes(query, key, value, attn_mask, enable_gqa)
    dropout_p = scalar("dropout_p", dropout_p)
    out, lse = ops.SDPA(
        q=q, k=k, v=v, mask=mask, seed=seed_for(dropout_p, seed, q), dropout_p=dropout_p,
        is_causal=is_causal, scale=scale, emulate=emulate, arch=arch,
    )  # fmt: skip
    if len(lead) != 2:
        out, lse = out.reshape(*lead, *out.shape[2:]), lse.reshape(*lead, lse.shape[2])
    return (out, lse) if return_lse else out


def with_four_axes(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, enable_gqa: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, tuple[int, ...]]:
    """The tensors, cast and with one batch axis; and the result's shape before its positions."""
    if mask is None and q.dim() == k.dim() == v.dim() == 4:  # the usual call, in a few microseconds
        (batch, heads, _, _), (k_batch, k_heads, _, _), (v_batch, v_heads, _, _) = (
            q.shape,
            k.shape,
            v.shape,
        )
        if batch == k_batch == v_batch and (enable_gqa or heads == k_heads == v_heads):
            return autocast(q), autocast(k), autocast(v), None, (batch, heads)
    if min(q.dim(), k.dim(), v.dim()) < (own := 3 if enable_gqa else 2):
        raise rocke.ArgumentError(f"query, key and value need at least {own} axes each")
    common = broadcast_shapes(q.shape[:-own], k.shape[:-own], v.shape[:-own])
    lead = (*common, *q.shape[-own:-2])

    def fold(name: str, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
        tensor = autocast(tensor)
        if tensor.dim() == len(shape) == 4 and tensor.shape == shape:
            return tensor
        heads = shape[-3] if len(shape) > 2 else 1
        return broadcast_to(name, tensor, shape).reshape(math.prod(shape[:-3]), heads, *shape[-2:])

    if mask is not None:
        require_tensors(attn_mask=mask)
        mask = fold("attn_mask", mask, (*lead, q.shape[-2], k.shape[-2]))
    q = fold("query", q, (*common, *q.shape[-own:]))
    k = fold("key", k, (*common, *k.shape[-own:]))
    v = fold("value", v, (*common, *v.shape[-own:]))
    return q, k, v, mask, lead


def _cast(named: Named, *names: str) -> Named:
    """The arguments, of which those tensors are as autocast would have them."""
    require_tensors(**{name: named[name] for name in names})
    return {**named, **{name: autocast(named[name]) for name in names}}


def _flash_settings(named: Named) -> Named:
    """The arguments, with FlashAttention's settings as plain numbers."""
    names = "softmax_scale", "causal", "window_size", "softcap"
    settings = conventions.flash_settings(*[named[name] for name in names])
    return {**named, **dict(zip(names, settings, strict=True))}


def _flash(return_attn_probs: bool, deterministic: bool, seed: Any, **given: Any) -> Any:
    """Any of FlashAttention's six functions. Autograd stacks the gradients of a packed tensor."""
    named = _flash_settings(given)
    for name in ("cu_seqlens", "max_seqlen"):
        if name in named:
            named[f"{name}_q"] = named[f"{name}_k"] = named.pop(name)
    for name in ("qkv", "kv"):
        if name in named:
            require_tensors(**{name: named[name]})
            lead = ["total"] if "cu_seqlens_q" in named else ["batch", "positions"]
            conventions.require_packed(name, named[name], *lead)
            named.update(zip(name, named.pop(name).unbind(-3), strict=True))
    require_tensors(**{name: value for name, value in named.items() if "cu_seqlens" in name})
    if (table := named.pop("block_table", None)) is not None:
        out, lse = ops.PAGED(**named, block_table=table)
    else:
        named = {"cu_seqlens_q": None, "cu_seqlens_k": None, **_cast(named, "q", "k", "v")}
        named["dropout_p"], named["scale"] = (
            scalar("dropout_p", named["dropout_p"]),
            named.pop("softmax_scale"),
        )
        seed = seed_for(named["dropout_p"], seed, named["q"])
        out, lse = ops.FLASH(**named, seed=seed, deterministic=bool(deterministic))
    return (out, lse, None) if return_attn_probs else out


def _with_kvcache(return_softmax_lse: bool, **named: Any) -> Any:
    require_tensors(q=named["q"], k_cache=named["k_cache"])
    if named["cache_seqlens"] is not None:
        named["cache_seqlens"] = _for_each_sequence(**named)
    result = ops.KVCACHE(**_flash_settings(named))
    return result if return_softmax_lse else result[0]


def _for_each_sequence(
    cache_seqlens: Any, q: Tensor, k_cache: Tensor, k: Any, block_table: Any, **_: Any
) -> Any:
    """The op takes a length for each sequence. One that is on the device stays there."""
    if isinstance(length := cache_seqlens, Tensor) and (length.dim() or length.is_floating_point()):
        return length
    capacity = k_cache.shape[1] * (1 if block_table is None else block_table.shape[1])
    if isinstance(length, Tensor):  # A cast alone would wrap round.
        return length.long().clamp(-1, capacity).to(q.device, torch.int32).repeat(q.shape[0])
    if not isinstance(length := scalar("cache_seqlens", length), int | torch.SymInt):
        raise rocke.ArgumentError(f"cache_seqlens is {length!r:.40}; pass an integer or a tensor")
    most = capacity - (0 if k is None else k.shape[1])
    if not 0 <= length <= most:
        raise rocke.ArgumentError(f"cache_seqlens is {length}; it must be 0 to {most}")
    return q.new_full(q.shape[:1], length, dtype=torch.int32)


def _unified(**given: Any) -> Any:
    """The op lacks the keywords that only tune the originals' kernels, or that are refused."""
    conventions.refuse_features(**{name: given[name] for name in conventions.FEATURES})
    require_tensors(q=given["q"])
    ops.UNIFIED(**_flash_settings({name: given[name] for name in ops.UNIFIED.names}))
    return given["out"]


def _sage(return_lse: bool, **named: Any) -> Any:
    result = ops.SAGE(**_cast(named, "query", "key", "value"))
    return result if return_lse else result[0]


def _fp8(return_lse: bool, out: Tensor | None, **named: Any) -> Any:
    require_tensors(query=named["query"])
    result = ops.FP8(**named) if out is None else (out, ops.FP8_OUT(**named, out=out))
    return result if return_lse else result[0]


def _block_sparse(return_lse: bool, **given: Any) -> Any:
    named, names = _cast(given, "query", "key", "value"), ("block_mask", "block_size", "attn_mask")
    blocks = conventions.read_blocks(named["query"], named["key"], *[named[x] for x in names])
    result = ops.SPARSE(**{**named, **dict(zip(names, blocks, strict=True))})
    return result if return_lse else result[0]


flash_attn_func = namesake(family.flash_attn_func, _flash)
flash_attn_qkvpacked_func = namesake(family.flash_attn_qkvpacked_func, _flash)
flash_attn_kvpacked_func = namesake(family.flash_attn_kvpacked_func, _flash)
flash_attn_varlen_func = namesake(family.flash_attn_varlen_func, _flash)
flash_attn_varlen_qkvpacked_func = namesake(family.flash_attn_varlen_qkvpacked_func, _flash)
flash_attn_varlen_kvpacked_func = namesake(family.flash_attn_varlen_kvpacked_func, _flash)
flash_attn_with_kvcache = namesake(family.flash_attn_with_kvcache, _with_kvcache)
unified_attention = namesake(family.unified_attention, _unified)
sage_attention = namesake(family.sage_attention, _sage)
fp8_attention = namesake(family.fp8_attention, _fp8)
block_sparse_attention = namesake(family.block_sparse_attention, _block_sparse)
