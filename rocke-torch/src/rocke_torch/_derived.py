"""Makes a torch op of a family's function, with a schema that follows from its annotations."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection
from typing import Any

from rocke_torch._arguments import namesake
from rocke_torch._op import Gradient, Op

_TYPES = {
    "ArrayLike": "Tensor",
    "DTypeLike": "ScalarType",
    "Sequence[int]": "SymInt[]",
    "int": "SymInt",
    "float": "float",
    "bool": "bool",
    "str": "str",
}
_RESULTS = {"None": "()", "ArrayLike": "Tensor", "tuple[ArrayLike, ...]": "Tensor[]"}


def op_of(
    function: Callable[..., Any],
    *,
    writes: Collection[str] = (),
    results: str = "",
    gradient: Gradient | None = None,
) -> Op:
    """`torch.ops.rocke.<its name>`. Its first parameter is a tensor, and no result is an argument.

    Args:
        writes: The arguments that it changes.
        results: As in a schema, where they are not as annotated.
    """
    signature, parameters = inspect.signature(function), []
    for number, (name, parameter) in enumerate(signature.parameters.items()):
        kind, _, others = parameter.annotation.partition(" | ")
        alias = f"(a{number}!)" if name in writes else ""
        parameters.append(f"{_TYPES[kind]}{alias}{'?' * others.endswith('None')} {name}")
    returned = signature.return_annotation
    several = f"({', '.join(['Tensor'] * returned.count('ArrayLike'))})"
    results = results or _RESULTS.get(returned, several)
    listed = ", ".join([*parameters, "str? emulate"])
    return Op(function.__name__, function, listed, results, gradient=gradient)


def derived(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Its namesake in rocke-torch, which calls that op. The options are those of `op_of`."""
    return namesake(function, op_of(function, **options))
