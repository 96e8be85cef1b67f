"""Registers the families."""

from rocke.family import hooks
from rocke_family_norm._norm import norm
from rocke_family_norm._sampling._draw import sample
from rocke_family_norm._sampling._mask import mask_logits
from rocke_family_norm._softmax import softmax

rocke_families, rocke_candidates = hooks(
    mask_logits,
    norm,
    sample,
    softmax,
)
