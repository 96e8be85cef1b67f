"""The ops behind attention, forward and backward. Each is a pure function: its seed is an input."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import rocke
import rocke_family_attention as family
from rocke_torch._bridge import call
from rocke_torch._library import define, packed

_Gradients = tuple[Tensor, Tensor, Tensor]


def _sdpa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    seed: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    emulate: str | None,
    arch: str | None = None,
) -> tuple[Tensor, Tensor]:
    out = _sdpa_result(q, k, v)
    _, lse = call(
        _attend, emulate, q, k, v, out, mask=mask, scale=scale, seed=seed, dropout_p=dropout_p,
        causal="top_left" if is_causal else None, return_lse=True, arch=arch,
    )  # fmt: skip
    return out, lse


def _attend(*arrays: Any, **options: Any) -> Any:
    return rocke.run("attention", *arrays, **options)


def _sdpa_result(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Its heads lie inside its positions if q's do, so that merging them needs no copy."""
    if not (q.dim() == k.dim() == v.dim() == 4 and q.shape[0] == k.shape[0]) or (
        k.shape[:3] != v.shape[:3]
    ):
        raise rocke.ArgumentError(
            f"q, k and v have the shapes {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}; "
            "pass [batch, heads, positions, features], with k and v alike but for their features"
        )
    (batch, heads, positions, _), features = q.shape, v.shape[3]
    shape, row = (batch, heads, positions, features), heads * features
    if q.stride(1) < q.stride(2) and row:
        strides = positions * row, features, row, 1
        return q.new_empty_strided(shape, strides, dtype=result_dtype(q))
    return q.new_empty(shape, dtype=result_dtype(q))


def result_dtype(q: Tensor) -> torch.dtype:
    return torch.bfloat16 if q.itemsize == 1 else q.dtype


def _sdpa_fake(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return _sdpa_result(q, k, v), q.new_empty(q.shape[:3], dtype=torch.float32)


def _sdpa_backward(
    grad: Tensor,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    seed: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    emulate: str | None,
    arch: str | None = None,
) -> _Gradients:
    dq, dk, dv = call(
        family.scaled_dot_product_attention_backward, emulate, packed(grad), q, k, v, out, lse,
        mask, dropout_p, is_causal, scale=scale, enable_gqa=True, seed=seed, arch=arch,
    )  # fmt: skip
    return dq, dk, dv


def _flash(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    alibi_slopes: Tensor | None,
    seed: Tensor | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    dropout_p: float,
    scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    softcap: float,
    deterministic: bool,
    emulate: str | None,
    arch: str | None = None,
) -> tuple[Tensor, Tensor]:
    lengths = _lengths(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    out, lse, _ = call(
        family.flash_attn_varlen_func if lengths else family.flash_attn_func, emulate, q, k, v,
        *lengths, dropout_p, scale, causal, window_size, softcap, alibi_slopes,
        return_attn_probs=True, seed=seed, arch=arch,
    )  # fmt: skip
    return out, lse


def flash_fake(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    *batch, positions, heads, _ = q.shape
    lse = q.new_empty(*batch, heads, positions, dtype=torch.float32)
    return q.new_empty(*q.shape[:-1], v.shape[-1], dtype=result_dtype(q)), lse


def _flash_backward(
    grad: Tensor,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    alibi_slopes: Tensor | None,
    seed: Tensor | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    dropout_p: float,
    scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    softcap: float,
    deterministic: bool,
    emulate: str | None,
    arch: str | None = None,
) -> _Gradients:
    lengths = _lengths(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    dq, dk, dv = call(
        family.flash_attn_varlen_backward if lengths else family.flash_attn_backward, emulate,
        packed(grad), q, k, v, out, lse, *lengths, dropout_p, scale, causal, window_size, softcap,
        alibi_slopes, deterministic or torch.are_deterministic_algorithms_enabled(), seed=seed,
        arch=arch,
    )  # fmt: skip
    return dq, dk, dv


def _lengths(of_q: Tensor | None, of_k: Tensor | None, *most: int | None) -> tuple[Any, ...]:
    if (of_q is None) != (of_k is None):
        raise rocke.ArgumentError("cu_seqlens_q and cu_seqlens_k go together; pass both or neither")
    return () if of_q is None else (of_q, of_k, *most)


def _backward_fake(
    grad: Tensor, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any
) -> _Gradients:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def _define(name: str, forward: Any, fake: Any, backward: Any, *, tensors: int, bias: str) -> None:
    """Both directions. The first arguments are `tensors`, and of those only `bias` is a float."""

    def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        if any(ctx.needs_input_grad[3:]):
            raise rocke.UnsupportedError(
                f"{bias} requires a gradient, which rocke::{name} does not compute; detach it, or "
                "use PyTorch's attention"
            )
        ctx.save_for_backward(*output, *inputs[:tensors])
        ctx.settings = tuple(inputs[tensors:])
        ctx.set_materialize_grads(False)

    def differentiate(ctx: Any, grad: Tensor | None, grad_lse: Tensor | None) -> tuple[Any, ...]:
        op = getattr(torch.ops.rocke, f"{name}_backward")
        out, lse, q, k, v, *rest = ctx.saved_tensors + ctx.settings
        dq, dk, dv = op(torch.zeros_like(out) if grad is None else grad, out, lse, q, k, v, *rest)
        if grad_lse is not None:
            rows = grad_lse if name == "sdpa" else grad_lse.mT
            more = op(*_standing_for(rows, out), lse, q, k, torch.zeros_like(v), *rest)
            dq, dk = dq + more[0], dk + more[1]
        return dq, dk, dv, *[None] * len(rest)

    define(name, forward, fake, save=save, backward=differentiate)
    define(f"{name}_backward", backward, _backward_fake)


def _standing_for(grad_lse: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
    """A gradient and a result that, with values of 0, make the kernel differentiate the LSE.

    It forms `dS = P * (dO @ V.T - sum(dO * O))`, and the LSE's share is `P * grad_lse`.
    """
    first = torch.arange(out.shape[-1], device=out.device) == 0
    return first.to(out.dtype).expand(out.shape), (first * -grad_lse[..., None]).to(out.dtype)


_define("sdpa", _sdpa, _sdpa_fake, _sdpa_backward, tensors=5, bias="the mask")
_define("flash_attn", _flash, flash_fake, _flash_backward, tensors=7, bias="alibi_slopes")
