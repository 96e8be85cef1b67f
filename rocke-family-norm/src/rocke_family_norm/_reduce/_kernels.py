"""A reduction's kernels, and its reference."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from rocke.dsl import (
    Range,
    Tile,
    arange,
    f32,
    full,
    grid,
    i32,
    i64,
    isnan,
    maximum,
    minimum,
    reduce,
    size,
    where,
    whole,
)
from rocke.family import family
from rocke.plugin import numpy_dtype
from rocke_family_norm._reduce._signature import ReduceRequest
from rocke_family_norm._reduce._tiling import ReduceTiling, by_strides, spread

reduction = family("reduce", ReduceRequest, ReduceTiling, is_pure=True)
reduction.candidate(by_strides)

_RUN = 4


def _neutral(op: str, dtype: Any) -> float:
    """What changes no result, and so may fill a tile past its edges."""
    if op not in ("max", "min"):
        return int(op == "prod")
    beyond = math.inf if dtype.kind == "float" else 2 ** (dtype.bits - 1)
    return -beyond if op == "max" else beyond - 1


def _first(is_best: Tile, axis: str) -> Tile:
    """The place of the first that is true. Within a thread's run, each place is a constant."""
    block = is_best.shape[axis]
    run = min(block // 2, _RUN)
    runs, within = is_best.split(axis, i=run), full(block)
    for place in reversed(range(run)):
        within = where(runs.take("i", place), place, within)
    first: Tile = (arange(**{axis: block // run}) * run + within).min(axis)
    return first


def _pairwise(tile: Tile, axis: str, op: str) -> Tile:
    """Neighbours first, then neighbouring pairs, and so on: one order for every tiling."""
    while axis in tile.shape:
        pairs, along = (tile.split(axis, i=2), "i") if tile.shape[axis] > 2 else (tile, axis)
        tile = pairs.prod(along) if op == "prod" else pairs.sum(along)
    return tile


def _extreme(tile: Tile, axis: str, op: str) -> Tile:
    """It is NaN if any element is."""
    if tile.dtype != f32:
        return tile.max(axis) if op == "max" else tile.min(axis)
    pick, neutral = maximum if op == "max" else minimum, _neutral(op, f32)
    # A sum of sizes is NaN only if one of them is, and costs less than a test of each.
    best, sizes = reduce(
        (tile, abs(tile)), lambda a, b: (pick(a[0], b[0]), a[1] + b[1]), axis, neutral=(neutral, 0)
    )
    result: Tile = where(isnan(sizes), math.nan, best)
    return result


def _is_best(tile: Tile, best: Tile, stored: Any) -> Tile:
    """Whether each element equals it or is NaN. For floats of 16 bits, that is one comparison."""
    if stored.bits > 16 or tile.dtype != f32:
        return (tile == best) | (tile != tile)
    wanted = where(isnan(best), 1 + 2.0**-20, best)  # No element is that.
    return ~((tile < wanted) | (tile > wanted))


def _level(level: int, config: ReduceTiling, op: str, chunk: int, **named: Any) -> None:
    """Reduces tiles of `x`, or of the last kernel's results, which have their parts first."""
    if level >= config.levels:
        return
    axis, is_last = ("col", "parts", "last_parts")[level], level + 1 == config.levels
    source = named[("x", "part_values", "last_values")[level]]
    batches, rows, block = config.blocks(level, chunk)
    blocks = {"batch": batches, "rows": rows} | ({} if is_last else {axis: block})
    order = sorted(blocks, key=source.storage.fastest.__eq__)
    extents: dict[str, Any] = {name: blocks[name] for name in order}
    ranges: dict[str, Range] = dict(zip(order, grid(**extents), strict=True))
    at, col = (ranges["batch"], ranges["rows"]), whole(**{axis: block}) if is_last else ranges[axis]

    tile, picks = source[(col, *at) if level else (*at, col)], op in ("max", "min")
    tile = (tile if level else tile.to(named["out_dtype"])).to(named["wide_dtype"])
    tile = spread(tile.filled(_neutral(op, tile.dtype)), source, axis, config.share(level))
    total = (_extreme if picks else _pairwise)(tile, axis, op)
    to = ("part_", "last_")[level] if not is_last else ""
    place = at if is_last else ((col.start // block).to(i32), *at)
    if named["indices"]:
        first = col.start + _first(_is_best(tile, total, source.dtype), axis)
        earlier = named[("indices", "part_indices", "last_indices")[level]]
        named[f"{to}indices"][place] = earlier[(first, *at)] if level else first.to(i64)
    if is_last and op in ("sum", "mean"):  # Adding 0 hides how many zeros filled the tiles.
        total = total + 0 if op == "sum" else (total + 0) / size("col")
    if values := named[f"{to}values"]:
        values[place] = total


@reduction.kernel
def tiles(config: ReduceTiling, **others: Any) -> None:
    _level(0, config, **others)


@reduction.kernel
def parts(config: ReduceTiling, **others: Any) -> None:
    _level(1, config, **others)


@reduction.kernel
def last_parts(config: ReduceTiling, **others: Any) -> None:
    _level(2, config, **others)


@reduction.reference(
    cases=[
        ReduceRequest(batch=3, rows=5, col=7, dtype="int32", op="prod", inputs="values"),
        ReduceRequest(rows=2, col=17_000, dtype="fp32", op="min", inputs="values,indices"),
        ReduceRequest(rows=8, col=4096, dtype="bf16", inputs="values"),
    ]
)
def reference(input: Any, op: str, out_dtype: str) -> Any:
    x = input.astype(numpy_dtype(out_dtype))
    x = x.astype(np.int64 if x.dtype.kind == "i" else np.float64)
    return getattr(x, op)(-1), getattr(x, f"arg{op}")(-1) if op in ("max", "min") else None
