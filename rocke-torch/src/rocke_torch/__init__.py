"""rocKE for PyTorch: ops with autograd, and a backend for `torch.compile`."""

from rocke_torch._attention import (
    block_sparse_attention,
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
    fp8_attention,
    sage_attention,
    scaled_dot_product_attention,
    unified_attention,
)
from rocke_torch._backend import Backend
from rocke_torch._backend._report import Decision
from rocke_torch._gemm import grouped_matmul, linear, matmul, scaled_matmul
from rocke_torch._losses import cross_entropy, cross_entropy_backward
from rocke_torch._quantising import (
    mx_quantize,
    mxfp8_e4m3_quantize,
    per_block_cast_to_fp8,
    per_token_group_quant_fp8,
    per_token_group_quant_int8,
    scaled_fp8_quant,
    scaled_int8_quant,
)
from rocke_torch._reductions import amax, amin, argmax, argmin, max, mean, min, prod, sum
from rocke_torch._rotary import (
    apply_rotary_pos_emb,
    apply_rotary_pos_emb_backward,
    fused_qk_norm_rope,
    merge_attn_states,
    reshape_and_cache_flash,
    rotary_embedding,
)
from rocke_torch._sampling import (
    apply_min_p,
    apply_top_k_top_p,
    sample,
    top_k_top_p_sampling_from_logits,
    top_k_top_p_sampling_from_probs,
)

# isort: split
from rocke_torch._families import run  # Its ops come last, so that the others keep their names.

__all__ = [
    "Backend",
    "Decision",
    "amax",
    "amin",
    "apply_min_p",
    "apply_rotary_pos_emb",
    "apply_rotary_pos_emb_backward",
    "apply_top_k_top_p",
    "argmax",
    "argmin",
    "block_sparse_attention",
    "cross_entropy",
    "cross_entropy_backward",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "fp8_attention",
    "fused_qk_norm_rope",
    "grouped_matmul",
    "linear",
    "matmul",
    "max",
    "mean",
    "merge_attn_states",
    "min",
    "mx_quantize",
    "mxfp8_e4m3_quantize",
    "per_block_cast_to_fp8",
    "per_token_group_quant_fp8",
    "per_token_group_quant_int8",
    "prod",
    "reshape_and_cache_flash",
    "rotary_embedding",
    "run",
    "sage_attention",
    "sample",
    "scaled_dot_product_attention",
    "scaled_fp8_quant",
    "scaled_int8_quant",
    "scaled_matmul",
    "sum",
    "top_k_top_p_sampling_from_logits",
    "top_k_top_p_sampling_from_probs",
    "unified_attention",
]
