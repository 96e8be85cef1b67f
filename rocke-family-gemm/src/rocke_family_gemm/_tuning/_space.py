"""What `rocke tune` tries: the tiles that suit a shape, with the schedules that suit a target."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from rocke.expr import Term, evaluate
from rocke.plugin import Space
from rocke.target import Target
from rocke_family_gemm._formats import FLOAT16
from rocke_family_gemm._inputs import GATED
from rocke_family_gemm._program._dense import INFERRED, tiles
from rocke_family_gemm._signature._dense import GemmRequest
from rocke_family_gemm._signature._grouped import GroupedGemmRequest
from rocke_family_gemm._signature._matrices import VECTOR_BYTES

_Fields = Mapping[str, Term]

_LEAST_DEPTH = 256
"""The least K that one part of a split takes."""
_SIZES = ("tile_m", "tile_n", "tile_k", "warp_m", "warp_n", "warp_k")
_PLAIN: _Fields = {"direct_to_lds": False, "persistent": False}


class _Tile(NamedTuple):
    """A tile to try. `k` counts 16-bit elements, and narrower ones fill the same bytes."""

    candidate: str
    m: int
    n: int
    k: int
    warps: tuple[int, int]
    warps_k: int = 1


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
_WITH_PRODUCER = (
    # An atom that reads LDS itself has its waves along M.
    *(_Tile("producer", 128, n, 64, (8, 1)) for n in (320, 256, 192, 128, 64)),
    *(_Tile("producer", 256, n, 64, (8, 1)) for n in (128, 64)),
    *(_Tile("producer", 64, n, 64, (4, 1)) for n in (256, 128, 64)),
    _Tile("producer", 64, 64, 128, (4, 1)),
    *(_Tile("producer", m, n, 128, (1, min(4, n // 16))) for m in (32, 16) for n in (128, 64, 32)),
    *(_Tile("producer", 16, n, k, (1, 1), 4) for n, k in ((32, 256), (16, 512), (8, 512))),
)


def _specs(request: GemmRequest, target: Target) -> Iterator[tuple[str, _Fields]]:
    facts = request.facts()
    vector = min(evaluate(INFERRED[f"vector_{x}"], facts) for x in "ab")
    size, block = int(facts["bytes_ab"]), int(facts["block_k"])
    is_aligned = vector * size >= 8 and not evaluate(INFERRED["wide"], facts)
    is_whole = is_aligned and vector * size == VECTOR_BYTES
    has_producer = is_whole and target.tensor_copy is not None
    fitting: dict[str, None] = {}
    for tile in _WITH_PRODUCER if has_producer else _TILES if is_aligned else _UNALIGNED:
        count = evaluate(tiles(tile.m, tile.n), facts)
        if _suits(tile, count, request, target):
            fitting[tile.candidate] = None
            sizes = tile.m, tile.n, tile.k, *tile.warps, tile.warps_k
            shape = dict(zip(_SIZES, sizes, strict=True))
            schedules = _schedules(tile, target, is_whole)
            for schedule, split in itertools.product(schedules, _splits(count, request, target)):
                fields: dict[str, Any] = {**shape, **_PLAIN, **schedule, "split_k": split}
                fields["tile_k"] = min(fields["tile_k"] * 2 // size, 128 if block == 128 else 512)
                yield tile.candidate, fields
    yield from ((candidate, {}) for candidate in fitting)


def _suits(tile: _Tile, count: int, request: GemmRequest, target: Target) -> bool:
    """Whether a tile is neither mostly past the edges, nor far smaller than fills the GPU."""
    if tile.m > max(2 * request.M - 1, 32) or tile.n > max(2 * request.N - 1, 64):
        return False
    is_tall_enough = 2 * tile.m >= min(request.M, 64) or count <= 2 * target.compute_units
    is_largest = tile.m >= min(request.M, 128) and tile.n >= 128
    is_few = count <= target.compute_units * (8 if tile.m >= min(request.M, 128) else 3)
    return is_tall_enough and (is_largest or is_few)


def _splits(count: int, request: GemmRequest, target: Target) -> list[int]:
    """The counts of splits to try: 1, and those on either side of filling the GPU once."""
    parts = [n for n in (2, 3, 4, 6, 8, 12, 16) if n * _LEAST_DEPTH <= request.K]
    fewer = [n for n in parts if n * count <= target.compute_units]
    more = parts[len(fewer) :][: count < 2 * target.compute_units]
    return [1, *fewer[-2:], *more]


def _schedules(tile: _Tile, target: Target, is_whole: bool) -> Iterator[_Fields]:
    """The pipelines to try with a tile. With `is_whole`, A and B have vectors of 16 bytes."""
    if tile.candidate == "producer":
        yield from _with_producer(tile, target)
        return
    yield {"pipeline": "compv3", "stages": 1}
    is_direct = is_whole and any(atom.bytes == VECTOR_BYTES for atom in target.copy_atoms)
    for stages in (2, 3) if is_direct else (2,):
        yield {"pipeline": "compv4", "direct_to_lds": is_direct, "stages": stages}
    stages = 4 if is_direct else 2
    yield {"pipeline": "pingpong", "direct_to_lds": is_direct, "stages": stages, "tile_k": 32}


def _with_producer(tile: _Tile, target: Target) -> Iterator[_Fields]:
    """Schedules that leave a seventh of the LDS for storing C, or room for a second workgroup."""
    step = (tile.m + tile.n) * tile.k * 2

    def ring(room: int) -> _Fields:
        return {"pipeline": "producer", "stages": min(8, max(2, room // step))}

    if tile.warps[0] == 1:
        rings = (ring(target.shared_bytes * sevenths // 7) for sevenths in (6, 3))
        yield from ({**each, "chiplet_swizzle": False} for each in rings)
        return
    order = {"persistent": True, "chiplet_swizzle": True}
    for stated in {}, {"epilogue": "default"}:
        yield {**ring(target.shared_bytes * 6 // 7), **order, **stated}


def _smaller(request: GemmRequest) -> GemmRequest:
    """A request that is quick to check. Each size keeps its alignment, and a ragged last tile."""
    grain = 8 if {request.dtype, request.dtype_of("c")} <= {*FLOAT16, "fp32"} else 32

    def cut(size: int, most: int) -> int:
        return size if size <= most else (most - 1) // grain * grain + size % grain

    halves = 2 if request.activation == GATED else 1
    sizes: dict[str, Any] = {
        "M": cut(request.M, 304),
        "N": cut(request.N // halves, 304 // halves) * halves,
        "K": cut(request.K, 1104),
    }
    dense: dict[str, Any] = {p + x: None for p in ("ld", "batch_stride_") for x in "abc"}
    return request.replace(**sizes, **dense, batch=min(request.batch, 2))


def _grouped(request: GroupedGemmRequest, target: Target) -> Iterator[tuple[str, _Fields]]:
    """The specs for a grouped request. Groups differ, so it tries tiles for twice their mean."""
    batch = request.as_batch(2 * int(request.facts()["M"]), request.groups)
    return (each for each in _specs(batch, target) if each[1].get("split_k", 1) == 1)


def _smaller_grouped(request: GroupedGemmRequest) -> GroupedGemmRequest:
    small = _smaller(request.as_batch(request.total, 1)).facts()
    total, columns, depth = (int(small[size]) for size in "MNK")
    groups = min(request.groups, 3)
    return request.replace(total=total, N=columns, K=depth, groups=groups)


SPACE = Space(specs=_specs, smaller=_smaller)
GROUPED_SPACE = Space(specs=_grouped, smaller=_smaller_grouped)
