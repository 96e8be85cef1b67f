"""What an epilogue can do to its traced values, beside Python's operators.

    matmul(a, b, epilogue=lambda x: 30 * tanh(x / 30))

All of it is in fp32, and a NaN among the operands gives NaN, as in torch.
"""

from rocke.formula import (
    Traced,
    clamp,
    erf,
    exp,
    gelu,
    gelu_tanh,
    log,
    maximum,
    minimum,
    relu,
    sigmoid,
    silu,
    sqrt,
    tanh,
    where,
)

__all__ = [
    "Traced", "clamp", "erf", "exp", "gelu", "gelu_tanh", "log", "maximum", "minimum", "relu",
    "sigmoid", "silu", "sqrt", "tanh", "where",
]  # fmt: skip
