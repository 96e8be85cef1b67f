"""Forward attention for rocKE."""

from rocke_family_attention._functions import (
    block_sparse_attention,
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
    scaled_dot_product_attention,
    unified_attention,
)
from rocke_family_attention._request import AttentionRequest
from rocke_family_attention._spec import AttentionSpec

__all__ = [
    "AttentionRequest",
    "AttentionSpec",
    "block_sparse_attention",
    "flash_attn_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "scaled_dot_product_attention",
    "unified_attention",
]
