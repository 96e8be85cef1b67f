"""What the programs of the two passes share."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping

from rocke.expr import Condition, Term, ceil_div, field, maximum
from rocke.target import Target
from rocke_family_attention._signature._tensors import MAX_SIZE
from rocke_family_attention._spec._backward import BackwardSpec
from rocke_family_attention._spec._forward import AttentionSpec
from rocke_family_attention._spec._grids import GROUP, ROWS

EXACT: Mapping[str, Term] = {
    "dtype": field("dtype"),
    "inputs": field("inputs"),
    "group": GROUP,
    "capped": field("is_capped"),
    "dropout": field("dropout_p") > 0,
}
"""The fields in which a spec must agree with a request."""

INFERRED: Mapping[str, Term] = {
    **EXACT,
    "tile_d": ceil_div(field("hdim_q"), 32) * 32,
    "tile_dv": ceil_div(field("hdim_v"), 32) * 32,
    "plain": field("is_plain"),
    "mask_run": field("mask_run"),
    "vector": field("vector"),
    "near": field("is_near"),
}
"""The fields of a spec that follow from the request, unless a rule sets them."""

ARGUMENTS: Mapping[str, Term] = {"workspace": "workspace", "false": 0}
"""The kernels' arguments that the signatures do not give."""


def spec_conditions(
    spec: AttentionSpec | BackwardSpec, exact: Mapping[str, Term]
) -> Iterator[Condition]:
    """What a request must have, for the fields of a spec that both passes infer."""
    for name, term in exact.items():
        value = getattr(spec, name)
        yield Condition(
            operator.eq(term, value), f"the request's {name} is not the spec's {value!r}"
        )
    yield Condition(
        field("is_plain") | (not spec.plain),
        "the spec is for a positive scale, with no cap, bias, mask or descale of the scores",
    )
    yield Condition(
        (field("mask_run") > 0) | (spec.mask_run == 0),
        "the mask's keys are not neighbours, or a stride of it is negative or huge",
    )
    yield Condition(
        maximum(field("mask_run"), 1) >= (run := spec.mask_run),
        f"the mask's rows are not aligned to {run} keys, or there is a window on the left",
    )
    if spec.kernel == "tiled":
        fits = (field("hdim_q") <= spec.tile_d) & (field("hdim_v") <= spec.tile_dv)
        yield Condition(fits, f"the heads exceed the spec's {spec.tile_d} and {spec.tile_dv}")
        yield Condition(ROWS <= MAX_SIZE, f"a KV head has over {MAX_SIZE} queries")


def grid_fits(grid: Term, threads: int, target: Target) -> Condition:
    most = min(2**31 - 1, target.max_grid_threads // threads)
    return Condition(maximum(grid, 0) <= most, f"it needs over {most} workgroups")
