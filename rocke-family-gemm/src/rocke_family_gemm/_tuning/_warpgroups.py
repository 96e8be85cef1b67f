"""The rules for targets with TMA and warpgroup products, such as Hopper.

The producer takes the tile that should need the least time: each tile is a rule, which replaces the
spec so far if its estimate is lower. The estimates are in microseconds, less the launch, and their
factors are fitted to sweeps of 220 shapes on an H100.
"""

from __future__ import annotations

from typing import NamedTuple

from rocke.expr import Expr, Term, ceil_div, field, maximum, minimum, where
from rocke.plugin import RuleSet
from rocke_family_gemm._signature._grouped import FILLED
from rocke_family_gemm._signature._matrices import IS_GATED
from rocke_family_gemm._tuning._candidates import BOTH, BYTES, IS_K_MAJOR, IS_WIDENED, UNITS

HAS_WARPGROUPS = field("target.tensor_copy") & (field("target.shared_atom_rows") == 64)

_M, _N, _BATCH, _TOTAL = map(field, ("M", "N", "batch", "total"))
_WORDS = field("K") * BYTES // 2
"""K in 16-bit elements, as the tiles count it. Bytes are moved and multiplied twice as fast."""
_ROWS, _COLUMNS, _SPLIT = map(field, ("spec.tile_m", "spec.tile_n", "spec.split_k"))
_STEP_BYTES = field("spec.tile_k") * BYTES
_HAS_BLOCKS = field("block_k") > 0
_PROMOTES = _HAS_BLOCKS | (BYTES == 1) & (field("dtype") != "int8") & ~field("spec.fast_accum")
_TMA_STORES = (field("order_c") == "R") & (field("spec.vector_c") * field("bytes_c") == 16)
_TMA_STORES &= field("bytes_c") > 1
_Size = Expr | int


class _Tile(NamedTuple):
    m: int
    n: int
    k: int
    stages: int
    warp_k: int = 1


# From 64 rows on they use wgmma. The deepest ones give a narrow C enough tiles with no split.
_FIRST, _FIRST_GATED = _Tile(64, 64, 128, 6), _Tile(64, 128, 64, 8)
_TALL, _WIDE, _LARGE = _Tile(128, 128, 64, 6), _Tile(64, 256, 64, 4), _Tile(128, 256, 64, 4)
_TILES = (
    *(_TALL, _Tile(128, 192, 64, 4), _LARGE, _Tile(128, 320, 64, 3)),
    *(_Tile(16, 16, 512, 3, 4), _Tile(16, 32, 256, 4, 4), _Tile(16, 64, 128, 4)),
    *(_Tile(16, 8, 512, 4, 4), _Tile(32, 128, 128, 4), _Tile(32, 64, 128, 4)),
    *(_FIRST_GATED, _WIDE, _FIRST),
)


def _count(m: _Size, n: _Size) -> Expr:
    return _BATCH * ceil_div(_M, m) * ceil_div(_N, n)


def _time_per_k(m: _Size, n: _Size) -> Expr:
    """What one element of K costs a tile, in products and in loads."""
    return where(m < 64, 1.16e-6, 0.157e-6) * m * n + 12.1e-6 * (m + n)


def _slower(busy: Expr, words: Expr) -> Expr:
    """The slower of the math and of moving so many words through memory, with a soft corner."""
    return (busy**3 + (0.81e-6 * words) ** 3) ** (1 / 3)


def _estimate(m: _Size, n: _Size, k: _Size, split: _Size) -> Expr:
    depth = ceil_div(_WORDS, k * split) * k
    busy = ceil_div(_count(m, n) * split, UNITS) * (depth * _time_per_k(m, n) + 0.12)
    # Beside the widest tile's accumulators, a scale for each column spills.
    busy *= where((field("inputs.scale_b") == "fp32_column") & (n > 256), 1.09, 1)
    adding = where(split > 1, 1.75 + 2e-6 * _BATCH * _M * _N * split, 0)
    return _slower(busy, _BATCH * ((_M + _N) * _WORDS + _M * _N)) + adding


def _grouped_estimate(m: _Size, n: _Size) -> Expr:
    """A grouped GEMM's time. Sizes are unknown, so a group may end anywhere in its last tile."""
    tiles = maximum(_TOTAL // m + FILLED // 2, FILLED) * ceil_div(_N, n)
    busy = ceil_div(tiles, UNITS) * (_WORDS * _time_per_k(m, n) + 0.5)
    return _slower(busy, _TOTAL * (_WORDS + _N) + FILLED * _N * _WORDS)


def _suits(tile: _Tile) -> Expr:
    """Whether a tile can serve. TMA's rows have 64 elements, and it is slow past the edge of A."""
    suits = maximum(_M, 16) * 2 > tile.m
    if tile.m < 64:
        suits &= (field("order_a") == "R") & (tile.m >= _M if tile.k < 512 else True)
    if tile.n < 64 or tile.n > 256:
        suits &= field("order_b") == "C"
    # A gate halves the tile, and each half needs an atom and TMA's rows.
    if tile.n not in ((128, 256) if tile.m >= 64 else (16, 32, 64, 128)):
        suits &= ~IS_GATED
    elif tile.n == 64:
        suits &= ~IS_GATED | (field("order_b") == "C")
    # The widest leaves too few registers for one step's accumulator.
    return suits if tile.n <= 256 else suits & _TMA_STORES & ~_PROMOTES


def _split(tile: _Tile) -> Expr:
    """As many parts of K as idle compute units can take, rounded down to an even count."""
    parts = minimum(UNITS // maximum(_count(tile.m, tile.n), 1), _WORDS // 512, 16)
    return where(parts < 4, parts, where(parts < 8, parts // 2 * 2, parts // 4 * 4))


def _layout(tile: _Tile) -> dict[str, Term]:
    """A tile's waves and stages. wgmma takes four along M, and two such warpgroups take turns."""
    is_wgmma = tile.m >= 64
    return {
        "tile_m": tile.m,
        "tile_n": tile.n,
        "warp_m": tile.m // 16 if is_wgmma else 1,
        "warp_n": 1 if is_wgmma else 4 // tile.warp_k,
        "warp_k": tile.warp_k,
        "stages": where(_HAS_BLOCKS & (tile.k > 128), 8, tile.stages),
        "persistent": is_wgmma,
        "chiplet_swizzle": is_wgmma,
    }


def _spec(tile: _Tile, split: Term = 1) -> dict[str, Term]:
    depth = minimum(tile.k * 2 // BYTES, where(_HAS_BLOCKS, 128, 512))
    return {**_layout(tile), "tile_k": depth, "split_k": split}


RULES = RuleSet()

rule = RULES.on("gemm", HAS_WARPGROUPS)
rule("producer", "first", **_spec(_FIRST))
rule("producer", "first-gated", IS_GATED, **_spec(_FIRST_GATED))
_SO_FAR = _estimate(_ROWS, _COLUMNS, _STEP_BYTES // 2, _SPLIT)
for tile in _TILES:
    name, suits, split = f"{tile.m}x{tile.n}", _suits(tile), _split(tile)
    whole, parted = (_estimate(*tile[:3], parts) < _SO_FAR for parts in (1, split))
    rule("producer", name, suits & ((maximum(_M, 16) * 2 <= _ROWS) | whole), **_spec(tile))
    rule("producer", f"{name}-split", suits & (split > 1) & parted, **_spec(tile, split))
# Over many long work tiles, one deep ring keeps more bytes in flight than two workgroups do.
_IS_LONG = (_COLUMNS == 32) & (_WORDS >= 2048) & (_count(_ROWS, _COLUMNS) > 2 * UNITS)
rule("producer", "deep", _IS_LONG, stages=8)

# All these tiles suit a gate. A wide one's accumulator leaves too few registers for block scales.
rule = RULES.on("grouped_gemm", HAS_WARPGROUPS)
rule("producer", "first", **_layout(_FIRST_GATED))
for tile in _TALL, _LARGE, _WIDE:
    is_better = _grouped_estimate(tile.m, tile.n) < _grouped_estimate(_ROWS, _COLUMNS)
    has_room = ~_HAS_BLOCKS | (tile.n <= 128)
    rule("producer", f"{tile.m}x{tile.n}", has_room & is_better, **_layout(tile))

# wgmma's accumulators lie in pairs, so a C that TMA cannot store needs room in LDS.
rule = RULES.on(BOTH, HAS_WARPGROUPS)
_NEEDS_ROOM = field("spec.persistent") & (_SPLIT == 1) & ~_TMA_STORES & (field("bytes_c") < 4)
_BESIDE_C = field("target.shared_bytes") - 1024 - 2 * _ROWS * _COLUMNS
_STAGES = minimum(_BESIDE_C // ((_ROWS + _COLUMNS) * _STEP_BYTES), 6)
rule("producer", "room-for-c", _NEEDS_ROOM, stages=_STAGES)
# wgmma cannot transpose bytes, nor take what must be widened first.
rule("producer", "unfit", (BYTES == 1) & ~IS_K_MAJOR | IS_WIDENED, rank=70)
# Without a producer, eight waves and asynchronous copies keep the operands within the registers.
# Bytes that do not lie along K are staged instead, which transposes them.
_COPYING = {"pipeline": "compv4", "direct_to_lds": (BYTES == 2) | IS_K_MAJOR}
rule("large medium skinny", "copies", **_COPYING, warp_n=4, tile_k=64)
rule("large", "128-rows", tile_m=128, warp_m=2)
