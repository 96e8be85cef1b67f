"""The family and its candidates. What is behind them is loaded when it is first needed."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rocke.expr import Term, ceil_div, field, where
from rocke.family import family_from
from rocke.plugin import Candidate, Conformance, Space
from rocke_family_attention._backward._request import AttentionBackwardRequest


def _later(module: str, name: str) -> Callable[..., Any]:
    def call(*arguments: Any, **options: Any) -> Any:
        function = getattr(importlib.import_module(f"{__package__}.{module}"), name)
        return function(*arguments, **options)

    return call


_SERVED: Sequence[Mapping[str, Sequence[object]]] = (
    {
        "dtype": ("fp16", "bf16"),
        "hdim_q": (64, 128),
        "nhead_q": (32,),
        "nhead_k": (32, 8),
        "seqlen_q": (2048,),
        "seqlen_k": (2048,),
    },
)

EXACT: Mapping[str, Term] = {
    "dtype": field("dtype"),
    "inputs": field("inputs"),
    "group": field("nhead_q") // field("nhead_k"),
    "capped": field("is_capped"),
    "dropout": field("dropout_p") > 0,
}
"""The fields in which a spec must agree with a request."""

FAMILY = family_from(
    "attention_backward",
    AttentionBackwardRequest,
    description="The gradients of attention",
    spec_fields=_later("_spec", "spec_fields"),
    inferred={
        **EXACT,
        "tile_d": ceil_div(field("hdim_q"), 32) * 32,
        "tile_dv": ceil_div(field("hdim_v"), 32) * 32,
        "plain": field("is_plain"),
        "mask_run": field("mask_run"),
        "vector": field("vector"),
        "near": field("is_near"),
    },
    validate=_later("_design", "validate"),
    program=_later("_program", "program"),
    conformance=Conformance(
        example=AttentionBackwardRequest(
            batch=1, nhead_q=4, nhead_k=2, seqlen_q=256, seqlen_k=256, hdim_q=64
        ),
        cases=_later("_conformance", "cases"),
        inputs=_later("_conformance", "inputs"),
        expect=_later("_reference", "expect"),
        benchmarks={
            "training": [
                AttentionBackwardRequest(
                    batch=8,
                    nhead_q=16,
                    nhead_k=16,
                    seqlen_q=1024,
                    seqlen_k=1024,
                    hdim_q=128,
                    dtype="bf16",
                )
            ]
        },
        # The five products that any way needs, of which three are over q's features.
        flops=2
        * field("batch")
        * field("nhead_q")
        * field("seqlen_q")
        * field("seqlen_k")
        * (3 * field("hdim_q") + 2 * field("hdim_v")),
    ),
    served=_SERVED,
    space=Space(
        specs=_later("_space", "specs"),
        smaller=_later("_space", "smaller"),
        stand_ins=_later("_conformance", "stand_ins"),
    ),
)


def _splits() -> Term:
    """As many as leave a compute unit a few tiles of 128 keys. Causal ones differ in length."""
    jobs = field("batch") * field("nhead_k") * ceil_div(field("seqlen_k"), 128)
    most = field("target.compute_units") * where(field("is_banded"), 4, 2)
    splits: Term = 1
    for parts in (2, 3, 4, 5, 6, 7, 8, 16):
        splits = where((field("spec.group") % parts == 0) & (jobs * parts <= most), parts, splits)
    return where(field("seqlen_q") >= 512, splits, 1)


CANDIDATES = (
    Candidate(
        name="tiled",
        family=FAMILY.name,
        description="on the matrix units",
        spec={
            "together": field("spec.tile_d") + field("spec.tile_dv") <= 256,
            "splits": _splits(),
            "mask_free": field("spec.plain"),
        },
        rank=20,
    ),
    Candidate(
        name="scalar",
        family=FAMILY.name,
        description="slow, but takes fp32 and any head size",
        spec={
            "kernel": "scalar",
            "tile_d": 1,
            "tile_dv": 1,
            "vector": 1,
            "near": False,
            "mask_run": 0,
        },
        rank=90,
    ),
)
