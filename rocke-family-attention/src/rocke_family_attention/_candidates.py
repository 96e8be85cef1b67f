"""The candidates. They suit any target; a target's heuristics tune them."""

from __future__ import annotations

from collections.abc import Mapping

from rocke.expr import Condition, Expr, Term, field, gcd, maximum, minimum, where
from rocke.plugin import Candidate
from rocke_family_attention._program import GROUP, ROWS, row_tiles


def _splits(packed: Expr | int) -> Term:
    """As many as give each compute unit eight waves, with at least 256 keys each."""
    seen = minimum(field("seqlen_k"), field("left") + field("right") + field("seqlen_q"))
    waves = row_tiles(field("spec.tile_q"), packed) * field("spec.waves")
    splits: Term = 1
    for parts in (2, 4, 8, 16, 32, 64, 128):
        is_idle = waves * parts <= field("target.compute_units") * 8
        splits = where(is_idle & (seen >= parts * 256), parts, splits)
    return where(field("splits") == 0, splits, field("splits"))


_PREFILL: Mapping[str, Term] = {"tile_q": 128, "waves": 8, "splits": maximum(field("splits"), 1)}
_IS_WIDE = maximum(field("hdim_q"), field("hdim_v")) > 128
_IS_LOADED = _IS_WIDE | (field("kv_dtype") != field("dtype"))
"""The output, or the decoding of fp8, takes many of the registers."""
_IS_FP8 = field("products") == "fp8"
_IS_ALONE = field("spec.waves") == 1
"""One wave has nobody to share K with."""

_QUERIES = field("seqlen_q")
_MOST_ROWS = where(_QUERIES <= 16, 16, where(_QUERIES <= 32, 32, where(_QUERIES <= 64, 64, 128)))
_HAS_LONG_STEPS = (field("spec.waves") >= 4) & ~_IS_LOADED

CANDIDATES = (
    Candidate(
        name="tiled",
        family="attention",
        description="for prefill and mixed batches",
        spec={
            **_PREFILL,
            "tile_k": where(_IS_LOADED & ~_IS_FP8, 32, 64),
        },
        rank=20,
    ),
    Candidate(
        name="wide",
        family="attention",
        description="for prefill with heads of up to 256 features",
        spec={**_PREFILL, "tile_k": 32},
        rank=15,
        conditions=(Condition(_IS_WIDE, "the heads have at most 128 features"),),
    ),
    Candidate(
        name="split",
        family="attention",
        description="best when a KV head has at most 64 queries",
        spec={
            "waves": where(_IS_WIDE | (ROWS > 32), 4, where(ROWS > 16, 2, 1)),
            "tile_q": field("spec.waves") * 16,
            "tile_k": where(_IS_ALONE & ~_IS_FP8, 16, 32),
            "k_buffers": where(_IS_ALONE, 0, 1),
            "mask_free": False,
            "splits": _splits(GROUP),
        },
        rank=where(ROWS <= 64, 10, 30),
    ),
    Candidate(
        name="sparse",
        family="attention",
        description="for blocks that are multiples of 16 queries and keys",
        spec={
            "tile_q": maximum(gcd(field("block_q"), _MOST_ROWS), 16),
            "waves": field("spec.tile_q") // 16,
            "tile_k": maximum(gcd(field("block_k"), where(_HAS_LONG_STEPS, 64, 32)), 16),
            "splits": where(_QUERIES <= 64, _splits(1), maximum(field("splits"), 1)),
        },
        rank=5,
        conditions=(Condition(field("block_q") > 0, "no blocks are chosen"),),
    ),
    Candidate(
        name="scalar",
        family="attention",
        description="slow, but takes fp32 and any head size",
        spec={"kernel": "scalar", "mask_run": 0},
        rank=90,
    ),
)
