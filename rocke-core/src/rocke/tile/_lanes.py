"""Absorbs two habits of some matrix instructions' lane maps.

The lanes of one may take the rows of a sum in turn. And one may want the same operand in several
lanes, each of which has only a part of it from an earlier product.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence

from attrs import evolve

from rocke.lang import Value, lane_id, read_lane
from rocke.layout import Layout, Point
from rocke.target import MmaAtom, SharedMmaAtom
from rocke.tile._tile import gather


@functools.lru_cache(maxsize=64)
def _renumbered(acc: Layout, operand: Layout, axis: str) -> tuple[Layout, Layout]:
    order = [basis[axis] for basis in acc.register + acc.lane if axis in basis]
    numbers = {0: 0} | {old: 1 << bit for bit, old in enumerate(order)}

    def moved(bases: Iterable[Point]) -> list[Point]:
        return [Point(**{**basis, axis: numbers[basis[axis]]}) for basis in bases]

    sums, terms = (
        evolve(x, register=moved(x.register), lane=moved(x.lane)) for x in (acc, operand)
    )
    return sums, terms


def with_neighbouring_sums(atom: MmaAtom | SharedMmaAtom) -> MmaAtom | SharedMmaAtom:
    """The same instruction, with its rows numbered so that a thread's sums are neighbours."""
    if not isinstance(atom, MmaAtom) or 1 in atom.acc.register[0].values():
        return atom
    if "m" in atom.acc.register[0]:
        acc, a = _renumbered(atom.acc, atom.a, "m")
        return evolve(atom, acc=acc, a=a)
    acc, b = _renumbered(atom.acc, atom.b, "n")
    return evolve(atom, acc=acc, b=b)


class Completion:
    """Gives each lane a `whole` layout, where lanes that are to agree have `held` different parts.

    Attributes:
        part: The layout of what each lane can give.
    """

    def __init__(self, whole: Layout, held: Layout) -> None:
        pairs = enumerate(zip(whole.lane, held.lane, strict=False))
        self._bases = {bit: has for bit, (to, has) in pairs if not to and has in whole.register}
        self._whole, self.is_needed = whole, bool(self._bases)
        register = [basis for basis in whole.register if basis not in self._bases.values()]
        lane = [self._bases.get(bit, basis) for bit, basis in enumerate(whole.lane)]
        self.part = evolve(whole, register=register, lane=lane) if self.is_needed else whole

    def _source(self, index: int) -> tuple[int, int]:
        """Of a register of the whole: the bits of the lane that has it, and its register there."""
        lane, element = 0, self._whole.elements[index]
        for bit, basis in self._bases.items():
            if index >> self._whole.register.index(basis) & 1:
                lane, element = lane | 1 << bit, element ^ basis
        return lane, self.part.elements.index(element)

    def own(self, indices: Sequence[int]) -> Sequence[int]:
        """The registers of the part that these of the whole come from."""
        return sorted({self._source(index)[1] for index in indices}) if self.is_needed else indices

    def registers(self, part: Callable[[Sequence[int]], Value], indices: Sequence[int]) -> Value:
        value = part(own := self.own(indices))
        if not self.is_needed:
            return value
        sources = list(map(self._source, indices))
        lanes = sorted({lane for lane, _ in sources})
        first = lane_id() & ~sum(1 << bit for bit in self._bases)
        places = [lanes.index(lane) * len(own) + own.index(at) for lane, at in sources]
        return gather([read_lane(value, first | lane) for lane in lanes], places)
