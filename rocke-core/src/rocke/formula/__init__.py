"""Users' own functions of single elements, which are traced and then kept as text.

    lambda x: 30 * tanh(x / 30)    is    30.0 * tanh(x / 30.0)

Users call the functions here on their traced values. A family states a `Dialect`, has `trace` turn
a function into a formula for its request, and runs `evaluate` on the formula's `steps_of`, with the
`OPERATIONS` in a kernel. `docs/elementwise.md` is its manual.
"""

from rocke.formula._functions import (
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
from rocke.formula._operations import OPERATIONS
from rocke.formula._text import evaluate, steps_of, trace
from rocke.formula._traced import FUNCTIONS, Dialect, Step, Traced, apply

__all__ = [
    "FUNCTIONS", "OPERATIONS", "Dialect", "Step", "Traced", "apply", "clamp", "erf", "evaluate",
    "exp", "gelu", "gelu_tanh", "log", "maximum", "minimum", "relu", "sigmoid", "silu",
    "sqrt", "steps_of", "tanh", "trace", "where",
]  # fmt: skip
