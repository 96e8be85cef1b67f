"""Which attention spec suits a problem on Hopper."""

from __future__ import annotations

from rocke.expr import Expr, Term, ceil_div, field, gcd, maximum, minimum, where
from rocke.plugin import Heuristic

_UNITS = field("target.compute_units")
_IS_16_BITS = (field("kv_dtype") == "fp16") | (field("kv_dtype") == "bf16")
_HAS_PRODUCER = (
    _IS_16_BITS & field("is_mappable") & (field("vector") == 8) & (field("page_size") % 8 == 0)
)
_IS_RAGGED = (field("inputs.seqused_k") != "") & (field("batch") > 1)


def _advice(name: str, when: Term, **spec: Term) -> Heuristic:
    return Heuristic(
        name=f"sm90.attention.{name}",
        family="attention",
        candidate=name.partition(".")[0],
        targets=("sm90",),
        when=when,
        spec=spec,
    )


# wgmma reads Q, K and V in panels of 128 bytes.
_PANEL = where(field("products") == "", 64, 128)
_TILE_D, _TILE_DV = ceil_div(field("hdim_q"), _PANEL) * _PANEL, ceil_div(field("hdim_v"), 64) * 64
_HEAD = maximum(_TILE_D, _TILE_DV)
_WARPGROUPS: dict[str, Term] = {
    "atom": 64,
    "tile_k": 64,
    "tile_d": _TILE_D,
    "tile_dv": _TILE_DV,
    "k_buffers": 2,
    "v_buffers": 2,
    "staggered": False,
    "direct": field("spec.near") & (field("spec.vector") == 8),
    "queries": "lds",
}
_PRODUCER: dict[str, Term] = {
    **_WARPGROUPS,
    **dict.fromkeys(("producer", "direct", "staggered", "interleave", "lazy", "mask_free"), True),
    "early_v": False,
}


def _jobs(rows: Expr | int) -> Expr:
    packed = where(field("block_q") > 0, 1, gcd(field("nhead_q") // field("nhead_k"), 16))
    return (
        field("batch") * (field("nhead_q") // packed) * ceil_div(field("seqlen_q") * packed, rows)
    )


_SEEN = minimum(field("seqlen_k"), field("left") + field("right") + field("seqlen_q"))


def _is_persistent(rows: int) -> Expr:
    """A new workgroup costs about 90 keys' time, but the hardware deals those out more evenly.

    Persistent ones take two jobs at a time, and cannot know which sequences are long. Sparse
    attention is taken to keep a quarter of its blocks.
    """
    seen = _SEEN // where(field("is_banded"), 2, 1) // where(field("block_q") > 0, 4, 1)
    keys, jobs = seen + 128, _jobs(rows)
    in_pairs = ceil_div(jobs, 2 * _UNITS) * 2.0 * _UNITS * keys
    is_even = (field("inputs.cu_seqlens_q") == "") & (field("inputs.seqused_k") == "")
    return is_even & (jobs < 2**28) & (in_pairs < (jobs + _UNITS * 0.3) * (keys + 90))


def _splits() -> Term:
    """As many as leave each multiprocessor one job, of at least 256 keys.

    Or more, of 8,192: where lengths differ, one long sequence would finish well after the rest.
    """
    splits: Term = 1
    for parts in (2, 4, 8, 16, 32, 64, 128):
        jobs = _jobs(64) * parts
        is_idle = (jobs <= _UNITS) & (parts * 256 <= _SEEN)
        may_lag = _IS_RAGGED & (parts * 8192 <= _SEEN) & (jobs <= 32 * _UNITS)
        splits = where(is_idle | may_lag, parts, splits)
    return where(field("splits") == 0, splits, field("splits"))


def _fills(rows: int) -> Expr:
    return _HAS_PRODUCER & (_jobs(rows) * 4 >= _UNITS * 3)


_ONE_GROUP: dict[str, Term] = {"tile_q": 64, "waves": 4}
_IS_PLAIN = field("spec.plain")
_HAS_LARGE_BLOCKS = _HAS_PRODUCER & (gcd(field("block_q"), field("block_k"), 64) == 64)
_HAS_TALL_BLOCKS = _HAS_LARGE_BLOCKS & (field("block_q") % 128 == 0) & (field("seqlen_q") > 64)

_IS_FP8 = field("products") == "fp8"
_FP8_STEPS: dict[str, Term] = {
    "tile_k": 128,
    "direct": field("spec.near") & (field("spec.vector") == 16),
}
_HAS_DENSE_FP8 = (
    _IS_FP8
    & field("is_mappable")
    & field("is_near")
    & (field("vector") == 16)
    & (field("page_size") == 0)
    & (field("inputs.cu_seqlens_k") == "")
    & (field("inputs.seqused_k") == "")
)

HEURISTICS = (
    # Several workgroups of one warpgroup share a multiprocessor, and fill each other's gaps.
    _advice("tiled", _IS_16_BITS, **_WARPGROUPS, **_ONE_GROUP, interleave=True),
    _advice("tiled.producer", _HAS_PRODUCER, **_PRODUCER),
    _advice(
        "tiled.producer-128",
        _fills(128) & (_HEAD <= 128),
        tile_q=128,
        tile_k=where(_IS_PLAIN, 128, 64),
        waves=8,
        pingpong=True,
        persistent=_is_persistent(128),
    ),
    # With 64 features the exponentials take longer than the products, so more waves help.
    _advice(
        "tiled.producer-256",
        _fills(256)
        & (_HEAD == 64)
        & _IS_PLAIN
        & (field("page_size") == 0)
        & ~field("spec.dropout"),
        tile_q=256,
        tile_k=64,
        waves=16,
        k_buffers=3,
        v_buffers=3,
        persistent=_is_persistent(256),
    ),
    _advice("tiled.fp8", _IS_FP8, **_WARPGROUPS | _ONE_GROUP | _FP8_STEPS),
    _advice("tiled.fp8-producer", _HAS_DENSE_FP8, **_PRODUCER | _FP8_STEPS),
    _advice(
        "tiled.fp8-producer-128",
        _HAS_DENSE_FP8 & (_jobs(128) * 4 >= _UNITS * 3),
        tile_q=128,
        waves=8,
        pingpong=True,
        persistent=_is_persistent(128),
    ),
    # With 64 features this is the best: a short walk's start and end hide behind other workgroups.
    _advice("sparse.producer", _HAS_LARGE_BLOCKS, **_PRODUCER, **_ONE_GROUP),
    _advice(
        "sparse.producer-128",
        _HAS_TALL_BLOCKS & _fills(128) & (_HEAD > 64),
        tile_q=128,
        tile_k=gcd(field("block_k"), where(_IS_PLAIN & (_HEAD <= 128), 128, 64)),
        waves=8,
        pingpong=_HEAD <= 128,
        persistent=_is_persistent(128),
    ),
    _advice("wide", _IS_16_BITS, **_WARPGROUPS),
    _advice("wide.producer", _HAS_PRODUCER, **_PRODUCER, persistent=_is_persistent(128)),
    _advice("split.direct-values", _IS_16_BITS & (field("spec.waves") == 1), v_buffers=0),
    _advice(
        "split.producer",
        _HAS_PRODUCER,
        **_PRODUCER | {"interleave": False, "early_v": True, "mask_free": False},
        **_ONE_GROUP,
        splits=_splits(),
    ),
)
