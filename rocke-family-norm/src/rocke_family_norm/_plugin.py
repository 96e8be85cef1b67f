"""Registers the families."""

from rocke.family import hooks
from rocke_family_norm._cross_entropy import cross_entropy, cross_entropy_backward
from rocke_family_norm._norm import norm
from rocke_family_norm._norm_backward import norm_backward
from rocke_family_norm._quantise import quantise, quantise_blocks, quantise_mx, quantise_tensor
from rocke_family_norm._reduce import reduction
from rocke_family_norm._sampling._draw import sample
from rocke_family_norm._sampling._mask import mask_logits
from rocke_family_norm._softmax import softmax
from rocke_family_norm._softmax_backward import softmax_backward

rocke_families, rocke_candidates = hooks(
    cross_entropy,
    cross_entropy_backward,
    quantise,
    quantise_blocks,
    quantise_mx,
    quantise_tensor,
    reduction,
    mask_logits,
    norm,
    sample,
    norm_backward,
    softmax,
    softmax_backward,
)
