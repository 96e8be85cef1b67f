"""A backward problem, as data: the forward one, and where the four gradients lie."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Mapping, Sequence

from rocke.expr import Condition, field, gcd
from rocke.plugin import Fact, Input, Problem
from rocke_family_attention import _problem as forward
from rocke_family_attention._placement import cleared_rows, distinctness, placement
from rocke_family_attention._tensors import GRADIENTS, MAIN, primal

RESULTS = ("dq", "dk", "dv")
INPUTS = ("cu_seqlens_q", "cu_seqlens_k", "mask", "alibi_slopes", "seed")
"""The optional tensors that a forward pass may have had."""


def _steps() -> Iterator[Input | Fact | Condition]:
    yield from forward.PROBLEM.steps
    yield Condition(
        (field("kv_dtype") == field("dtype")) & (field("out_dtype") == field("dtype")),
        "q is {dtype}, k and v are {kv_dtype} and out is {out_dtype}; use one type",
    )
    yield Condition(
        (field("gain") == 1) & (field("splits") == 0) & (field("products") == ""),
        "a backward pass has no gain, no splits and no 8-bit products",
    )
    yield Condition(
        (field("lse_size_h") >= field("nhead_q"))
        & (field("lse_size_q") >= field("q_size_q"))
        & (field("lse_size_b") >= field("batch")),
        "lse is too small for the problem",
    )
    yield Condition(
        field("keeps_out") == 0, "keeps_out is for the forward pass, which writes out; leave it 0"
    )
    yield from cleared_rows("k")
    for tensor in GRADIENTS:
        yield from placement(tensor)
    yield from map(distinctness, RESULTS)

    steps = (
        field(f"{tensor}_stride_{axis}")
        for tensor in (*MAIN, *GRADIENTS)
        for axis in MAIN[primal(tensor)].axes[1::2]
    )
    are_near = ((step >= 0) & (step < 2**20) for step in steps)
    are_mappable = map(forward.is_mappable, GRADIENTS)
    yield Fact("vector", gcd(field("vector"), *map(forward.longest_access, GRADIENTS)))
    yield Fact("is_near", functools.reduce(operator.and_, are_near))
    yield Fact("is_mappable", functools.reduce(operator.and_, are_mappable, field("is_mappable")))


PROBLEM = Problem(
    list(_steps()),
    alignments={**forward.PROBLEM.alignments, **dict.fromkeys(GRADIENTS, field("alignment"))},
)

SERVED: Sequence[Mapping[str, Sequence[object]]] = (
    {
        "dtype": ("fp16", "bf16"),
        "hdim_q": (64, 128),
        "nhead_q": (32,),
        "nhead_k": (32, 8),
        "seqlen_q": (2048,),
        "seqlen_k": (2048,),
    },
)
