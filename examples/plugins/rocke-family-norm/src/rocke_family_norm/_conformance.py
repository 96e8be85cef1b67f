"""The cases that every target must pass, their inputs, and the float64 reference."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rocke.plugin import Case, Conformance, Expected, numpy_dtype
from rocke.target import Target
from rocke_family_norm._request import DTYPES, KINDS, NormRequest

_ROUNDING = {"fp16": 2.0**-10, "bf16": 2.0**-7, "fp32": 2.0**-17}


def _cases(target: Target) -> Iterator[Case]:
    for kind, (dtype, columns) in itertools.product(
        KINDS, zip(DTYPES, (5, 4096, 1000), strict=True)
    ):
        request = NormRequest(3, columns, dtype, kind, arch=target.name)
        yield Case(name=f"{kind}-{dtype}-{columns}", request=request)


def _inputs(request: NormRequest, random: np.random.Generator) -> dict[str, Any]:
    """Their mean is far from 0, which shows a column past the row's end that is counted."""
    shapes = {"x": (request.rows, request.columns), "weight": (request.columns,)}
    shapes |= {"bias": (request.columns,)} if request.kind == "layer" else {}
    dtype = numpy_dtype(request.dtype)
    return {name: random.normal(3, 1, shape).astype(dtype) for name, shape in shapes.items()}


def _expect(request: NormRequest, inputs: Mapping[str, Any]) -> list[Expected]:
    wide = {name: array.astype(np.float64) for name, array in inputs.items()}
    x = wide["x"] - wide["x"].mean(1, keepdims=True) * (request.kind == "layer")
    normal = x / np.sqrt((x * x).mean(1, keepdims=True) + request.eps)
    exact = normal * wide["weight"] + wide.get("bias", 0)
    return [Expected(exact, _ROUNDING[request.dtype] * (np.abs(exact) + 1))]


CONFORMANCE = Conformance(
    example=NormRequest(8, 4096), cases=_cases, inputs=_inputs, expect=_expect
)
