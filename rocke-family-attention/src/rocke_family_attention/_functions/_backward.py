"""The gradients of the drop-in functions. Each gives `(dq, dk, dv)`, shaped as q, k and v.

After the result's gradient, each takes the forward call's q, k and v, its result and log-sum-exp,
and then its options. With dropout, `seed` must be that call's too.
"""

from __future__ import annotations

from typing import Any

import rocke
from rocke_family_attention._functions._options import flash_options, sdpa_options
from rocke_family_attention.conventions import integer, scalar


def _differentiate(*arrays: Any, dropout_p: Any, **options: Any) -> Any:
    dropout_p = scalar("dropout_p", dropout_p)
    return rocke.run("attention_backward", *arrays, dropout_p=dropout_p, **options)


def scaled_dot_product_attention_backward(
    grad_out: Any,
    query: Any,
    key: Any,
    value: Any,
    out: Any,
    lse: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    seed: Any = None,
    arch: str | None = None,
) -> Any:
    """The gradients of `scaled_dot_product_attention`. The mask gets no gradient."""
    return _differentiate(
        grad_out, query, key, value, out, lse, **sdpa_options(is_causal, scale, enable_gqa),
        mask=attn_mask, dropout_p=dropout_p, seed=seed, arch=arch,
    )  # fmt: skip


def flash_attn_backward(
    dout: Any,
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    lse: Any,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = (-1, -1),
    softcap: float | None = 0.0,
    alibi_slopes: Any = None,
    deterministic: bool = False,
    *,
    seed: Any = None,
    arch: str | None = None,
) -> Any:
    """The gradients of `flash_attn_func`. Every run is deterministic, and the slopes get none."""
    return _differentiate(
        dout, q, k, v, out, lse, **flash_options(softmax_scale, causal, window_size, softcap),
        dropout_p=dropout_p, alibi_slopes=alibi_slopes, seed=seed, arch=arch,
    )  # fmt: skip


def flash_attn_varlen_backward(
    dout: Any,
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    lse: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = (-1, -1),
    softcap: float | None = 0.0,
    alibi_slopes: Any = None,
    deterministic: bool = False,
    *,
    seed: Any = None,
    arch: str | None = None,
) -> Any:
    """The gradients of `flash_attn_varlen_func`. Those of rows that are in no sequence are 0."""
    return _differentiate(
        dout, q, k, v, out, lse, **flash_options(softmax_scale, causal, window_size, softcap),
        cu_seqlens_q=cu_seqlens_q, max_seqlen_q=integer("max_seqlen_q", max_seqlen_q),
        cu_seqlens_k=cu_seqlens_k, max_seqlen_k=integer("max_seqlen_k", max_seqlen_k),
        dropout_p=dropout_p, alibi_slopes=alibi_slopes, seed=seed, arch=arch,
    )  # fmt: skip
