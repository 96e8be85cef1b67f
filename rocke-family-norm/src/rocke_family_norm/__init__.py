"""What works along a row: norms, softmax, reductions, cross-entropy, quantising and sampling."""

from rocke_family_norm._functions.losses import cross_entropy, cross_entropy_backward
from rocke_family_norm._functions.quantising import (
    mx_quantize,
    mxfp8_e4m3_quantize,
    per_block_cast_to_fp8,
    per_token_group_quant_fp8,
    per_token_group_quant_int8,
    scaled_fp8_quant,
    scaled_int8_quant,
)
from rocke_family_norm._functions.reductions import (
    amax,
    amin,
    argmax,
    argmin,
    max,
    mean,
    min,
    prod,
    sum,
)
from rocke_family_norm._functions.sampling import (
    apply_min_p,
    apply_top_k_top_p,
    sample,
    top_k_top_p_sampling_from_logits,
    top_k_top_p_sampling_from_probs,
)
from rocke_family_norm._sampling._draw import SampleRequest
from rocke_family_norm._sampling._mask import MaskRequest

__all__ = [
    "MaskRequest",
    "SampleRequest",
    "amax",
    "amin",
    "apply_min_p",
    "apply_top_k_top_p",
    "argmax",
    "argmin",
    "cross_entropy",
    "cross_entropy_backward",
    "max",
    "mean",
    "min",
    "mx_quantize",
    "mxfp8_e4m3_quantize",
    "per_block_cast_to_fp8",
    "per_token_group_quant_fp8",
    "per_token_group_quant_int8",
    "prod",
    "sample",
    "scaled_fp8_quant",
    "scaled_int8_quant",
    "sum",
    "top_k_top_p_sampling_from_logits",
    "top_k_top_p_sampling_from_probs",
]
