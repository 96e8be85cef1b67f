"""Quantising, with a family for each reach of a scale: a row, the tensor, a block, or MX's 32."""

from rocke_family_norm._quantise._blocks import quantise_blocks
from rocke_family_norm._quantise._mx import quantise_mx
from rocke_family_norm._quantise._rows import quantise
from rocke_family_norm._quantise._tensor import quantise_tensor

__all__ = ["quantise", "quantise_blocks", "quantise_mx", "quantise_tensor"]
