"""Registers the families, their candidates and their rules."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from rocke.family import family_from
from rocke.plugin import Candidate, Family, Heuristic, hookimpl
from rocke_family_attention._program import _common
from rocke_family_attention._program._backward import backward_program
from rocke_family_attention._program._forward import INFERRED, program
from rocke_family_attention._reference import _backward_cases
from rocke_family_attention._reference._forward_cases import CONFORMANCE
from rocke_family_attention._signature._backward import AttentionBackwardRequest
from rocke_family_attention._signature._forward import AttentionRequest, with_mask_seen
from rocke_family_attention._spec import _backward_traits
from rocke_family_attention._spec._backward import backward_spec_fields
from rocke_family_attention._spec._forward import MAX_SPLITS, spec_fields
from rocke_family_attention._spec._forward_traits import validate
from rocke_family_attention._tuning import BACKWARD_SPACE, CANDIDATES, HEURISTICS, SPACE

_MODELS = {"dtype": ("fp16", "bf16"), "hdim_q": (64, 128), "nhead_q": (32,), "nhead_k": (32, 8, 4)}
_PREFILL = {"seqlen_q": (2048,), "seqlen_k": (2048,)}
_PAGED = {"page_size": (16,), "inputs": ("block_table,cu_seqlens_q,seqused_k",)}

_SERVED: Sequence[Mapping[str, Sequence[object]]] = (
    {**_MODELS, **_PREFILL},
    {**_MODELS, **_PAGED, **_PREFILL},
    {**_MODELS, **_PAGED, "batch": (1, 512), "seqlen_q": (1,), "seqlen_k": (8192,)},
)

_FORWARD = family_from(
    "attention",
    AttentionRequest,
    description="Forward attention",
    spec_fields=spec_fields,
    inferred=INFERRED,
    validate=validate,
    program=program,
    run_time_counts={"splits": MAX_SPLITS},
    conformance=CONFORMANCE,
    is_pure=True,
    served=_SERVED,
    call_variants=with_mask_seen,
    space=SPACE,
)

_BACKWARD = family_from(
    "attention_backward",
    AttentionBackwardRequest,
    description="The gradients of attention",
    spec_fields=backward_spec_fields,
    inferred=_common.INFERRED,
    validate=_backward_traits.validate,
    program=backward_program,
    conformance=_backward_cases.CONFORMANCE,
    is_pure=True,
    served=({**_MODELS, **_PREFILL, "nhead_k": (32, 8)},),
    call_variants=with_mask_seen,
    space=BACKWARD_SPACE._replace(stand_ins=_backward_cases.stand_ins),
)


@hookimpl
def rocke_families() -> list[Family]:
    return [_FORWARD, _BACKWARD]


@hookimpl
def rocke_candidates() -> tuple[Candidate, ...]:
    return CANDIDATES


@hookimpl
def rocke_heuristics() -> tuple[Heuristic, ...]:
    return HEURISTICS
