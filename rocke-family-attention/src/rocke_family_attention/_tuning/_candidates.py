"""The forward pass's candidates. They suit any target, and the rules tune them for it."""

from __future__ import annotations

from collections.abc import Mapping

from rocke.expr import Condition, Expr, Term, field, gcd, maximum, where
from rocke.plugin import Candidate
from rocke_family_attention._spec._grids import GROUP, ROWS, row_tiles
from rocke_family_attention._tuning._facts import IS_DECODED, IS_FP8, SEEN, UNITS


def _splits(packed: Expr | int) -> Term:
    """As many splits as give each compute unit eight waves, with at least 256 keys each."""
    waves = row_tiles(field("spec.tile_q"), packed) * field("spec.waves")
    splits: Term = 1
    for parts in (2, 4, 8, 16, 32, 64, 128):
        splits = where((waves * parts <= UNITS * 8) & (parts * 256 <= SEEN), parts, splits)
    return where(field("splits") == 0, splits, field("splits"))


_PREFILL: Mapping[str, Term] = {"tile_q": 128, "waves": 8, "splits": maximum(field("splits"), 1)}
_IS_WIDE = maximum(field("hdim_q"), field("hdim_v")) > 128
_IS_LOADED = _IS_WIDE | IS_DECODED
"""The output, or the decoding of fp8, takes many of the registers."""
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
        spec={**_PREFILL, "tile_k": where(_IS_LOADED & ~IS_FP8, 32, 64)},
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
            "tile_k": where(_IS_ALONE & ~IS_FP8, 16, 32),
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
