"""Matrix products of tiles over named axes, on the target's matrix instructions."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from attrs import frozen

from rocke._errors import SpecError
from rocke.ir._types import parse_type
from rocke.lang import Value, compute
from rocke.lang._tracer import fail, tracer
from rocke.layout import Layout, Point, span, steps
from rocke.target import MmaAtom
from rocke.tile._addressing import MAX_ACCESS_BYTES, require_workgroup
from rocke.tile._shared import SharedTile
from rocke.tile._tile import Tile


@frozen
class Mma:
    """How a workgroup computes one product: the layouts of its operands and of its sum.

    Attributes:
        shape: The extents of the product's three axes.
        waves: Into how many parts the waves divide each axis. Where they divide `over`, the sum
            keeps that axis, with one partial sum for each part.
        over: The axis that is summed over.
        along: The axis along which a thread's sums are neighbours.
    """

    atom: MmaAtom
    shape: Mapping[str, int]
    waves: Mapping[str, int]
    over: str
    along: str

    def __attrs_post_init__(self) -> None:
        if len(self.shape) != 3 or len({self.over, self.along} & self.shape.keys()) != 2:
            raise SpecError(
                f"a product has three axes, {self.over!r} and {self.along!r} among them; "
                f"found {list(self.shape)}"
            )
        for axis, extent in self._atom_shape.items():
            waves = self.waves.get(axis, 1)
            if waves < 1 or waves.bit_count() != 1:
                raise SpecError(f"{waves} waves along {axis} is not a power of two")
            if self.shape[axis] < 1 or self.shape[axis] % (waves * extent):
                raise SpecError(
                    f"a tile of {self.shape[axis]} along {axis} is not a multiple of "
                    f"{waves} waves x an atom of {extent}; use a multiple of {waves * extent}"
                )

    @property
    def _names(self) -> dict[str, str]:
        """What the product calls the atom's axes."""
        (across,) = self.shape.keys() - {self.over, self.along}
        first, second = ("m", "n") if self.atom.acc.register[0]["m"] else ("n", "m")
        return {first: self.along, second: across, "k": self.over}

    @property
    def _atom_shape(self) -> dict[str, int]:
        names = self._names
        return {names[axis]: extent for axis, extent in zip("mnk", self.atom.shape, strict=True)}

    def _part(self, axis: str) -> int:
        """The span that one wave covers."""
        return span(self.shape[axis]) // self.waves.get(axis, 1)

    def _wave_bases(self) -> list[Point]:
        axes = reversed(list(self.shape))
        return [b for axis in axes for b in steps(axis, self._part(axis), span(self.shape[axis]))]

    def operand(self, axis: str) -> Layout:
        """The layout of the operand that has `axis` and the summed axis."""
        names, over, depth = self._names, self.over, self.atom.shape[2]
        if axis not in (names["m"], names["n"]):
            raise SpecError(f"no operand has the free axis {axis!r}")
        atom = (self.atom.a if axis == names["m"] else self.atom.b).renamed(names)

        # The order of a sum is free, as long as both operands agree. So several atoms take their
        # terms in turn, and a thread's terms for all of them are neighbours: one wide read.
        held = 1 << len(atom.register)
        longest = MAX_ACCESS_BYTES // self.atom.dtype.bytes
        group = max(1, min(longest // held, self._part(over) // depth))

        def moved(basis: Point) -> Point:
            return Point(**{**basis, over: basis[over] * (group if basis[over] >= held else 1)})

        register = (
            *map(moved, atom.register),
            *steps(over, held, held * group),
            *steps(over, depth * group, self._part(over)),
            *steps(axis, self._atom_shape[axis], self._part(axis)),
        )
        waves = [Point(**{axis: b[axis], over: b[over]}) for b in self._wave_bases()]
        shape = {axis: self.shape[axis], over: self.shape[over]}
        return Layout(shape, register, map(moved, atom.lane), waves)

    @property
    def sums(self) -> Layout:
        """The layout of the result."""
        atom, over = self.atom.acc.renamed(self._names), self.over
        shape = {axis: extent for axis, extent in self.shape.items() if axis != over}
        register = list(atom.register)
        for axis in sorted(shape, key=lambda axis: axis != self.along):
            register += steps(axis, self._atom_shape[axis], self._part(axis))
        waves = [Point(**{**b, over: b[over] // self._part(over)}) for b in self._wave_bases()]
        if self.waves.get(over, 1) > 1:
            shape = {over: self.waves[over], **shape}
        return Layout(shape, register, atom.lane, waves)

    @property
    def threads(self) -> int:
        return math.prod(self.waves.values()) << len(self.atom.acc.lane)

    def zeros(self) -> Tile:
        return Tile.full(self.sums, 0, self.atom.acc_dtype, len(self.atom.acc.elements))

    def contract(self, a: Tile | SharedTile, b: Tile | SharedTile, plus: Tile) -> Tile:
        """`plus` and the sum over `over` of `a * b`. A shared operand is read as it is needed."""
        names, layout = self._names, self.sums
        require_workgroup(layout)
        if plus.layout != layout or plus.dtype != self.atom.acc_dtype:
            fail("the sum is not in this product's layout and type; start from its zeros()")
        if names["m"] not in a.layout.shape:
            a, b = b, a
        first, second = self._fragments(a, names["m"]), self._fragments(b, names["n"])
        declared = tracer().ops.get(self.atom.op) or fail(f"this target lacks {self.atom.op}")
        types = [parse_type(pattern) for pattern in declared.operands.values()]

        width = len(self.atom.acc.elements)
        starts = range(0, len(layout.elements), width)
        sums = {layout.elements[at]: plus.registers(range(at, at + width)) for at in starts}
        for depth in first:
            for origin, total in sums.items():
                operands = first[depth][origin[names["m"]]](), second[depth][origin[names["n"]]]()
                cast = map(Value.bitcast, (*operands, total), types)
                sums[origin] = compute(self.atom.op, *cast).bitcast(total.type)
        return Tile(layout, tuple(sums.values()))

    def _fragments(
        self, tile: Tile | SharedTile, axis: str
    ) -> dict[int, dict[int, Callable[[], Value]]]:
        """What one instruction takes, by its origin along the summed axis and along `axis`."""
        layout = self.operand(axis)
        if tile.dtype != self.atom.dtype:
            fail(f"{self.atom.op} multiplies {self.atom.dtype}, not {tile.dtype}; use .to()")
        registers: Callable[[Sequence[int]], Value]
        if not isinstance(tile, Tile):
            registers = tile.reader(layout)
        elif tile.layout == layout:
            registers = tile.registers
        else:
            fail(f"this operand is not in the layout operand({axis!r}); use relayout()")

        width = len(self.atom.a.elements)
        fragments: dict[int, dict[int, Callable[[], Value]]] = defaultdict(dict)
        for start in range(0, len(layout.elements), width):
            origin = layout.elements[start]
            fetch = functools.partial(registers, range(start, start + width))
            fragments[origin[self.over]][origin[axis]] = functools.cache(fetch)
        return fragments
