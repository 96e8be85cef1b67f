"""Registers the families, their candidates and their rules."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from rocke.family import family_from
from rocke.plugin import Candidate, Family, Heuristic, hookimpl
from rocke_family_attention import _backward_family as backward
from rocke_family_attention._program._forward import INFERRED, program
from rocke_family_attention._reference._forward_cases import CONFORMANCE
from rocke_family_attention._signature._forward import AttentionRequest, with_mask_seen
from rocke_family_attention._spec._forward import MAX_SPLITS, spec_fields
from rocke_family_attention._spec._forward_traits import validate
from rocke_family_attention._tuning import CANDIDATES, HEURISTICS, SPACE

_MODELS = {"dtype": ("fp16", "bf16"), "hdim_q": (64, 128), "nhead_q": (32,), "nhead_k": (32, 8, 4)}
_PAGED = {"page_size": (16,), "inputs": ("block_table,cu_seqlens_q,seqused_k",)}

_SERVED: Sequence[Mapping[str, Sequence[object]]] = (
    {**_MODELS, "seqlen_q": (2048,), "seqlen_k": (2048,)},
    {**_MODELS, **_PAGED, "seqlen_q": (2048,), "seqlen_k": (2048,)},
    {**_MODELS, **_PAGED, "batch": (1, 512), "seqlen_q": (1,), "seqlen_k": (8192,)},
)

_FAMILY = family_from(
    "attention",
    AttentionRequest,
    description="Forward attention",
    spec_fields=spec_fields,
    inferred=INFERRED,
    validate=validate,
    program=program,
    run_time_counts={"splits": MAX_SPLITS},
    conformance=CONFORMANCE,
    served=_SERVED,
    call_variants=with_mask_seen,
    space=SPACE,
)


@hookimpl
def rocke_families() -> list[Family]:
    return [_FAMILY, backward.FAMILY]


@hookimpl
def rocke_candidates() -> tuple[Candidate, ...]:
    return CANDIDATES


@hookimpl
def rocke_heuristics() -> tuple[Heuristic, ...]:
    return HEURISTICS
