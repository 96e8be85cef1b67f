"""A family's conformance, from its signature and a reference in NumPy."""

from __future__ import annotations

import copy
import importlib
import inspect
import itertools
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rocke._errors import ArgumentError, PluginError, choices
from rocke.expr import Facts, evaluate
from rocke.family._scalars import DType, Flag, Word
from rocke.family._signature import Signature
from rocke.family._tensors import In
from rocke.plugin import Array, Case, Conformance, Expected, numpy_dtype
from rocke.target import Target

_ARITHMETIC = 2.0**-18
"""Kernels work in fp32, so any result may be off by this share of the largest."""

_FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_FOUR_BITS = {
    "uint4": np.arange(16),
    "int4": (np.arange(16) ^ 8) - 8,
    "fp4": np.concatenate([_FP4, -_FP4]),
}


def conformance_of(
    signature: type[Signature],
    reference: Callable[..., Any],
    values: Mapping[str, Sequence[Any]],
    ulps: float,
    tolerance: float | Callable[[Signature], float] = 0,
    constants: Mapping[str, Any] = {},
    requests: Sequence[Signature] = (),
) -> Conformance:
    """The cases run through `values`, and through every type, word, flag and optional tensor.

    Or else they are the `requests`. The reference may take any of the `constants` too.
    """
    declared = signature.declared
    for name in (name for name in values if name not in declared.fields):
        raise ArgumentError(
            f"there is no size or scalar {name!r}; {choices(name, declared.fields)}"
        )
    for name, field in declared.fields.items():
        if field.default is None and not (field.is_hidden or name in values or requests):
            raise ArgumentError(f"{name} has no default, so give it values to test in `sizes`")
    groups = (axis for tensor in declared.tensors.values() for axis, _ in tensor.groups.values())
    known = dict.fromkeys(
        [*declared.keywords, *declared.fields, *declared.axes, *groups, *constants]
    )
    compute = _by_name(reference, known, declared.arguments)

    def cases(target: Target) -> Iterator[Case]:
        for request in requests:
            yield Case(name=_name_of(request), request=request.replace(arch=target.name))
        for fields in () if requests else _combinations(signature, values):
            try:
                request = signature(**fields, arch=target.name)
            except ArgumentError:  # the signature's own conditions rule it out
                continue
            yield Case(name="-".join(filter(None, map(str, fields.values()))), request=request)

    def expect(request: Signature, inputs: Mapping[str, Any]) -> list[Expected]:
        facts = request.facts()
        arrays = ((name, x) for name, x in inputs.items() if x is not None)
        given = {x: _numbers(y, declared.keywords.get(x), facts) for x, y in arrays}
        scalars = {x: y for x, y in facts.items() if x not in declared.keywords}
        results = compute({**constants, **scalars, **given})
        share = tolerance(request) if callable(tolerance) else tolerance
        outputs = [x for x in declared.tensors.values() if x.is_output]
        exact = results if isinstance(results, tuple) else (results,)
        if (count := 0 if results is None else len(exact)) != len(outputs):
            names = ", ".join(output.keyword for output in outputs)
            raise PluginError(f"the reference gives {count} results; return each of {names}")
        return [
            _packed(values, output, ulps)
            if output.packed
            else _expected(values, evaluate(output.dtype, facts), ulps, share)
            for values, output in zip(exact, outputs, strict=True)
            if evaluate(output.is_given, facts)
        ]

    example = requests[-1] if requests else signature(**{x: y[-1] for x, y in values.items()})
    return Conformance(example=example, cases=cases, inputs=signature.sample, expect=expect)


def _name_of(request: Signature) -> str:
    """Its fields that differ from their defaults."""
    fields, values = request.declared.fields, request.stated
    own = {name: value for name, value in values.items() if value != fields[name].unset}
    words = (name if value is True else str(value) for name, value in own.items())
    return re.sub(r":\w+", "", "-".join(words))


def _by_name(
    reference: Callable[..., Any], known: Collection[str], tensors: Sequence[In]
) -> Callable[[Mapping[str, Any]], Any]:
    """It as a function of all that it might take. One of NumPy's ufuncs takes the inputs."""
    if isinstance(reference, np.ufunc):
        inputs = [x.keyword for x in tensors if x.is_partial or not x.is_output]
        return lambda given: reference(*(given[name] for name in inputs if name in given))
    if not callable(reference):
        raise ArgumentError(f"the reference is a {type(reference).__name__}; pass a function")
    parameters = inspect.signature(reference).parameters
    wanted = {name: x for name, x in parameters.items() if x.kind is not x.VAR_KEYWORD}
    taken = wanted if len(wanted) == len(parameters) else known
    for name in (name for name in wanted if name not in known):
        raise PluginError(f"the reference names {name!r}; {choices(name, known)}")
    absent = dict.fromkeys(name for name, x in wanted.items() if x.default is x.empty)
    return lambda given: reference(**absent | {x: given[x] for x in taken if x in given})


def _combinations(
    signature: type[Signature], values: Mapping[str, Sequence[Any]]
) -> Iterator[dict[str, Any]]:
    """Every variant of the kernel comes at least once, and so does every one of `values`."""
    declared, variants = signature.declared, dict[str, Sequence[Any]]()
    for name, field in declared.fields.items():
        if isinstance(field, Word | Flag) and not field.is_hidden and name not in values:
            variants[name] = field.words if isinstance(field, Word) else (False, True)
    optional = [name for name, x in declared.inputs.tensors.items() if not x.is_hidden]
    if optional and "inputs" not in values:
        variants["inputs"] = list(dict.fromkeys(["", *optional, ",".join(optional)]))
    # Types change slowest, so that each meets different sizes.
    names = sorted(variants, key=lambda name: not isinstance(declared.fields[name], DType))
    kernels = list(itertools.product(*(variants[name] for name in names)))
    for n in range(max(len(kernels), *map(len, values.values()), 1)):
        sizes = {name: each[n % len(each)] for name, each in values.items()}
        yield dict(zip(names, kernels[n % len(kernels)], strict=True)) | sizes


def _numbers(value: Any, tensor: In | None, facts: Facts) -> Any:
    """An argument as a reference takes it."""
    if tensor and tensor.packed:
        stored, (axis, _) = value.view(np.uint8), tensor.groups[tensor.axes[-1]]
        codes = np.stack([stored & 15, stored >> 4], -1).reshape(
            *stored.shape[:-1], 2 * stored.shape[-1]
        )
        return _FOUR_BITS[tensor.packed.name][codes[..., : int(facts[axis])]]
    is_float = isinstance(value, np.ndarray) and value.dtype.kind in "fV"
    return value.astype(np.float64) if is_float else copy.copy(value)


def _packed(values: Array, tensor: In, ulps: float) -> Expected:
    """They are clamped, and an odd row ends in a 0. Two zeros of fp4 are equal."""
    assert tensor.packed
    numbers, byte = _FOUR_BITS[tensor.packed.name], np.arange(256)
    pairs = numbers[np.stack([byte & 15, byte >> 4], -1)].astype(np.float64)
    exact = np.asarray(values, np.float64).clip(numbers.min(), numbers.max())
    exact = np.pad(exact, [*[(0, 0)] * (exact.ndim - 1), (0, exact.shape[-1] % 2)])
    if tensor.packed.name != "fp4":
        return Expected(exact, _to_nearest(exact), pairs)
    # With one bit of mantissa, a whole unit would pass a wrong neighbour.
    half = np.exp2(np.floor(np.log2(abs(exact).clip(1)))) / 4
    return Expected(exact, ulps * half + _ARITHMETIC * numbers.max(), pairs)


def _to_nearest(exact: Array) -> Array:
    """How far an integer may be from it. Beside a tie, fp32 may rightly round either way."""
    return np.where(exact == np.rint(exact), 0, 0.5 + _ARITHMETIC * np.abs(exact).clip(1, 2**15))


def _expected(values: Array, dtype: str, ulps: float, tolerance: float) -> Expected:
    exact = np.asarray(values, np.float64)
    if numpy_dtype(dtype).kind in "biu":
        is_whole = np.asarray(values).dtype.kind in "iu"
        if is_whole or numpy_dtype(dtype).kind == "b":
            return Expected(np.asarray(values) if is_whole else exact, 0.0)
        return Expected(exact, _to_nearest(exact))
    limits = importlib.import_module("ml_dtypes").finfo(numpy_dtype(dtype))  # It is slow to load.
    sizes = np.where(np.isfinite(exact), np.abs(exact), 0)
    rounding = ulps * float(limits.eps) * np.maximum(sizes, float(limits.tiny))
    return Expected(exact, rounding + max(_ARITHMETIC, tolerance) * sizes.max(initial=0))
