"""The ops of every installed family, made from its signature."""

from __future__ import annotations

import contextlib
import itertools
import re
from typing import Any

import torch
from torch import Tensor

import rocke
from rocke.family import In, signatures
from rocke.plugin import choices
from rocke_torch._op import Op

_SCHEMA_TYPES = {int: "SymInt", float: "float", bool: "bool", str: "str", tuple: "SymInt[]"}


class _FamilyOps:
    """A family's two ops: `NAME` allocates its outputs, and `NAME_out` is given them."""

    def __init__(self, family: str, declared: Any) -> None:
        self._family, self._arguments = family, [each.keyword for each in declared.arguments]
        self.declared = declared
        tensors: list[In] = sorted(declared.keywords.values(), key=lambda each: each.is_optional)
        inputs = [each for each in tensors if not each.is_output]
        self._required = [each.keyword for each in inputs if not each.is_optional]
        self._outputs = [each.keyword for each in declared.keywords.values() if each.is_output]
        kinds = {name: option.kind for name, option in declared.options.items()}
        self._numbers = {f"{each.keyword}_number": each.keyword for each in inputs if each.number}
        kinds |= {f"{each.keyword}_number": each.number for each in inputs if each.number}
        options = [f"{_SCHEMA_TYPES[kind]}? {name}" for name, kind in kinds.items()]
        last = [*options, "str? emulate", "str? arch"]

        name = _OPS[family].name if family in _OPS else _free_name(family)
        self.name: str = name
        outputs = [each for each in declared.tensors.values() if each.is_output]
        is_variable = any(each.is_optional for each in outputs)
        results = f"({', '.join(['Tensor'] * len(outputs))})" if len(outputs) > 1 else "Tensor"
        parameters = ", ".join([*map(_parameter, inputs), *last])
        results = "Tensor[]" if is_variable else results
        self._allocating = Op(name, self._run, parameters, results, guards_order=True)
        ordered = sorted(tensors, key=lambda each: (each.is_optional, each.is_output))
        written = {name for name, x in declared.extents.items() if x.is_written is not False}
        every = (_parameter(x, f"(a{n}!)" * (x.name in written)) for n, x in enumerate(ordered))
        self._writing = Op(f"{name}_out", self._run, ", ".join([*every, *last]), "()")

    def _run(self, /, **named: Any) -> Any:
        """A schema has no unions, so a number in place of a tensor has a parameter of its own."""
        given = {self._numbers.get(x, x): value for x, value in named.items() if value is not None}
        leading = itertools.takewhile(self._required.__contains__, self._arguments)
        return rocke.run(self._family, *[given.pop(name) for name in leading], **given)

    def __call__(self, tensors: tuple[Any, ...], options: dict[str, Any]) -> Any:
        given = dict(zip(self._arguments, tensors, strict=False), **options)
        if len(given) != len(tensors) + len(options):
            order = ", ".join(self._arguments)
            raise rocke.ArgumentError(f"{self._family} takes {order} in that order, and each once")
        named, known = dict.fromkeys(self._required), self._writing.names
        for name, value in given.items():
            if name not in known:
                raise rocke.ArgumentError(
                    f"{self._family} has no option {name!r}; {choices(name, known)}"
                )
            if f"{name}_number" in self._numbers and not isinstance(value, Tensor):
                named[f"{name}_number"] = value
            elif value is not None:
                named[name] = str(value) if isinstance(value, torch.dtype) else value
        if results := [named[name] for name in self._outputs if name in named]:
            self._writing(**{**dict.fromkeys(self._outputs), **named})
        elif not isinstance(results := self._allocating(**named), list):
            return results
        return tuple(results) if len(results) > 1 else results[0]


def _free_name(family: str) -> str:
    name = re.sub(r"\W", "_", family)
    is_taken = hasattr(torch.ops.rocke, name) or hasattr(torch.ops.rocke, f"{name}_out")
    return f"{name}_family" if is_taken else name


def _parameter(tensor: In, alias: str = "") -> str:
    return f"Tensor{alias}{'?' * tensor.is_optional} {tensor.keyword}"


def run(family: str, /, *tensors: Tensor | None, **options: Any) -> Any:
    """`rocke.run` as a torch op, for any installed family that has a signature.

    It takes the signature's tensors and options, `arch` and `emulate`. Pass all of the outputs that
    are not optional, or none.
    """
    if family not in _OPS or not torch.compiler.is_dynamo_compiling():
        if family not in (known := signatures()):
            raise rocke.ArgumentError(
                f"no family {family!r} has a signature; {choices(family, known)}"
            )
        # A program may define a family again, as in a notebook. Its ops are then replaced.
        if family not in _OPS or _OPS[family].declared is not known[family].declared:
            _OPS[family] = _FamilyOps(family, known[family].declared)
    return _OPS[family](tensors, options)


_OPS: dict[str, _FamilyOps] = {}
for _family, _signature in signatures().items():
    with contextlib.suppress(Exception):  # It must not take the others with it. `run` raises it.
        _OPS[_family] = _FamilyOps(_family, _signature.declared)
