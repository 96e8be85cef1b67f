"""The backward pass's family. What is behind it is loaded when it is first needed."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rocke.expr import ceil_div, field
from rocke.family import family_from
from rocke.plugin import Conformance
from rocke_family_attention._signature._backward import AttentionBackwardRequest
from rocke_family_attention._signature._forward import with_mask_seen
from rocke_family_attention._spec._backward import EXACT
from rocke_family_attention._tuning import BACKWARD_SPACE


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


FAMILY = family_from(
    "attention_backward",
    AttentionBackwardRequest,
    description="The gradients of attention",
    spec_fields=_later("_spec._backward", "spec_fields"),
    inferred={
        **EXACT,
        "tile_d": ceil_div(field("hdim_q"), 32) * 32,
        "tile_dv": ceil_div(field("hdim_v"), 32) * 32,
        "plain": field("is_plain"),
        "mask_run": field("mask_run"),
        "vector": field("vector"),
        "near": field("is_near"),
    },
    validate=_later("_spec._backward_traits", "validate"),
    call_variants=with_mask_seen,
    program=_later("_program._backward", "program"),
    conformance=Conformance(
        example=AttentionBackwardRequest(
            batch=1, nhead_q=4, nhead_k=2, seqlen_q=256, seqlen_k=256, hdim_q=64
        ),
        cases=_later("_reference._backward_cases", "cases"),
        inputs=_later("_reference._backward_cases", "inputs"),
        expect=_later("_reference._backward", "expect"),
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
    space=BACKWARD_SPACE._replace(stand_ins=_later("_reference._backward_cases", "stand_ins")),
)
