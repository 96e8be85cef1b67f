"""Users' own epilogues: a Python function is traced, and kept as the text of a formula."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypeVar

from rocke import ArgumentError, formula
from rocke_family_gemm._inputs import ACTIVATIONS, FORMULA_INPUTS, STORE_PATHS

_FUNCTIONS = {
    "abs", "clamp", "erf", "exp", "gelu", "gelu_tanh", "log", "maximum", "minimum", "relu",
    "sigmoid", "silu", "sqrt", "tanh", "where",
}  # fmt: skip
"""Those whose errors the reference can bound."""

_EPILOGUES = formula.Dialect(
    arguments=("x", *FORMULA_INPUTS),
    lacks=formula.FUNCTIONS.keys() - _FUNCTIONS,
    rounds=True,
    noun="epilogue",
    module="rocke_family_gemm.elementwise",
    arrays_go="in epilogue_inputs",
)

_Result = TypeVar("_Result")


def formula_of(epilogue: object, inputs: int) -> str:
    """The formula of a function of x and so many inputs, or of a formula in any spelling.

    A function is run each time, because what it closes over may have changed.
    """
    if isinstance(epilogue, str):
        if (word := epilogue.strip().lower()) in STORE_PATHS:
            raise ArgumentError(
                f"this epilogue is a formula in x; {word!r} is a way to store C, "
                "so give it as the spec's epilogue"
            )
        if word in ACTIVATIONS:
            raise ArgumentError(f"an epilogue is a formula in x; pass {word!r} as the activation")
    arguments = _EPILOGUES.arguments[: 1 + inputs]
    return formula.trace(_EPILOGUES, epilogue, arguments, f"x and {inputs} epilogue_inputs")


def inputs_of(text: str) -> list[str]:
    return [name for name in FORMULA_INPUTS if (name,) in formula.steps_of(_EPILOGUES, text)]


def evaluate(
    text: str,
    arguments: Mapping[str, _Result],
    operations: Mapping[str, Callable[..., _Result]],
    number: Callable[[float], _Result],
) -> _Result:
    """Evaluates a formula with any meaning for its operations: a kernel's, or a reference's."""
    return formula.evaluate(formula.steps_of(_EPILOGUES, text), arguments, operations, number)
