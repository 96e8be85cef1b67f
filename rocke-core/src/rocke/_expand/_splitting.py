"""Finds a loop's first steps, in which no edge and no causal mask cuts a tile.

Those run in a loop of their own, where each such comparison is a constant, and no access checks
such an edge.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import NamedTuple

from rocke._expand._plan import Plan
from rocke._expand._streams import name_of
from rocke._trace._nodes import Access, Affine, Coordinates, Loop, Node


class Stretch(NamedTuple):
    """A comparison has one `value` throughout its tile, while `room - step * slope` is positive."""

    value: bool
    room: Affine
    slope: int


def stretches(loop: Loop, plan: Plan) -> dict[Hashable, Stretch]:
    """Those of an innermost loop, if they are worth a second copy of its body.

    A key is a comparison's node; or an access, with one of its tensor's axes or one of its limits.
    """
    inner = [node for node in loop.body.walk() if node in plan.live]
    if loop.proceeds or not loop.operands or any(isinstance(node, Loop) for node in inner):
        return {}
    found: dict[Hashable, Stretch] = {}
    is_worthwhile = False
    for node in inner:
        if node.positive and node.positive.tiles and (own := _stretch(node.positive, loop)):
            found[node], is_worthwhile = own, True
        elif isinstance(node, Access) and node not in plan.mapped:
            load = plan.pipeline.loads[name_of(node)] if node in plan.declared.loops else None
            ahead = load.depth + load.keeps_staged if load else 0
            for key, room in _rooms(node, plan):
                if (own := _stretch(room, loop)) and own.value:
                    found[node, key] = own._replace(room=own.room - ahead * own.slope)
                    is_worthwhile |= bool(load and load.tile_bytes)
    return found if is_worthwhile else {}


def _rooms(access: Access, plan: Plan) -> Iterator[tuple[Hashable, Affine]]:
    """For each of its checks, what is positive if that cuts nothing off."""
    for axis, own in access.ranges.items():
        if axis not in access.unchecked:
            room = Affine.of(plan.graph.parameter(axis)) - Affine.of(access.starts[axis])
            yield axis, room - (access.shape[own] - 1)
    for own, count in access.limits:
        yield count, Affine.of(count) - (access.shape[own] - 1)


def _stretch(positive: Affine, loop: Loop) -> Stretch | None:
    slope = dict(positive.terms).get(loop.counter, 0)
    rest = positive - Affine.of(loop.counter) * slope
    if not all(isinstance(x, Coordinates) or _is_fixed(x, loop) for x, _ in rest.terms):
        return None
    if slope < 0:
        return Stretch(True, rest.least, -slope)
    # What is false only at first is more likely a window's near edge, if the loop starts there.
    is_causal = slope > 0 and loop.starts_at_zero
    return Stretch(False, (rest * -1 + 1).least, slope) if is_causal else None


def _is_fixed(term: Node, loop: Loop) -> bool:
    """Whether it is a scalar that is the same in every step."""
    return not (term.shape or term in loop.results or (term.block and loop in term.block.owners))
