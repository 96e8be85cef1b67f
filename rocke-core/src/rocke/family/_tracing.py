"""Runs a kernel's function on what a signature and a spec give it, and records its graph."""

from __future__ import annotations

import contextlib
import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from rocke._errors import IRError, PluginError, choices
from rocke._trace._graph import TRACED, Graph, Sizes
from rocke._trace._nodes import Storage
from rocke._trace._tensor import Tensor
from rocke._trace._tile import Tile
from rocke._trace._types import as_dtype
from rocke.expr import evaluate
from rocke.family._declarations import Declarations
from rocke.family._placement import storage_of
from rocke.family._scalars import Constant, DType, Float, Int
from rocke.ir import Location, Scalar, f32, i32, i64
from rocke.lang._lifting import NUMBERS_AS
from rocke.lang._tracer import location_in


def storages(declared: Declarations, fields: Mapping[str, Any]) -> dict[str, Storage]:
    """Those of the tensors that a spec has."""
    given = declared.inputs.parse(fields.get("inputs", ""))
    facts = {**fields, **{f"inputs.{name}": kind for name, kind in given.items()}}
    tensors = [x for x in declared.stored.values() if x.name in given or not x.is_optional]
    written = {name for x in tensors if x.is_output for name in (x.name, *x.in_place)}
    return {
        x.name: storage_of(x, evaluate(x.dtype, facts), fields, is_written=x.name in written)
        for x in tensors
    }


def sizes_of(
    declared: Declarations, fields: Mapping[str, Any], tensors: Mapping[str, Storage]
) -> Sizes:
    axes = {*declared.axes, *(x for y in declared.stored.values() for x, _ in y.groups.values())}
    types: dict[str, Scalar] = dict.fromkeys(axes | declared.facts, i32)
    for name, field in declared.fields.items():
        if isinstance(field, Int):
            fits = field.least >= -(2**31) and field.most < (2**30 if name in axes else 2**31)
            types[name] = i32 if fits else i64
            axes |= {name} if field.least >= 0 else set()
        elif isinstance(field, Float):
            types[name] = f32
    multiples: dict[str, int] = {}
    for tensor in tensors.values():
        multiples[tensor.fastest] = math.lcm(multiples.get(tensor.fastest, 1), tensor.vector)
    whole = [axis for axis in types if f"{axis}_block" in fields and f"{axis}_full" in fields]
    blocks = {axis: (fields[f"{axis}_block"], bool(fields[f"{axis}_full"])) for axis in whole}
    blocks |= {x: (fields[x], True) for x, y in declared.fields.items() if isinstance(y, Constant)}
    return Sizes(types=types, naturals=frozenset(axes), multiples=multiples, blocks=blocks)


@contextlib.contextmanager
def recording(graph: Graph) -> Iterator[None]:
    traced, numbers = TRACED.set(graph), NUMBERS_AS.set(Tile)
    try:
        yield
    finally:
        TRACED.reset(traced)
        NUMBERS_AS.reset(numbers)


def definition_of(function: Callable[..., Any]) -> Location:
    own = inspect.unwrap(function)
    package, code = own.__globals__.get("__package__") or "", own.__code__
    return location_in(package, code.co_filename, code.co_firstlineno)


def place_of(function: Callable[..., Any]) -> str:
    """How a message about the whole of a kernel begins."""
    return f"{definition_of(function)}: the kernel {function.__name__}"


def require_known_names(function: Callable[..., Any], known: list[str]) -> None:
    for name, parameter in inspect.signature(function).parameters.items():
        if name not in known and parameter.kind is not parameter.VAR_KEYWORD:
            remedy = choices(name, known)
            raise PluginError(f"{place_of(function)} takes {name!r}, which is undeclared; {remedy}")


def trace(
    function: Callable[..., Any],
    graph: Graph,
    declared: Declarations,
    fields: Mapping[str, Any],
    tensors: Mapping[str, Storage],
) -> None:
    """Calls it with each of the things that it names. `**others` gets the signature's others."""

    def argument(name: str) -> Any:
        if tensor := declared.keywords.get(name) or declared.stored.get(name):
            if not (storage := tensors.get(tensor.name)):
                return None
            is_number = not (tensor.axes or tensor.is_output)
            return Tensor(storage)[()] if is_number else Tensor(storage)
        if name not in fields:
            return Tile(graph.parameter(name))
        return (
            as_dtype(fields[name]) if isinstance(declared.fields.get(name), DType) else fields[name]
        )

    wanted = inspect.signature(function).parameters.values()
    names = [each.name for each in wanted if each.kind is not each.VAR_KEYWORD]
    if len(names) < len(wanted):
        names += [
            *declared.stored,
            *(x for x in declared.fields if x in fields or x in graph.sizes.types),
        ]
    with recording(graph):
        result = function(**{name: argument(name) for name in dict.fromkeys(names)})
    if result is not None:
        raise IRError(f"{place_of(function)} returns {result!r:.40}; store it in an Out tensor")
    if owner := graph.block.owner:
        raise IRError(f"{owner.location}: an exception left this loop or branch; catch it inside")
