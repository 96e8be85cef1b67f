"""Where each step's tile lies, and in which order the steps come.

A *place* counts the steps in the order in which they run. It is the step's own number unless the
last step comes first, or the steps come twice.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

from attrs import evolve, frozen

from rocke.ir import i32
from rocke.lang import Value, ceil_div, maximum, minimum, uniform, where
from rocke.lang._tracer import fail
from rocke.tile._pipeline._load import Load
from rocke.tile._tile import Tile
from rocke.tile._view import MappedView, TensorView, narrow, wide

Found = TensorView | MappedView | Tile
"""A step's view. For TMA its place in the map is enough, and for registers its tile will do."""


@frozen
class Source:
    """A source that is safe to ask for any step, even one past the last, so none is clamped.

    Attributes:
        at: From an i32 step, its view.
        later: Likewise, for a step that is not the first to run. It may leave out a mask that only
            the first needs.
    """

    at: Callable[[Value], Found]
    later: Callable[[Value], Found] | None = None


AnySource = TensorView | Source | Callable[[Value], Found]


class Place(NamedTuple):
    """The place `at + plus`, and what is known of it while building.

    Attributes:
        is_close: The views of `at` and of this place are within the promise of `near`.
    """

    at: Value
    plus: int = 0
    is_later: bool = False
    exists: bool = False
    is_close: bool = False


class Steps:
    """The steps of one loop, with the arguments of `Pipe.open`.

    Attributes:
        count: How many there are.
        first_pass: If they may come twice, the steps of the first pass: `count` or 0. It is None
            once that pass is over.
    """

    def __init__(
        self,
        loads: Mapping[str, Load],
        sources: Mapping[str, AnySource],
        count: Value | int | None,
        over: str | None,
        last_first: bool,
        twice: Value | None,
    ) -> None:
        self._loads, self._sources, self._over = loads, sources, over
        self._is_last_first, self._may_repeat = last_first, twice is not None
        self.count = self._count() if count is None else narrow(count)
        self.first_pass = None if twice is None else uniform(where(twice, self.count, 0))

    def _count(self) -> Value:
        over = self._over or fail("say how many `steps` there are, or which axis they go `over`")
        views = {x: view for x, view in self._sources.items() if isinstance(view, TensorView)}
        sizes = [
            (view.extents.get(over), self._loads[x].shape.get(over)) for x, view in views.items()
        ]
        if not sizes or sizes[0][0] is None or not all(depth for _, depth in sizes):
            fail(f"the streams need an extent along {over!r}, and tiles that have that axis")
        known = {-(-n // depth) for n, depth in sizes if depth and isinstance(n, int)}
        if len(known) > 1:
            fail(f"along {over!r}, the streams' counts of steps differ: {sorted(known)}")
        return uniform(ceil_div(maximum(wide(sizes[0][0]), 0), sizes[0][1] or 1).to(i32))

    def number(self, place: Value, *, is_later: bool = False) -> Value:
        """The step that runs at a place."""
        if not self._is_last_first:
            return place
        return place - 1 if is_later else where(place == 0, self._last, place - 1)

    @property
    def _last(self) -> Value:
        return maximum(self.count - 1, 0)

    def find(self, name: str, place: Place, part: int = 0) -> Found:
        """One slice of a load's tile. Past the last step, a view is empty."""
        if self._may_repeat:
            place = place._replace(is_later=False)
        at = place.at + place.plus if place.plus else place.at
        if self.first_pass is not None:
            at -= where(at < self.first_pass, 0, self.first_pass)
        load, source = self._loads[name], self._sources[name]
        step = self.number(at, is_later=place.is_later)
        if isinstance(source, TensorView):
            found: Found = self._along(load, source, step, place)
        elif isinstance(source, Source):
            found = (source.later if source.later and place.is_later else source.at)(step)
        else:
            found = source(step if place.exists else minimum(step, self._last))
        if not isinstance(found, Found) or (isinstance(found, Tile) and load.route != "registers"):
            fail(f"the source of {name!r} gave {found!r:.40}; a {load.route} load needs a view")

        further = {load.fastest: part * load.shape[load.fastest]} if load.shape else {}
        if isinstance(found, TensorView):
            if found.dtype != load.dtype:
                fail(f"the load {name!r} is of {load.dtype}, but its view is of {found.dtype}")
            found = found if place.exists else found.when(at < self.count)
            return found.at(**further) if part else found
        return found.moved(further) if part and isinstance(found, MappedView) else found

    def _along(self, load: Load, view: TensorView, step: Value, place: Place) -> TensorView:
        """A view's tile of that step. With no axis to go over, it is the one at the origin."""
        if not (over := self._over):
            return view
        depth = load.shape.get(over) or fail(f"the tile {dict(load.shape)} has no axis {over!r}")
        if not (self._is_last_first and place.is_later):
            return view.at(**{over: wide(step) * depth})
        view = view.unchecked(over)
        if not (place.is_close and view.near):
            return view.at(**{over: wide(step) * depth})
        # The steps of an unrolled loop share one 64-bit address.
        view = view.at(**{over: wide(place.at - 1) * depth})
        skipped = wide(view.strides[over]) * (place.plus * depth * view.dtype.bytes)
        return evolve(view, skipped=skipped + wide(view.skipped))
