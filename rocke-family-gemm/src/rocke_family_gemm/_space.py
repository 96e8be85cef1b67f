"""What `rocke tune` tries: the tiles that suit a shape, with the schedules that suit a target."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import attrs

from rocke.expr import Term, evaluate
from rocke.plugin import Space
from rocke.target import Target
from rocke_family_gemm._problem import VECTOR_BYTES
from rocke_family_gemm._program import INFERRED, tiles
from rocke_family_gemm._request import GemmRequest

_Fields = Mapping[str, Term]

_ITEM_BYTES = 2
_LEAST_DEPTH = 256
"""Of a part of K."""


class _Tile(NamedTuple):
    """`warps` are for matrix instructions of one wave."""

    candidate: str
    m: int
    n: int
    k: int
    warps: tuple[int, int]


_TILES = (
    _Tile("large", 256, 256, 64, (2, 4)),
    _Tile("large", 256, 128, 64, (4, 2)),
    _Tile("large", 128, 256, 64, (2, 4)),
    _Tile("large", 128, 192, 64, (2, 2)),
    _Tile("medium", 128, 128, 64, (2, 2)),
    _Tile("medium", 128, 64, 64, (2, 2)),
    _Tile("medium", 64, 256, 64, (1, 4)),
    _Tile("medium", 64, 128, 64, (2, 2)),
    *(
        _Tile("skinny", m, n, 128, (1, min(4, n // 16)))
        for m in (64, 32, 16)
        for n in (128, 64, 32)
    ),
)
_UNALIGNED = (
    _Tile("general", 128, 128, 32, (2, 2)),
    _Tile("general", 128, 64, 32, (2, 2)),
    *(_Tile("general", m, 64, k, (2, 2)) for m in (64, 32) for k in (32, 64)),
)


def _specs(request: GemmRequest, target: Target) -> Iterator[tuple[str, _Fields]]:
    facts = request.facts()
    vector = min(evaluate(INFERRED[f"vector_{x}"], facts) for x in "ab")
    is_aligned = vector >= 4 and not evaluate(INFERRED["wide"], facts)
    is_whole = is_aligned and vector * _ITEM_BYTES == VECTOR_BYTES
    fitting: dict[str, None] = {}
    for tile in _TILES if is_aligned else _UNALIGNED:
        count = evaluate(tiles(tile.m, tile.n), facts)
        if _suits(tile, count, request, target):
            fitting[tile.candidate] = None
            shape = {"tile_m": tile.m, "tile_n": tile.n, "tile_k": tile.k}
            schedules = _schedules(tile, target, is_whole=is_whole)
            for schedule, split in itertools.product(schedules, _splits(count, request, target)):
                yield tile.candidate, {**shape, **schedule, "split_k": split}
    yield from ((candidate, {}) for candidate in fitting)


def _suits(tile: _Tile, count: int, request: GemmRequest, target: Target) -> bool:
    """It is not mostly past the edges, nor far smaller than filling the GPU calls for."""
    if tile.m > max(2 * request.M - 1, 32) or tile.n > max(2 * request.N - 1, 64):
        return False
    is_tall_enough = 2 * tile.m >= min(request.M, 64)
    is_largest = tile.m >= min(request.M, 128) and tile.n >= 128
    is_few = count <= target.compute_units * (8 if tile.m >= min(request.M, 128) else 3)
    return is_tall_enough and (is_largest or is_few)


def _splits(count: int, request: GemmRequest, target: Target) -> list[int]:
    """Those on either side of filling the compute units once."""
    parts = [n for n in (1, 2, 4, 8, 16) if n == 1 or n * _LEAST_DEPTH <= request.K]
    fewer = [n for n in parts if n * count <= target.compute_units]
    return [*fewer[-2:], *parts[len(fewer) :][:1]]


def _schedules(tile: _Tile, target: Target, *, is_whole: bool) -> Iterator[_Fields]:
    warps: _Fields = {"warp_m": tile.warps[0], "warp_n": tile.warps[1]}
    plain: _Fields = {**warps, "direct_to_lds": False, "epilogue": "default", "persistent": False}
    if is_whole and target.tensor_copy:
        yield from _with_producer(tile, target, plain)
        return
    yield {**plain, "pipeline": "compv3", "stages": 1}
    if is_whole and any(atom.bytes == VECTOR_BYTES for atom in target.copy_atoms):
        for stages in (2, 3):
            yield {**plain, "pipeline": "compv4", "direct_to_lds": True, "stages": stages}
    else:
        yield {**plain, "pipeline": "compv4", "stages": 2}


def _with_producer(tile: _Tile, target: Target, plain: _Fields) -> Iterator[_Fields]:
    """The deepest ring beside the way out through LDS, and without; or one that leaves room."""
    step = (tile.m + tile.n) * tile.k * _ITEM_BYTES

    def ring(room: int) -> _Fields:
        stages = min(6, max(2, (room - 2048) // step))
        return {**plain, "pipeline": "producer", "stages": stages}

    rows = min((atom.shape[0] for atom in target.shared_mma_atoms), default=None)
    if rows is None or tile.m < rows:
        yield from (ring(target.shared_bytes // sharers) for sharers in (1, 2))
        return
    # Such an atom's waves lie along M, and a thread holds at most 128 sums.
    waves = min(8, tile.m // 16)
    if tile.m * tile.n <= 128 * waves * target.wave_size:
        groups = {"warp_m": waves, "warp_n": 1, "persistent": True}
        spare = target.shared_bytes - tile.m * tile.n * _ITEM_BYTES
        yield {**ring(spare), **groups, "epilogue": "cshuffle"}
        yield {**ring(target.shared_bytes), **groups}


def _smaller(request: GemmRequest) -> GemmRequest:
    """Each size keeps its remainder by 8, and so its alignment, and has a ragged last tile."""

    def cut(size: int, most: int) -> int:
        return size if size <= most else most - 8 + size % 8

    sizes: dict[str, Any] = {
        "M": cut(request.M, 304),
        "N": cut(request.N, 304),
        "K": cut(request.K, 1104),
    }
    dense: dict[str, Any] = {p + x: None for p in ("ld", "batch_stride_") for x in "abc"}
    return attrs.evolve(request, **sizes, **dense, batch=min(request.batch, 2))


SPACE = Space(specs=_specs, smaller=_smaller)
