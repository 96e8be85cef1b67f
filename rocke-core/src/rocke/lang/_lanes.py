"""Fixed exchanges between the lanes of a wave. Every lane must take part in each.

Each falls back on `lane_read`. A target declares the cheaper ops that it has, all on i32:

    lane_xor_N(a)          That of lane `own ^ N`. The cheapest are declared first.
    lane_pair_N(a)         Those of lanes `own & ~N` and `own | N`.
    lane_up_N(a)           That of lane `own - N`, if it is in the same row of 16 lanes.
    lane_down_N(a)         That of lane `own + N`, likewise.
    lane_P_of_N(a)         That of lane P in its own group of N lanes.
    lane_last_N(a)         For a lane that has bit N, that of the last lane below without it.
    lane_rotate(a)         That of the next lane. The last lane reads the first.
    lane_rotate_back(a)    That of the lane before. The first lane reads the last.
    lane_broadcast(a)      That of the lane named by the attribute `lane`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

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
    """The rows of the two lanes that differ in `bit`.

    The lower lane's is first if the target has `lane_pair_N` for it, and else the lane's own.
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
    return _from_group(row, 2 * half if (mask | alike) & half else half, run - 1)


def _from_group(row: Row, size: int, place: int) -> Row:
    """The row as the lane at that place in its own group of `size` holds it."""
    ops, lanes = tracer().ops, tracer().target.wave_size
    if size == lanes:
        return from_lane(row, place)
    if (op := f"lane_{place}_of_{size}") in ops:
        return _moved(row, op)
    if 2 * size == lanes and "lane_broadcast" in ops:
        return choose(lane_id() < size, from_lane(row, place), from_lane(row, size + place))
    return from_lane(row, lane_id() & -size | place)


class Scanned(NamedTuple):
    """A scan over a group of lanes. Its first lane has any value as `exclusive`."""

    inclusive: Row
    exclusive: Row
    total: Row


def scan_lanes(row: Row, combine: CombineRows, bits: Sequence[int], reverse: bool) -> Scanned:
    """Scans the lanes that these bits count through, the lowest first."""
    if list(bits) != [1 << at for at in range(len(bits))]:
        return _scan_pairs(row, combine, bits, reverse)
    size, place = 1 << len(bits), ~lane_id() if reverse else lane_id()
    for bit in bits:
        if bit < _ROW_LANES:  # Hillis and Steele's steps, within a row
            has_earlier = place & min(size, _ROW_LANES) - 1 >= bit
            earlier = _from_earlier(row, bit, _ROW_LANES, reverse)
        else:  # Sklansky's: the later half of a group takes the total of the earlier half
            has_earlier, earlier = place & bit != 0, _from_earlier_half(row, bit, reverse)
        row = choose(has_earlier, combine(earlier, row), row)
    total = _from_group(row, size, 0 if reverse else size - 1)
    return Scanned(row, _from_earlier(row, 1, size, reverse), total)


def _from_earlier(row: Row, count: int, size: int, reverse: bool) -> Row:
    """The row of the lane so far before in a scan, if that is in the same group of `size`.

    Where a group is longer than a row of lanes, `count` is 1.
    """
    ops, lane = tracer().ops, lane_id()
    in_row = f"lane_{'down' if reverse else 'up'}_{count}"
    if size <= _ROW_LANES and in_row in ops:
        return _moved(row, in_row)
    if count == 1 and (op := "lane_rotate" if reverse else "lane_rotate_back") in ops:
        return _moved(row, op)
    if size == 2 * _ROW_LANES and in_row in ops and "lane_broadcast" in ops:
        starts_row = (~lane if reverse else lane) & _ROW_LANES - 1 == 0
        return choose(starts_row, _from_earlier_half(row, _ROW_LANES, reverse), _moved(row, in_row))
    return from_lane(row, lane + (count if reverse else -count) & tracer().target.wave_size - 1)


def _from_earlier_half(row: Row, half: int, reverse: bool) -> Row:
    """For the later half of a group in a scan, the row of the lane that ends the earlier half."""
    if not reverse and (op := f"lane_last_{half}") in tracer().ops:
        return _moved(row, op)
    return _from_group(row, 2 * half, half if reverse else half - 1)


def _scan_pairs(row: Row, combine: CombineRows, bits: Sequence[int], reverse: bool) -> Scanned:
    """`scan_lanes` over any bits. The halves of ever larger groups exchange their totals."""
    place, below = ~lane_id() if reverse else lane_id(), 0
    inclusive = exclusive = total = row
    for bit in bits:
        is_later, (first, second) = place & bit != 0, lane_pair(total, bit, below)
        if f"lane_pair_{bit}" in tracer().ops:
            earlier, later = (second, first) if reverse else (first, second)
            before = earlier
        else:
            earlier, later = choose(is_later, second, first), choose(is_later, first, second)
            before = second
        inclusive = choose(is_later, combine(before, inclusive), inclusive)
        carried = choose(is_later, combine(before, exclusive), exclusive)
        exclusive = choose(place & below == 0, before, carried) if below else before
        total, below = combine(earlier, later), below | bit
    return Scanned(inclusive, exclusive, total)
