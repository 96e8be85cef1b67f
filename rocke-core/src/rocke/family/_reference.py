"""A family's conformance, from its signature and a reference in NumPy."""

from __future__ import annotations

import importlib
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rocke._errors import ArgumentError, PluginError, choices
from rocke.expr import evaluate
from rocke.family._scalars import DType, Flag, Word
from rocke.family._signature import Signature
from rocke.plugin import Array, Case, Conformance, Expected, numpy_dtype
from rocke.target import Target

_ARITHMETIC = 2.0**-18
"""Kernels work in fp32, so any result may be off by this share of the largest."""


def conformance_of(
    signature: type[Signature],
    reference: Callable[..., Any],
    values: Mapping[str, Sequence[Any]],
    ulps: float,
) -> Conformance:
    """The cases run through `values`, and through every type, word, flag and optional tensor."""
    declared = signature.declared
    wanted = inspect.signature(reference).parameters
    for name in (*wanted, *values):
        if name not in (known := (*declared.keywords, *declared.fields)):
            raise PluginError(f"the reference names {name!r}; {choices(name, known)}")

    def cases(target: Target) -> Iterator[Case]:
        for fields in _combinations(signature, values):
            try:
                request = signature(**fields, arch=target.name)
            except ArgumentError:  # the signature's own conditions rule it out
                continue
            yield Case(name="-".join(filter(None, map(str, fields.values()))), request=request)

    def expect(request: Signature, inputs: Mapping[str, Any]) -> list[Expected]:
        facts = request.facts()
        given = {**facts, **{name: _widened(x) for name, x in inputs.items() if x is not None}}
        absent = (name for name in wanted if wanted[name].default is inspect.Parameter.empty)
        results = reference(**dict.fromkeys(absent) | {x: given[x] for x in wanted if x in given})
        outputs = [x for x in declared.tensors.values() if x.is_output]
        exact = results if isinstance(results, tuple) else (results,)
        if len(exact) != len(outputs):
            names = ", ".join(output.name for output in outputs)
            raise PluginError(f"the reference gives {len(exact)} results; return each of {names}")
        return [
            _expected(values, evaluate(output.dtype, facts), ulps)
            for values, output in zip(exact, outputs, strict=True)
            if evaluate(output.is_given, facts)
        ]

    example = signature(**{name: each[-1] for name, each in values.items()})
    return Conformance(example=example, cases=cases, inputs=signature.sample, expect=expect)


def _combinations(
    signature: type[Signature], values: Mapping[str, Sequence[Any]]
) -> Iterator[dict[str, Any]]:
    """Every variant of the kernel comes at least once, and so does every one of `values`."""
    declared, variants = signature.declared, dict[str, Sequence[Any]]()
    for name, field in declared.fields.items():
        if isinstance(field, Word | Flag) and not field.is_hidden and name not in values:
            variants[name] = field.words if isinstance(field, Word) else (False, True)
    if optional := [name for name, x in declared.inputs.tensors.items() if not x.is_hidden]:
        variants["inputs"] = list(dict.fromkeys(["", *optional, ",".join(optional)]))
    # Types change slowest, so that each meets different sizes.
    names = sorted(variants, key=lambda name: not isinstance(declared.fields[name], DType))
    kernels = list(itertools.product(*(variants[name] for name in names)))
    for n in range(max(len(kernels), *map(len, values.values()), 1)):
        sizes = {name: each[n % len(each)] for name, each in values.items()}
        yield dict(zip(names, kernels[n % len(kernels)], strict=True)) | sizes


def _widened(value: Any) -> Any:
    is_float = isinstance(value, np.ndarray) and value.dtype.kind in "fV"
    return value.astype(np.float64) if is_float else value


def _expected(values: Array, dtype: str, ulps: float) -> Expected:
    exact = np.asarray(values, np.float64)
    if numpy_dtype(dtype).kind in "biu":
        return Expected(exact, 0.0)
    limits = importlib.import_module("ml_dtypes").finfo(numpy_dtype(dtype))  # It is slow to load.
    sizes = np.where(np.isfinite(exact), np.abs(exact), 0)
    rounding = ulps * float(limits.eps) * np.maximum(sizes, float(limits.tiny))
    return Expected(exact, rounding + _ARITHMETIC * sizes.max(initial=0))
