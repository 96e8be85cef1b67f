"""The family, and its candidates: GEMM's, with K never split."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from attrs import evolve

from rocke.expr import Term
from rocke.family import family_from
from rocke.plugin import Space
from rocke.target import Target
from rocke_family_gemm import _candidates
from rocke_family_gemm._grouped._conformance import CONFORMANCE
from rocke_family_gemm._grouped._program import INFERRED, program, validate
from rocke_family_gemm._grouped._request import GroupedGemmRequest
from rocke_family_gemm._space import SPACE
from rocke_family_gemm._spec import spec_fields


def _specs(request: GroupedGemmRequest, target: Target) -> Iterator[tuple[str, Mapping[str, Term]]]:
    """Groups differ, so tiles of twice the average are worth a try."""
    batch = request.as_batch(2 * int(request.facts()["M"]), request.groups)
    return (each for each in SPACE.specs(batch, target) if each[1].get("split_k", 1) == 1)


def _smaller(request: GroupedGemmRequest) -> GroupedGemmRequest:
    assert SPACE.smaller
    small = SPACE.smaller(request.as_batch(request.total, 1)).facts()
    total, columns, depth = (int(small[size]) for size in "MNK")
    groups = min(request.groups, 3)
    return request.replace(total=total, N=columns, K=depth, groups=groups)


FAMILY = family_from(
    "grouped_gemm",
    GroupedGemmRequest,
    description="Matrix products of groups of rows, each with its own B, in one launch",
    spec_fields=spec_fields,
    inferred=INFERRED,
    validate=validate,
    program=program,
    conformance=CONFORMANCE,
    served=(
        {"dtype": ("fp16", "bf16"), "total": (64, 32768), "N": (4096,), "K": (4096,)},
        # This kernel takes any sizes and alignment.
        {"dtype": ("fp16", "bf16"), "N": (33,), "K": (33,)},
    ),
    space=Space(specs=_specs, smaller=_smaller),
)

CANDIDATES = tuple(
    evolve(each, family=FAMILY.name, spec={**each.spec, "split_k": 1})
    for each in _candidates.CANDIDATES
)
