"""The forward pass's rules for targets with TMA and warpgroup products, as timed on an H100."""

from __future__ import annotations

from rocke.expr import Expr, Term, ceil_div, field, gcd, maximum, where
from rocke.plugin import RuleSet
from rocke_family_attention._signature._tensors import IS_PAGED, has
from rocke_family_attention._spec._grids import GROUP, row_tiles
from rocke_family_attention._tuning._facts import (
    HAS_DROPOUT,
    HAS_WARPGROUPS,
    IS_FP8,
    IS_PLAIN,
    SEEN,
    UNITS,
)

_BLOCK_Q, _BLOCK_K = field("block_q"), field("block_k")
_IS_16_BITS = (field("kv_dtype") == "fp16") | (field("kv_dtype") == "bf16")
_HAS_TMA = _IS_16_BITS & field("is_mappable") & (field("vector") == 8)
_HAS_TMA &= field("page_size") % 8 == 0

# wgmma reads Q, K and V in panels of 128 bytes.
_PANEL = where(field("products") == "", 64, 128)
_TILE_D, _TILE_DV = ceil_div(field("hdim_q"), _PANEL) * _PANEL, ceil_div(field("hdim_v"), 64) * 64
_HEAD = maximum(_TILE_D, _TILE_DV)
_WGMMA: dict[str, Term] = {
    "atom": 64,
    "tile_k": 64,
    "tile_d": _TILE_D,
    "tile_dv": _TILE_DV,
    "queries": "lds",
    "k_buffers": 2,
    "v_buffers": 2,
    "staggered": False,
    "direct": field("spec.near") & (field("spec.vector") == 8),
}
_PRODUCER: dict[str, Term] = {
    **_WGMMA,
    **dict.fromkeys(("producer", "direct", "staggered", "interleave", "lazy", "mask_free"), True),
    "early_v": False,
}
_ONE_GROUP: dict[str, Term] = {"tile_q": 64, "waves": 4}


def _work_tiles(rows: int) -> Expr:
    return row_tiles(rows, where(_BLOCK_Q > 0, 1, gcd(GROUP, 16)))


def _fills(rows: int) -> Expr:
    return _work_tiles(rows) * 4 >= UNITS * 3


def _groups(rows: int) -> dict[str, Term]:
    """The fields of a workgroup of so many rows, which is persistent if that should be faster.

    A new workgroup costs about 90 keys' time, but the hardware schedules those more evenly.
    Persistent ones take two work tiles at a time, and cannot know which sequences are long. Sparse
    attention is taken to keep a quarter of its blocks.
    """
    keys = SEEN // where(field("is_banded"), 2, 1) // where(_BLOCK_Q > 0, 4, 1) + 128
    tiles = _work_tiles(rows)
    in_pairs = ceil_div(tiles, 2 * UNITS) * 2.0 * UNITS * keys
    is_faster = (tiles < 2**28) & (in_pairs < (tiles + UNITS * 0.3) * (keys + 90))
    is_even = ~has("cu_seqlens_q", "seqused_k")
    return {"tile_q": rows, "waves": rows // 16, "persistent": is_even & is_faster}


def _splits() -> Term:
    """As many splits as leave each compute unit one work tile, of at least 256 keys.

    Or more, of 8,192: where lengths differ, one long sequence would finish well after the rest.
    """
    is_ragged, tiles = has("seqused_k") & (field("batch") > 1), _work_tiles(64)
    splits: Term = 1
    for parts in (2, 4, 8, 16, 32, 64, 128):
        is_idle = (tiles * parts <= UNITS) & (parts * 256 <= SEEN)
        may_lag = is_ragged & (parts * 8192 <= SEEN) & (tiles * parts <= 32 * UNITS)
        splits = where(is_idle | may_lag, parts, splits)
    return where(field("splits") == 0, splits, field("splits"))


RULES = RuleSet()
rule = RULES.on("attention", HAS_WARPGROUPS)

# Several workgroups of one warpgroup share a compute unit, and fill each other's gaps.
rule("tiled", "wgmma", _IS_16_BITS, **_WGMMA, **_ONE_GROUP, interleave=True)
rule("wide", "wgmma", _IS_16_BITS, **_WGMMA)
rule("tiled wide split", "producer", _HAS_TMA, **_PRODUCER)
rule("wide", "two-groups", _HAS_TMA, **_groups(128))
_PINGPONG = {**_groups(128), "pingpong": True}
_STEP = where(IS_PLAIN, 128, 64)
rule("tiled", "pingpong", _HAS_TMA & _fills(128) & (_HEAD <= 128), **_PINGPONG, tile_k=_STEP)
# With 64 features the exponentials take longer than the products, so more waves help.
_IS_LIGHT = _HAS_TMA & _fills(256) & (_HEAD == 64) & IS_PLAIN & ~IS_PAGED & ~HAS_DROPOUT
rule("tiled", "four-groups", _IS_LIGHT, **_groups(256), tile_k=64, k_buffers=3, v_buffers=3)

_FP8_STEPS = {"tile_k": 128, "direct": field("spec.near") & (field("spec.vector") == 16)}
_HAS_FP8_TMA = IS_FP8 & field("is_mappable") & field("is_near") & (field("vector") == 16)
_HAS_FP8_TMA &= ~IS_PAGED & ~has("cu_seqlens_k", "seqused_k")
rule("tiled", "fp8", IS_FP8, **_WGMMA | _ONE_GROUP | _FP8_STEPS)
rule("tiled", "fp8-producer", _HAS_FP8_TMA, **_PRODUCER | _FP8_STEPS)
rule("tiled", "fp8-pingpong", _HAS_FP8_TMA & _fills(128), **_PINGPONG)

# With 64 features one warpgroup is best: a short loop's start and end hide behind other workgroups.
_HAS_LARGE_BLOCKS = _HAS_TMA & (gcd(_BLOCK_Q, _BLOCK_K, 64) == 64)
_IS_TALL = _HAS_LARGE_BLOCKS & (_BLOCK_Q % 128 == 0) & (field("seqlen_q") > 64) & _fills(128)
_STEP = gcd(_BLOCK_K, where(IS_PLAIN & (_HEAD <= 128), 128, 64))
rule("sparse", "producer", _HAS_LARGE_BLOCKS, **_PRODUCER, **_ONE_GROUP)
rule("sparse", "tall", _IS_TALL & (_HEAD > 64), **_groups(128), tile_k=_STEP, pingpong=_HEAD <= 128)

_DECODING = {"interleave": False, "early_v": True, "mask_free": False}
rule("split", "one-group", _HAS_TMA, **_DECODING, **_ONE_GROUP, splits=_splits())
rule("split", "direct-values", _IS_16_BITS & (field("spec.waves") == 1), v_buffers=0)
