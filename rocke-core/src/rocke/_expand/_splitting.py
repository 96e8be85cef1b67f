"""Finds a loop's first steps, in which no edge and no causal mask cuts a tile.

Those run in a loop of their own, with each such comparison replaced by its known value.
"""

from __future__ import annotations

from collections.abc import Set
from typing import NamedTuple

from rocke._trace._nodes import Affine, Coordinates, Loop, Node


class Stretch(NamedTuple):
    """A comparison has one `value` throughout its tile, while `room - step * slope` is positive."""

    value: bool
    room: Affine
    slope: int


def stretches(loop: Loop, live: Set[Node]) -> dict[Node, Stretch]:
    """Those of an innermost loop's comparisons."""
    inner = [node for node in loop.body.walk() if node in live]
    if loop.proceeds or not loop.operands or any(isinstance(node, Loop) for node in inner):
        return {}
    found = {}
    for node in inner:
        if not (form := node.positive) or not form.tiles:
            continue
        slope = dict(form.terms).get(loop.counter, 0)
        rest = form - Affine.of(loop.counter) * slope
        if not all(isinstance(x, Coordinates) or _is_fixed(x, loop) for x, _ in rest.terms):
            continue
        # What is false only at first is more likely a window's near edge, if the loop starts there.
        if slope < 0:
            found[node] = Stretch(True, rest.least, -slope)
        elif slope > 0 and loop.starts_at_zero:
            found[node] = Stretch(False, (rest * -1 + 1).least, slope)
    return found


def _is_fixed(term: Node, loop: Loop) -> bool:
    """Whether it is a scalar that is the same in every step."""
    return not (term.shape or term in loop.results or (term.block and loop in term.block.owners))
