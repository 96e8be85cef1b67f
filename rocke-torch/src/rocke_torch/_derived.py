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
    call: Callable[..., Any] | None = None,
    without: Collection[str] = (),
    suffix: str = "",
) -> Op:
    """`torch.ops.rocke.<its name>`. Its first parameter is a tensor, and no result is an argument.

    Args:
        writes: The arguments that it changes.
        results: As in a schema, where they are not as annotated.
        call: What runs in its place, with the same keywords.
        without: Its parameters that the op lacks.
        suffix: Of the op's name.
    """
    signature, parameters = inspect.signature(function), []
    kept = ((name, each) for name, each in signature.parameters.items() if name not in without)
    for number, (name, parameter) in enumerate(kept):
        kind, _, others = parameter.annotation.partition(" | ")
        alias = f"(a{number}!)" if name in writes else ""
        parameters.append(f"{_TYPES[kind]}{alias}{'?' * others.endswith('None')} {name}")
    returned = signature.return_annotation
    several = f"({', '.join(['Tensor'] * returned.count('ArrayLike'))})"
    results = results or _RESULTS.get(returned, several)
    listed = ", ".join([*parameters, "str? emulate"])
    return Op(function.__name__ + suffix, call or function, listed, results, gradient=gradient)


def derived(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Its namesake in rocke-torch, which calls that op. The options are those of `op_of`."""
    return namesake(function, op_of(function, **options))


def with_destination(function: Callable[..., Any], out: str, **options: Any) -> Callable[..., Any]:
    """The namesake of one whose first result is its argument `out`, if that is not None.

    That takes a second op, `<its name>_out`, which returns only the other results.
    """
    others = inspect.signature(function).return_annotation.count("ArrayLike") - 1

    def write(**named: Any) -> Any:
        results = function(**named)
        return results[1] if others == 1 else results[1:] if others else None

    results = "Tensor" if others == 1 else f"({', '.join(['Tensor'] * others)})"
    allocating = op_of(function, without=[out], **options)
    writing = op_of(function, writes=[out], results=results, call=write, suffix="_out")

    def body(**named: Any) -> Any:
        if (destination := named.pop(out)) is None:
            return allocating(**named)
        rest = writing(**named, **{out: destination})
        return (destination, *([rest] if others == 1 else rest)) if others else destination

    return namesake(function, body)
