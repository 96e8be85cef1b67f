"""Forward attention for rocKE."""

from rocke_family_attention._functions import (
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
    scaled_dot_product_attention,
    unified_attention,
)
from rocke_family_attention._request import AttentionRequest

__all__ = [
    "AttentionRequest",
    "flash_attn_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "scaled_dot_product_attention",
    "unified_attention",
]
