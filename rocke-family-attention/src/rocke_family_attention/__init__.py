"""Attention for rocKE, and its gradients."""

from rocke_family_attention._functions._backward import (
    flash_attn_backward,
    flash_attn_varlen_backward,
    scaled_dot_product_attention_backward,
)
from rocke_family_attention._functions._flash import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)
from rocke_family_attention._functions._sdpa import (
    block_sparse_attention,
    fp8_attention,
    sage_attention,
    scaled_dot_product_attention,
)
from rocke_family_attention._functions._unified import unified_attention
from rocke_family_attention._signature._backward import AttentionBackwardRequest
from rocke_family_attention._signature._forward import AttentionRequest
from rocke_family_attention._spec._forward import AttentionSpec

__all__ = [
    "AttentionBackwardRequest",
    "AttentionRequest",
    "AttentionSpec",
    "block_sparse_attention",
    "flash_attn_backward",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_backward",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "fp8_attention",
    "sage_attention",
    "scaled_dot_product_attention",
    "scaled_dot_product_attention_backward",
    "unified_attention",
]
