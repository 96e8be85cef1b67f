"""The backward cases that every target must pass, and their inputs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from rocke.expr import field
from rocke.plugin import Case, Conformance
from rocke.target import Target
from rocke_family_attention._reference._backward import expect
from rocke_family_attention._reference._forward_cases import CONFORMANCE as FORWARD
from rocke_family_attention._reference._forward_cases import SCORES
from rocke_family_attention._signature._backward import AttentionBackwardRequest, forward_of


def stand_ins(request: AttentionBackwardRequest, random: np.random.Generator) -> dict[str, Any]:
    """A forward case's inputs, but with zeros for its results. The gradients start as NaN."""
    made = dict(FORWARD.inputs(forward_of(request), random))
    shape, dtype, is_packed = made["out"].shape, made["out"].dtype, "cu_seqlens_q" in made
    rows = (request.nhead_q, shape[0] if is_packed else request.seqlen_q)
    del made["return_lse"]
    return {
        **made,
        "dout": random.standard_normal(shape, np.float32).astype(dtype),
        "out": np.zeros(shape, dtype),
        "lse": np.zeros(rows if is_packed else (request.batch, *rows), np.float32),
        "max_seqlen_k": request.seqlen_k if is_packed else None,
        **{f"d{name}": np.full(made[name].shape, np.nan, dtype) for name in "qkv"},
    }


def inputs(request: AttentionBackwardRequest, random: np.random.Generator) -> dict[str, Any]:
    """A case's inputs, with the forward reference's results as `out` and `lse`."""
    made = stand_ins(request, random)
    out, lse = FORWARD.expect(forward_of(request), {**made, "return_lse": True})
    made["out"][...], made["lse"][...] = out.values, lse.values
    return made


def cases(target: Target) -> Iterator[Case]:
    def case(name: str, spec: Any = None, **fields: Any) -> Case:
        sizes = {"batch": 1, "nhead_q": 4, "nhead_k": 2, "seqlen_q": 150, "seqlen_k": 170}
        usual = {**sizes, "hdim_q": 32, "dtype": "bf16", "arch": target.name}
        request = AttentionBackwardRequest(**{**usual, **fields})
        return Case(name=name, request=request, candidate=spec and "tiled", spec=spec)

    packed: dict[str, Any] = {
        "batch": 3,
        "seqlen_q": 70,
        "seqlen_k": 90,
        "causal": "bottom_right",
        "window_left": 40,
        "softcap": 3.0,
        "dropout_p": 0.25,
        "inputs": "cu_seqlens_q,cu_seqlens_k,alibi_slopes,seed",
    }
    yield case("causal", hdim_q=64, causal="top_left")
    if target.wave_size == 64 or target.tensor_copy:
        yield case("everything-split", {"splits": 2}, **packed, hdim_v=24, dtype="fp16")
    if target.is_default:  # it has nothing of the target's own
        yield case("scalar", seqlen_q=5, seqlen_k=9, hdim_q=8, dtype="fp32", inputs="mask:fp32")


_TIMED: dict[str, Any] = {"nhead_q": 16, "nhead_k": 16, "hdim_q": 128, "dtype": "bf16"}

CONFORMANCE = Conformance(
    example=AttentionBackwardRequest(
        batch=1, nhead_q=4, nhead_k=2, seqlen_q=256, seqlen_k=256, hdim_q=64
    ),
    cases=cases,
    inputs=inputs,
    expect=expect,
    benchmarks={
        "training": [AttentionBackwardRequest(**_TIMED, batch=8, seqlen_q=1024, seqlen_k=1024)]
    },
    # The five products that any way needs, of which three are over q's features.
    flops=2 * SCORES * (3 * field("hdim_q") + 2 * field("hdim_v")),
)
