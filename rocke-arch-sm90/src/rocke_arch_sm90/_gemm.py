"""Which GEMM spec suits a problem on Hopper: of a few tiles, the one that should take least time.

Each tile is a heuristic, which replaces the spec so far if its estimate is lower.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from typing import NamedTuple

from attrs import evolve

from rocke.expr import Expr, Term, ceil_div, field, maximum, minimum, where
from rocke.plugin import Heuristic
from rocke_arch_sm90._target import TARGET

_M, _N, _K, _BATCH = map(field, ("M", "N", "K", "batch"))
_UNITS = field("target.compute_units")
_BYTES = field("bytes_ab")
_WORDS = _K * _BYTES // 2
"""K in 16-bit terms, as the tiles count it. Bytes are moved and multiplied twice as fast."""
_HAS_BLOCKS = field("block_k") > 0
_FOLDS = _HAS_BLOCKS | (_BYTES == 1) & (field("dtype") != "int8") & ~field("spec.fast_accum")
_IS_K_MAJOR = (field("order_a") == "R") & (field("order_b") == "C")
_IS_FNUZ = functools.reduce(
    operator.or_,
    (field(x) == f"float8_{kind}fnuz" for x in ("dtype", "dtype_b") for kind in ("e4m3", "e5m2")),
)
_Size = Expr | int


class _Tile(NamedTuple):
    m: int
    n: int
    k: int
    stages: int
    warp_k: int = 1


# From 64 rows on they use wgmma. The deepest ones give a narrow C enough tiles with no split.
_FIRST, _FIRST_GATED = _Tile(64, 64, 128, 6), _Tile(64, 128, 64, 8)
_TILES = (
    *(_Tile(128, n, 64, stages) for n, stages in ((320, 3), (256, 4), (192, 4), (128, 6))),
    *(_Tile(64, 256, 64, 4), _FIRST_GATED, _FIRST),
    *(_Tile(32, 128, 128, 4), _Tile(32, 64, 128, 4), _Tile(16, 64, 128, 4)),
    *(_Tile(16, 32, 256, 4, 4), _Tile(16, 16, 512, 3, 4), _Tile(16, 8, 512, 4, 4)),
)


def _count(m: _Size, n: _Size) -> Expr:
    return _BATCH * ceil_div(_M, m) * ceil_div(_N, n)


def _estimate(m: _Size, n: _Size, k: _Size, split: _Size) -> Expr:
    """In microseconds, less the launch. The factors are fitted to sweeps of 220 shapes."""
    depth = ceil_div(_WORDS, k * split) * k
    product, feed = where(m < 64, 1.16e-6, 0.157e-6) * m * n, 12.1e-6 * (m + n)
    busy = ceil_div(_count(m, n) * split, _UNITS) * (depth * (product + feed) + 0.12)
    # Beside the widest tile's sums, a scale for each column spills.
    busy *= where((field("inputs.scale_b") == "fp32_column") & (n > 256), 1.09, 1)
    memory = 0.81e-6 * _BATCH * ((_M + _N) * _WORDS + _M * _N)
    adding = where(split > 1, 1.75 + 2e-6 * _BATCH * _M * _N * split, 0)
    return (busy**3 + memory**3) ** (1 / 3) + adding  # the slower of the two, with a soft corner


_ROWS, _COLUMNS = field("spec.tile_m"), field("spec.tile_n")
_STEP_BYTES = field("spec.tile_k") * _BYTES
_SO_FAR = _estimate(_ROWS, _COLUMNS, _STEP_BYTES // 2, field("spec.split_k"))
_ENGINE_STORES = (field("order_c") == "R") & (field("spec.vector_c") * field("bytes_c") == 16)
_ENGINE_STORES &= field("bytes_c") > 1


_IS_GATED = field("activation") == "gated_silu"


def _suits(tile: _Tile) -> Expr:
    """The engine's rows have 64 elements, and it is slow to read past the edge of A."""
    suits = maximum(_M, 16) * 2 > tile.m
    if tile.m < 64:
        suits &= (field("order_a") == "R") & (tile.m >= _M if tile.k < 512 else True)
    if tile.n < 64 or tile.n > 256:
        suits &= field("order_b") == "C"
    # A gate halves the tile, and each half needs an atom and the engine's rows.
    if tile.n not in ((128, 256) if tile.m >= 64 else (16, 32, 64, 128)):
        suits &= ~_IS_GATED
    elif tile.n == 64:
        suits &= ~_IS_GATED | (field("order_b") == "C")
    if tile.n <= 256:
        return suits
    # The widest leaves too few registers for one step's sums.
    return suits & _ENGINE_STORES & ~_FOLDS


def _split(tile: _Tile) -> Expr:
    """As many parts as idle multiprocessors can take. Each count is a kernel, so few are used."""
    parts = minimum(_UNITS // maximum(_count(tile.m, tile.n), 1), _WORDS // 512, 16)
    return where(parts < 4, parts, where(parts < 8, parts // 2 * 2, parts // 4 * 4))


def _spec(tile: _Tile, split: Term) -> dict[str, Term]:
    """wgmma takes four waves along M. Of two such groups, one multiplies while the other waits."""
    is_wgmma = tile.m >= 64
    return {
        "tile_m": tile.m,
        "tile_n": tile.n,
        "tile_k": minimum(tile.k * 2 // _BYTES, where(_HAS_BLOCKS, 128, 512)),
        "warp_m": tile.m // 16 if is_wgmma else 1,
        "warp_n": 1 if is_wgmma else 4 // tile.warp_k,
        "warp_k": tile.warp_k,
        "stages": where(_HAS_BLOCKS & (tile.k > 128), 8, tile.stages),
        "split_k": split,
        "persistent": is_wgmma,
        "chiplet_swizzle": is_wgmma,
    }


def _advice(name: str, when: Term, **spec: Term) -> Heuristic:
    """They apply in the order of their names."""
    return Heuristic(
        name=f"sm90.gemm.{name}",
        family="gemm",
        candidate=name.partition(".")[0],
        targets=("sm90",),
        when=when,
        spec=spec,
    )


def _tiles() -> Iterator[Heuristic]:
    yield _advice("producer", True, **_spec(_FIRST, 1))
    yield _advice("producer.0-gated", _IS_GATED, **_spec(_FIRST_GATED, 1))
    is_too_tall = field("spec.tile_m") >= maximum(_M, 16) * 2
    for tile in _TILES:
        name, suits, split = "producer.{}x{}".format(*tile), _suits(tile), _split(tile)
        whole, parted = (_estimate(*tile[:3], parts) < _SO_FAR for parts in (1, split))
        yield _advice(name, suits & (is_too_tall | whole), **_spec(tile, 1))
        yield _advice(f"{name}-split", suits & (split > 1) & parted, **_spec(tile, split))


_IS_WHOLE = field("spec.persistent") & (field("spec.split_k") == 1)
_BESIDE_C = (TARGET.shared_bytes - 1024 - 2 * _ROWS * _COLUMNS) // (
    (_ROWS + _COLUMNS) * _STEP_BYTES
)
# Without a producer, eight waves and cp.async keep mma.sync's operands within the registers.
# Bytes that do not lie along K are staged instead, which transposes them.
_CP_ASYNC: dict[str, Term] = {
    "pipeline": "compv4",
    "direct_to_lds": (_BYTES == 2) | _IS_K_MAJOR,
    "warp_n": 4,
    "tile_k": 64,
}

HEURISTICS = (
    *_tiles(),
    _advice("producer.engine", _IS_WHOLE & _ENGINE_STORES, epilogue="engine"),
    # Over many long jobs, one deep ring keeps more bytes in flight than two workgroups do.
    _advice(
        "producer.deep",
        (_COLUMNS == 32) & (_WORDS >= 2048) & (_count(_ROWS, _COLUMNS) > 2 * _UNITS),
        stages=8,
    ),
    # wgmma's sums lie in pairs, so without the engine whole rows go out through LDS.
    _advice(
        "producer.shuffled",
        _IS_WHOLE & ~_ENGINE_STORES & (field("bytes_c") < 4),
        epilogue="cshuffle",
        stages=minimum(_BESIDE_C, 6),
    ),
    # wgmma cannot transpose bytes, nor take what must be widened first.
    evolve(_advice("producer.unfit", (_BYTES == 1) & (~_IS_K_MAJOR | _IS_FNUZ)), rank=70),
    _advice("large", True, tile_m=128, warp_m=2, **_CP_ASYNC),
    _advice("medium", True, **_CP_ASYNC),
    _advice("skinny", True, **_CP_ASYNC),
)
