"""Spreads the work that a product's operands need evenly between its matrix instructions.

A wave issues in order. Left alone, the compiler reads each operand just before its use, so that
the matrix unit waits for it, and computes a whole tile before the product, so that the unit idles.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from attrs import frozen

from rocke.ir import Scalar
from rocke.lang import Value, schedule_fence
from rocke.lang._tracer import fail
from rocke.layout import Layout
from rocke.tile._tile import gather

Part = Callable[[], Value]
"""It computes a vector when it is first called, and then remembers it."""


@frozen(eq=False)
class Deferred:
    """A `Tile` whose chunks, of `width` registers, are computed only as a product needs them."""

    layout: Layout
    dtype: Scalar
    width: int
    chunks: Sequence[Part]

    def reader(self, layout: Layout) -> Callable[[Sequence[int]], Value]:
        """As `SharedTile.reader`, for a layout that gives each thread the elements that it has."""
        if (layout.lane, layout.wave) != (self.layout.lane, self.layout.wave):
            fail("other threads hold this deferred tile; pass its layout to the product as `terms`")

        def registers(indices: Sequence[int]) -> Value:
            places = self._places(layout, indices)
            needed = list(dict.fromkeys(chunk for chunk, _ in places))
            positions = [needed.index(chunk) * self.width + at for chunk, at in places]
            return gather([self.chunks[chunk]() for chunk in needed], positions)

        return registers

    def parts(self, layout: Layout, indices: Sequence[int]) -> list[Part]:
        return [self.chunks[chunk] for chunk, _ in self._places(layout, indices)]

    def _places(self, layout: Layout, indices: Sequence[int]) -> list[tuple[int, int]]:
        elements = (layout.elements[index] for index in indices)
        return [divmod(self.layout.elements.index(element), self.width) for element in elements]


class Pace:
    """`operands` has, for each operand and each instruction in order, the parts that it needs.

    A part is at least `least` instructions early. They should outlast a read's latency.
    """

    def __init__(self, operands: Sequence[Sequence[Sequence[Part]]], least: int) -> None:
        self._due: dict[int, list[Part]] = {}
        for needs in operands:
            first_use: dict[Part, int] = {}
            for instruction, parts in enumerate(needs):
                for part in parts:
                    first_use.setdefault(part, instruction)
            even = {part: n * len(needs) // len(first_use) for n, part in enumerate(first_use)}
            lead = max(least, *(at + 1 - first_use[part] for part, at in even.items()))
            for part, at in even.items():
                self._due.setdefault(max(at - lead, -1), []).append(part)

    def after(self, instruction: int) -> None:
        """Compute the parts that are due. Before the first instruction, call it with -1."""
        if instruction in self._due:
            schedule_fence()
            for part in self._due[instruction]:
                part()
            schedule_fence()
