"""Fixed exchanges between the lanes of a wave. Every lane must take part in each.

Each falls back on `lane_read`. A target declares the cheaper ops that it has, all on i32:

    lane_xor_N(a)          That of lane `own ^ N`. The cheapest are declared first.
    lane_pair_N(a)         Those of lanes `own & ~N` and `own | N`.
    lane_up_N(a)           That of lane `own - N`, if it is in the same row of 16 lanes.
    lane_last_N(a)         For a lane that has bit N, that of the last lane below without it.
    lane_rotate(a)         That of the next lane. The last lane reads the first.
    lane_broadcast(a)      That of the lane named by the attribute `lane`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from rocke.ir import Vector, i1, i8, i16, i32
from rocke.lang._functions import lane_id, vector, where
from rocke.lang._tracer import tracer
from rocke.lang._value import Value, compute, const, emit

Row = tuple[Value, ...]
"""Vectors of one length, of which each belongs to another tile."""

CombineRows = Callable[[Row, Row], Row]

_ROW_LANES = 16


def _words(value: Value) -> list[Value]:
    if value.dtype == i1:
        return list(value.to(i32))
    if (bits := value.dtype.bits * value.length) < 32:
        return [compute("zext", value.bitcast(i8 if bits == 8 else i16), type=i32)]
    return list(value.bitcast(Vector(i32, bits // 32)))


def _from_words(words: Sequence[Value], like: Value) -> Value:
    if like.dtype == i1:
        return vector(words) != 0
    if (bits := like.dtype.bits * like.length) < 32:
        return words[0].to(i8 if bits == 8 else i16).bitcast(like.type)
    return vector(words).bitcast(like.type)


def _moved(row: Row, op: str, *operands: Value, **attributes: Any) -> Row:
    return tuple(
        _from_words([compute(op, word, *operands, **attributes) for word in _words(value)], value)
        for value in row
    )


def choose(condition: Value, a: Row, b: Row) -> Row:
    return tuple(where(condition, x, y) for x, y in zip(a, b, strict=True))


def from_lane(row: Row, lane: Value | int) -> Row:
    """The row as that lane holds it."""
    if isinstance(lane, Value):
        return _moved(row, "lane_read", lane)
    if "lane_broadcast" in tracer().ops:
        return _moved(row, "lane_broadcast", lane=lane)
    return from_lane(row, const(lane, i32))


def from_lane_xor(row: Row, mask: int) -> Row:
    """The row as lane `own ^ mask` holds it."""
    if not mask:
        return row
    if (op := f"lane_xor_{mask}") in tracer().ops:
        return _moved(row, op)
    return from_lane(row, lane_id() ^ mask)


def lane_pair(row: Row, bit: int, alike: int = 0) -> tuple[Row, Row]:
    """The rows of the two lanes that differ in `bit`, in either order.

    Lanes that differ only in the bits of `alike` hold the same row.
    """
    ops = tracer().ops
    if (op := f"lane_pair_{bit}") in ops:
        pairs = [[emit(op, word) for word in _words(value)] for value in row]
        low, high = (
            tuple(_from_words([x[side] for x in p], v) for p, v in zip(pairs, row, strict=True))
            for side in (0, 1)
        )
        return low, high
    masks = (int(name.removeprefix("lane_xor_")) for name in ops if name.startswith("lane_xor_"))
    return row, from_lane_xor(row, next((mask for mask in masks if mask & ~alike == bit), bit))


def reduce_lanes(row: Row, combine: CombineRows, mask: int, alike: int) -> Row:
    """Combines the rows of the lanes that differ in the bits of `mask`, for all of them."""
    ops, lanes = tracer().ops, tracer().target.wave_size
    while mask:
        bit = mask & -mask
        has_runs = "lane_rotate" in ops and 4 * bit >= lanes and ~alike & bit - 1 == 0
        if has_runs and (mask != bit or f"lane_pair_{bit}" not in ops):
            return _reduce_runs(row, combine, mask, alike)
        row = combine(*lane_pair(row, bit, alike))
        mask, alike = mask ^ bit, alike | bit
    return row


def _reduce_runs(row: Row, combine: CombineRows, mask: int, alike: int) -> Row:
    """`reduce_lanes` where each quarter or half of the wave already agrees."""
    run, half = mask & -mask, tracer().target.wave_size // 2
    row = combine(row, _moved(row, "lane_rotate"))  # The last lane of each run now has two runs.
    if mask != run:
        return from_lane(combine(row, _moved(row, f"lane_last_{half}")), 2 * half - 1)
    if (mask | alike) & half:
        return from_lane(row, run - 1)
    return choose(lane_id() < half, from_lane(row, run - 1), from_lane(row, half + run - 1))


def scan_lanes(row: Row, combine: CombineRows, bits: Sequence[int], reverse: bool) -> Row:
    """The inclusive scan over the lanes that these bits count through, the lowest first."""
    ops, lane = tracer().ops, lane_id()
    is_in_order = not reverse and list(bits) == [1 << at for at in range(len(bits))]
    below = 0
    for bit in bits:
        if is_in_order and f"lane_up_{bit}" in ops:  # Hillis and Steele's steps, within a row
            has_earlier = lane & min(sum(bits), _ROW_LANES - 1) >= bit
            earlier = _moved(row, f"lane_up_{bit}")
        else:  # Sklansky's: the later half of a group takes the total of the earlier half
            has_earlier = lane & bit == (0 if reverse else bit)
            if is_in_order and f"lane_last_{bit}" in ops:
                earlier = _moved(row, f"lane_last_{bit}")
            else:
                earlier = from_lane(row, lane & ~below | bit if reverse else lane & ~bit | below)
        row, below = choose(has_earlier, combine(earlier, row), row), below | bit
    return row
