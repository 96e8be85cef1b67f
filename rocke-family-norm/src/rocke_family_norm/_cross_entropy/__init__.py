"""Cross-entropy against class indices, and its gradient."""

from rocke_family_norm._cross_entropy._backward import (
    CrossEntropyBackwardRequest,
    cross_entropy_backward,
)
from rocke_family_norm._cross_entropy._forward import cross_entropy
from rocke_family_norm._cross_entropy._signature import CrossEntropyRequest

__all__ = [
    "CrossEntropyBackwardRequest",
    "CrossEntropyRequest",
    "cross_entropy",
    "cross_entropy_backward",
]
