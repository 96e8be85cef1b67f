"""What works along a row: norms, softmax, reductions, cross-entropy, quantising and sampling."""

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
    "apply_min_p",
    "apply_top_k_top_p",
    "sample",
    "top_k_top_p_sampling_from_logits",
    "top_k_top_p_sampling_from_probs",
]
