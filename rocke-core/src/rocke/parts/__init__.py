"""What several families compute alike: activations, epilogues, the online softmax and quantising.

Each part takes scalars, vectors and tiles, with broadcasting by axis name.
"""

from rocke.parts._activations import (
    ACTIVATIONS,
    clamped_gated_silu,
    gated_gelu,
    gated_gelu_tanh,
    gated_silu,
    gelu,
    gelu_tanh,
    relu,
    silu,
    softplus,
)
from rocke.parts._epilogue import epilogue
from rocke.parts._quantising import dequantise, largest, mx_scale, quantise, scale_for
from rocke.parts._softmax import OnlineSoftmax

__all__ = [
    "ACTIVATIONS", "OnlineSoftmax", "clamped_gated_silu", "dequantise", "epilogue", "gated_gelu",
    "gated_gelu_tanh", "gated_silu", "gelu", "gelu_tanh", "largest", "mx_scale", "quantise", "relu",
    "scale_for", "silu", "softplus",
]  # fmt: skip
