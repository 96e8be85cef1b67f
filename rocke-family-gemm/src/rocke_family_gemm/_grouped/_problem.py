"""A grouped request's fields and facts, as data.

They are GEMM's, for one product of `total` rows with a stack of B. At the end, `batch` and `M`
become those of a batch that takes about as long, so that what suits a GEMM can be said of these.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from attrs import evolve

from rocke.expr import Condition, Term, ceil_div, field, maximum, minimum, where
from rocke.plugin import Fact, Input, Problem
from rocke_family_gemm import _problem as gemm
from rocke_family_gemm._inputs import KINDS

SIZE_DTYPES = ("int32", "int64")
LAYOUTS = ("RCR", "RRR")
MAX_ROWS, MAX_GROUPS = 2**30 - 1, 2**16
"""Kernels add up the rows in 32 bits, and each job searches the groups."""

OF_EACH_GROUP = ("bias", "scale_b")
"""The inputs that go with B, and so usually have an axis for the groups."""

FILLED = minimum(field("groups"), field("total"))
"""The most groups that can have rows."""


def _values(name: str) -> Term:
    """How many one group has of an input."""
    sizes = {"m": field("total"), "n": field("N"), "k": field("K")}
    values: Term = 0
    for word, kind in KINDS[name].items():
        count = math.prod(sizes[axis] for axis in kind.axes)
        if kind.block:
            count = kind.blocks_along(sizes[kind.axes[0]]) * ceil_div(sizes["k"], kind.block[1])
        values = where(field(f"inputs.{name}") == word, count, values)
    return where(field(f"inputs.{name}") == "", 0, values)


def _steps() -> Iterator[Input | Fact | Condition]:
    yield Input("total", least=0, most=MAX_ROWS)
    yield Input("groups", least=0, most=MAX_GROUPS)
    yield Input("sizes_dtype", str, SIZE_DTYPES[0], words=SIZE_DTYPES)
    yield Input("inc_group_sizes", default=1, least=-(2**40), most=2**40)
    yield Input("zero_ungrouped", default=0, least=0, most=1)
    for step in gemm.PROBLEM.steps:
        match step:
            case Input(name="M"):
                yield Fact("M", field("total"))
            case Input(name="batch"):
                yield Fact("batch", 1)
            case Input(name="batch_stride_a" | "batch_stride_c"):
                yield Fact(step.name, 0)
            case Input(name="layout"):
                yield evolve(step, words=LAYOUTS)
            case Input(name=name) if (own := name.removeprefix("batch_stride_")) in OF_EACH_GROUP:
                yield evolve(step, default=_values(own))
            case Fact(name="batch_stride_b"):
                yield Fact(step.name, field(step.name) * (field("groups") > 1))
            case _:
                yield step
    yield Fact("batch", field("groups"))
    yield Fact("M", ceil_div(field("total"), maximum(FILLED, 1)))


PROBLEM = Problem(list(_steps()), alignments={**gemm.PROBLEM.alignments, "group_sizes": 4})
