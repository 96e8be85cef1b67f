"""Where the operands and the sums of a matrix product lie, given its atom and its waves."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping

from attrs import evolve, field, frozen

from rocke._errors import SpecError
from rocke.layout import Layout, Point, span, steps
from rocke.target import MmaAtom, ScaledMmaAtom, SharedMmaAtom, TensorCopyAtom
from rocke.tile._addressing import MAX_ACCESS_BYTES
from rocke.tile._banks import panels
from rocke.tile._lanes import with_neighbouring_sums
from rocke.tile._pipeline._simple import Stream
from rocke.tile._view import TensorView


def _reordered(bases: Iterable[Point], axis: str, order: Mapping[int, int]) -> tuple[Point, ...]:
    """With each bit along `axis` that `order` has moved to where it says."""

    def moved(at: int) -> int:
        return at + sum(new - old for old, new in order.items() if at & old)

    return tuple(Point(**{**basis, axis: moved(basis[axis])}) for basis in bases)


@frozen
class MmaLayouts:
    """The part of `Mma` that needs no kernel. Its fields are described there."""

    atom: MmaAtom | SharedMmaAtom = field(converter=with_neighbouring_sums)
    shape: Mapping[str, int]
    waves: Mapping[str, int]
    over: str
    along: str
    terms: Layout | None = None
    in_turn: int = 1

    def __attrs_post_init__(self) -> None:
        if len(self.shape) != 3 or len({self.over, self.along} & self.shape.keys()) != 2:
            raise SpecError(
                f"a product has three axes, {self.over!r} and {self.along!r} among them; "
                f"found {list(self.shape)}"
            )
        if self.in_turn.bit_count() != 1 or (
            self.in_turn > 1 and not isinstance(self.atom, MmaAtom)
        ):
            raise SpecError(f"{self.atom.op} cannot take elements in turns of {self.in_turn}")
        for axis, extent in self._atom_shape.items():
            waves = self.waves.get(axis, 1)
            if waves < 1 or waves.bit_count() != 1:
                raise SpecError(f"{waves} waves along {axis} is not a power of two")
            if not (teams := self._teams(axis)):
                raise SpecError(f"{self.atom.op} takes more than {waves} waves along {axis}")
            if self.shape[axis] < 1 or self.shape[axis] % (teams * extent):
                raise SpecError(
                    f"a tile of {self.shape[axis]} along {axis} does not divide among {waves} "
                    f"waves in atoms of {extent}; use a multiple of {teams * extent}"
                )
            # A layout's repeats are outermost, so such atoms must cut up a team's whole row.
            across = self._names["m"]
            is_one_row = self.shape[across] == self._teams(across) * self._atom_shape[across]
            if extent != span(extent) and not (teams == 1 and is_one_row):
                raise SpecError(f"{self.atom.op} needs one row of atoms for each team of waves")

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

    def _teams(self, axis: str) -> int:
        """A team is the waves that execute one instruction together: often just one."""
        own = [basis for basis in self.atom.acc.wave for name in basis if self._names[name] == axis]
        return self.waves.get(axis, 1) >> len(own)

    def _part(self, axis: str) -> int:
        """The span that one team covers."""
        return span(self.shape[axis]) // self._teams(axis)

    def _team_bases(self, *keep: str) -> list[Point]:
        axes = reversed(list(self.shape))
        bases = (b for axis in axes for b in steps(axis, self._part(axis), span(self.shape[axis])))
        return [Point(**{axis: basis[axis] for axis in keep}) for basis in bases]

    def _operand_shape(self, axis: str) -> dict[str, int]:
        if axis == self.over or axis not in self.shape:
            raise SpecError(f"no operand has the free axis {axis!r}")
        return {axis: self.shape[axis], self.over: self.shape[self.over]}

    def format(self, axis: str) -> str:
        """What the operand that has `axis` holds, by `dtype_name`. `along` can turn an atom."""
        self._operand_shape(axis)
        return self.atom.formats[axis != self._names["m"]]

    def stream(self, view: TensorView) -> Stream:
        """For a pipeline to bring this operand, which has the summed axis and one other."""
        axis = next((axis for axis in view.extents if axis != self.over), self.over)
        return Stream(view, self._operand_shape(axis), self.reader(axis))

    def reader(self, axis: str) -> Layout | None:
        """`operand(axis)`, or None where the instruction reads shared memory itself."""
        return self.operand(axis) if isinstance(self.atom, MmaAtom) else None

    def operand(self, axis: str) -> Layout:
        """The layout in registers of the operand that has `axis` and the summed axis."""
        shape = self._operand_shape(axis)
        if axis == self._names["m"]:
            atom = self.atom.a.renamed(self._names)
        elif isinstance(self.atom, MmaAtom):
            atom = self.atom.b.renamed(self._names)
        else:
            raise SpecError(f"{self.atom.op} reads the operand with {axis!r} from shared memory")

        return self._repeated(atom, shape, self._order(atom))

    def scales(self, axis: str) -> Layout:
        """For a scaled atom, that of the operand's scales. The summed axis counts their blocks."""
        if not isinstance(atom := self.atom, ScaledMmaAtom):
            raise SpecError(f"{atom.op} takes no scales")
        shape = self._operand_shape(axis) | {self.over: self.shape[self.over] // atom.block}
        own = atom.a_scale if axis == self._names["m"] else atom.b_scale
        blocks = steps(self.over, 1, self._part(self.over) // atom.block)
        order = {basis[self.over]: basis[self.over] for basis in blocks}
        return self._repeated(own.renamed(self._names), shape, order)

    def _order(self, atom: Layout) -> dict[int, int]:
        """For each bit that counts a team's terms as its atoms take them, the operands' own bit.

        The order of a sum is free, as long as both operands agree. So several atoms take their
        terms in turn, and a thread's terms for all of them are neighbours: one wide read.
        """
        over = self.over
        in_registers = sorted(basis[over] for basis in atom.register if over in basis)
        in_lanes = sorted(basis[over] for basis in atom.lane if over in basis)
        bits = [basis[over] for basis in steps(over, 1, self._part(over))]
        if self.terms and not isinstance(self.atom, ScaledMmaAtom):
            # What more lanes hold than the atom spreads its terms over, they tell each other.
            held = sorted(basis[over] for basis in self.terms.lane if over in basis)
            for_lanes = held[: len(in_lanes)]
        elif isinstance(self.atom, SharedMmaAtom | ScaledMmaAtom):
            for_lanes = in_lanes
        else:
            longest = (MAX_ACCESS_BYTES // self.atom.dtype.bytes).bit_length() - 1
            first = max(len(in_registers), min(longest, len(bits) - len(in_lanes)))
            for_lanes = bits[first : first + len(in_lanes)]
        if len(for_lanes) != len(in_lanes):
            raise SpecError(f"the lanes of {self.atom.op} cannot take the terms as they are held")
        taken = [*in_lanes, *(bit for bit in bits if bit not in in_lanes)]
        given = [*for_lanes, *(bit for bit in bits if bit not in for_lanes)]
        return dict(zip(taken, given, strict=True))

    def _repeated(self, atom: Layout, shape: Mapping[str, int], order: Mapping[int, int]) -> Layout:
        """One instruction's part of an operand or of its scales, over the whole tile."""
        over, (axis,) = self.over, shape.keys() - {self.over}
        register = (
            *atom.register,
            *steps(over, atom.shape[over], 1 << len(order)),
            *steps(axis, self._atom_shape[axis], self._part(axis)),
        )
        block = self.shape[over] // shape[over]
        teams = [Point(**{**at, over: at[over] // block}) for at in self._team_bases(axis, over)]
        register, lane = (_reordered(bases, over, order) for bases in (register, atom.lane))
        return self._dealt(shape, register, lane, (*atom.wave, *teams))

    def _dealt(self, shape: Mapping[str, int], *dimensions: Iterable[Point]) -> Layout:
        """The layout of these bases, once the atoms along `along` take their elements in turn."""
        along = self.along
        extent = span(self._atom_shape[along])
        turns = min(self.in_turn, self._part(along) // extent)

        def moved(basis: Point) -> Point:
            group, within = divmod(basis[along], extent * turns)
            turn, own = divmod(within, extent)
            return Point(**{**basis, along: (group * extent + own) * turns + turn})

        register, lane, wave = (tuple(map(moved, bases)) for bases in dimensions)
        return Layout(shape, register, lane, wave)

    @property
    def sums(self) -> Layout:
        """The layout of the result."""
        atom, over = self.atom.acc.renamed(self._names), self.over
        shape = {axis: extent for axis, extent in self.shape.items() if axis != over}
        register = list(atom.register)
        for axis in sorted(shape, key=lambda axis: axis != self.along):
            register += steps(axis, span(self._atom_shape[axis]), self._part(axis))
        teams = self._team_bases(*self.shape)
        teams = [Point(**{**basis, over: basis[over] // self._part(over)}) for basis in teams]
        if self.waves.get(over, 1) > 1:
            shape = {over: self.waves[over], **shape}
        return self._dealt(shape, register, atom.lane, (*atom.wave, *teams))

    @property
    def threads(self) -> int:
        return math.prod(self.waves.values()) << len(self.atom.acc.lane)

    @property
    def instructions(self) -> int:
        """How many a wave executes for one product."""
        extents = self._atom_shape.items()
        return math.prod(self.shape[axis] // self._teams(axis) // size for axis, size in extents)

    def require_panels(
        self, shape: Mapping[str, int], fastest: str, engine: TensorCopyAtom
    ) -> Layout:
        """An operand in shared memory. Raises `SpecError` unless each atom's part lies evenly."""
        (axis,) = shape.keys() - {self.over}
        if fastest == axis and isinstance(self.atom, SharedMmaAtom) and not self.atom.can_transpose:
            raise SpecError(f"{self.atom.op} reads only tiles whose rows run along {self.over}")
        layout, extent = panels(shape, fastest, self.atom.dtype, engine), self._atom_shape[axis]
        width = engine.row_bytes // self.atom.dtype.bytes
        group = width if fastest == axis else engine.period // engine.row_bytes
        stride = width * (span(shape[self.over]) if fastest == axis else group)
        for first in range(0, shape[axis], extent):
            starts = range(first, first + extent, group)
            offsets = [layout.offset_of(Point(**{axis: at})) for at in starts]
            if extent % group or any(b - a != stride for a, b in itertools.pairwise(offsets)):
                raise SpecError(f"{self.atom.op} cannot read a tile of {shape} along {fastest}")
        return layout

    def in_shared_memory(
        self, shape: Mapping[str, int], fastest: str, engine: TensorCopyAtom
    ) -> Layout:
        """How an operand lies for an atom that reads it there.

        That is as `panels` says, but for the order in which `terms` has the atom take its terms.
        """
        plain = self.require_panels(shape, fastest, engine)
        order = self._order(self.atom.a.renamed(self._names))
        return evolve(plain, offset=_reordered(plain.offset, self.over, order))
