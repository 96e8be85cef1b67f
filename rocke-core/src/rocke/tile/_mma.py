"""Matrix products of tiles over named axes, on the target's matrix instructions."""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from attrs import field, frozen

from rocke._errors import SpecError
from rocke.ir import Vector, i32
from rocke.ir._types import parse_type
from rocke.lang import Value, compute, current_target, emit, vector, wave_id
from rocke.lang._tracer import fail, tracer
from rocke.layout import Layout, Point, span, steps
from rocke.target import MmaAtom, SharedMmaAtom, TensorCopyAtom
from rocke.tile._addressing import MAX_ACCESS_BYTES, linear, require_workgroup
from rocke.tile._banks import panels
from rocke.tile._lanes import Completion, with_neighbouring_sums
from rocke.tile._pacing import Deferred, Pace, Part
from rocke.tile._pipeline import Stream
from rocke.tile._shared import SharedTile
from rocke.tile._tile import Tile
from rocke.tile._view import TensorView

_Operand = Tile | SharedTile | Deferred
_Decode = Callable[[Value], Value]

_Fragment = Callable[[Point], tuple[Value, dict[str, int]]]
"""For the instruction at a corner of this team's work, an operand and its attributes."""


@frozen(eq=False)
class _Held:
    """An instruction's operand in registers, and the pieces of work that it takes to get there."""

    value: Part
    parts: Sequence[Part]


@frozen(eq=False)
class Product:
    """Sums that are under way. Ask once for the `result()`, in the region that started them."""

    result: Callable[[], Tile]


@frozen
class Mma:
    """How a workgroup computes one product: the layouts of its operands and of its sum.

    Attributes:
        shape: The extents of the product's three axes.
        waves: Into how many parts the waves divide each axis. Where they divide `over`, the sum
            keeps that axis, with one partial sum for each part.
        over: The axis that is summed over.
        along: The axis along which a thread's sums are neighbours.
        terms: The layout of an operand that is already in registers, such as another product's
            sums. The terms are then taken in an order that lets it stay there.
        in_turn: Up to this many atoms take the elements along `along` in turn. A thread then holds
            as many neighbours of that operand, and can load them from a tensor as one vector.
    """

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

    def stream(self, view: TensorView) -> Stream:
        """For a pipeline to bring this operand, which has the summed axis and one other."""
        axis = next((axis for axis in view.extents if axis != self.over), self.over)
        return Stream(view, self._operand_shape(axis), self.reader(axis))

    def reader(self, axis: str) -> Layout | None:
        """`operand(axis)`, or None where the instruction reads shared memory itself."""
        return self.operand(axis) if isinstance(self.atom, MmaAtom) else None

    def operand(self, axis: str) -> Layout:
        """The layout in registers of the operand that has `axis` and the summed axis."""
        shape, over = self._operand_shape(axis), self.over
        if axis == self._names["m"]:
            atom = self.atom.a.renamed(self._names)
        elif isinstance(self.atom, MmaAtom):
            atom = self.atom.b.renamed(self._names)
        else:
            raise SpecError(f"{self.atom.op} reads the operand with {axis!r} from shared memory")

        # The order of a sum is free, as long as both operands agree. So several atoms take their
        # terms in turn, and a thread's terms for all of them are neighbours: one wide read.
        in_registers = sorted(basis[over] for basis in atom.register if over in basis)
        in_lanes = sorted(basis[over] for basis in atom.lane if over in basis)
        bits = [basis[over] for basis in steps(over, 1, self._part(over))]
        if not isinstance(self.atom, MmaAtom):
            for_lanes = in_lanes
        elif self.terms:
            # What more lanes hold than the atom spreads its terms over, they tell each other.
            held = sorted(basis[over] for basis in self.terms.lane if over in basis)
            for_lanes = held[: len(in_lanes)]
        else:
            longest = (MAX_ACCESS_BYTES // self.atom.dtype.bytes).bit_length() - 1
            first = max(len(in_registers), min(longest, len(bits) - len(in_lanes)))
            for_lanes = bits[first : first + len(in_lanes)]
        if len(for_lanes) != len(in_lanes):
            raise SpecError(f"the lanes of {self.atom.op} cannot take the terms as they are held")
        for_registers = [bit for bit in bits if bit not in for_lanes]
        places = dict(
            zip([0, *in_lanes, *in_registers], [0, *for_lanes, *for_registers], strict=False)
        )

        def moved(basis: Point) -> Point:
            return Point(**{**basis, over: places[basis[over]]})

        register = (
            *map(moved, atom.register),
            *(Point(**{over: bit}) for bit in for_registers[len(in_registers) :]),
            *steps(axis, self._atom_shape[axis], self._part(axis)),
        )
        waves = (*atom.wave, *self._team_bases(axis, over))
        return self._dealt(shape, register, map(moved, atom.lane), waves)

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

    def zeros(self) -> Tile:
        width = len(self.atom.acc.elements) if isinstance(self.atom, MmaAtom) else 1
        return Tile.full(self.sums, 0, self.atom.acc_dtype, width)

    def contract(self, a: _Operand, b: _Operand, plus: Tile | None = None) -> Tile:
        """`plus` and the sum over `over` of `a * b`. A shared operand is read as it is needed."""
        return self.start(a, b, plus).result()

    def start(
        self,
        a: _Operand,
        b: _Operand,
        plus: Tile | None = None,
        *,
        decode: _Decode | None = None,
        paced: bool = False,
    ) -> Product:
        """`contract`, for other work to overlap. Shared operands stay held until its result.

        `decode` takes vectors of a `b` that is stored in another type to the atom's, as they are
        needed. If `paced`, operands are read or computed a little ahead, evenly between the
        instructions, and the compiler is held to that order.
        """
        layout, sums = self.sums, self.zeros() if plus is None else plus
        require_workgroup(layout)
        if sums.layout != layout or sums.dtype != self.atom.acc_dtype:
            fail("the sum is not in this product's layout and type; start from its zeros()")
        can_decode = decode and isinstance(self.atom, MmaAtom)
        if a.dtype != self.atom.dtype or (b.dtype != self.atom.dtype and not can_decode):
            fail(f"{self.atom.op} multiplies {self.atom.dtype}, not {a.dtype} and {b.dtype}")
        if self._names["m"] not in a.layout.shape:
            a, b = b, a
        width = len(self.atom.acc.elements)
        starts = range(0, len(layout.elements), width)
        registers = {layout.elements[at]: range(at, at + width) for at in starts}
        if isinstance(self.atom, MmaAtom):
            chunks = self._in_registers(self.atom, a, b, sums, registers, decode, paced)
            result = Tile(layout, chunks)
            return Product(lambda: result)
        return self._in_shared_memory(self.atom, a, b, sums, registers, adds=plus is not None)

    @property
    def instructions(self) -> int:
        """How many a wave executes for one product."""
        extents = self._atom_shape.items()
        return math.prod(self.shape[axis] // self._teams(axis) // size for axis, size in extents)

    def _in_registers(
        self,
        atom: MmaAtom,
        a: _Operand,
        b: _Operand,
        plus: Tile,
        registers: Mapping[Point, range],
        decode: _Decode | None,
        paced: bool,
    ) -> tuple[Value, ...]:
        m, n = self._names["m"], self._names["n"]
        first, second = self._fragments(a, m, atom.a, decode), self._fragments(b, n, atom.b, decode)
        declared = tracer().ops.get(atom.op) or fail(f"this target lacks {atom.op}")
        types = [parse_type(pattern) for pattern in declared.operands.values()]
        sums = {origin: plus.registers(indices) for origin, indices in registers.items()}
        origins = [origin for _ in first for origin in sums]
        pairs = [(first[at][o[m]], second[at][o[n]]) for at in first for o in sums]
        pace = Pace([[x.parts for x in side] for side in zip(*pairs, strict=True)] if paced else [])
        for number, (origin, (x, y)) in enumerate(zip(origins, pairs, strict=True)):
            pace.after(number - 1)
            operands = map(Value.bitcast, (x.value(), y.value(), sums[origin]), types)
            sums[origin] = compute(atom.op, *operands).bitcast(sums[origin].type)
        return tuple(sums.values())

    def _fragments(
        self, tile: _Operand, axis: str, fragment: Layout, decode: _Decode | None = None
    ) -> dict[int, dict[int, _Held]]:
        """What one instruction takes, by its origin along the summed axis and along `axis`."""
        layout = self.operand(axis)
        whole = Completion(layout, layout if isinstance(tile, SharedTile) else tile.layout)
        own = tile.read(whole.part).registers if isinstance(tile, Tile) else tile.reader(whole.part)

        def decoded(indices: range) -> Value:
            stored = whole.registers(own, indices)
            return decode(stored) if decode and tile.dtype != self.atom.dtype else stored

        width = len(fragment.elements)
        fragments: dict[int, dict[int, _Held]] = defaultdict(dict)
        for start in range(0, len(layout.elements), width):
            origin, indices = layout.elements[start], range(start, start + width)
            value = functools.cache(functools.partial(decoded, indices))
            parts: list[Part] = [value]
            if isinstance(tile, Deferred):
                parts = tile.parts(whole.part, whole.own(indices)) + parts * whole.is_needed
            fragments[origin[self.over]][origin[axis]] = _Held(value, parts)
        return fragments

    def _in_shared_memory(
        self,
        atom: SharedMmaAtom,
        a: _Operand,
        b: _Operand,
        plus: Tile,
        registers: Mapping[Point, range],
        adds: bool,
    ) -> Product:
        m, n = self._names["m"], self._names["n"]
        extent, part = self.shape[self.over], self._part(self.over)
        depths = [at for at in range(0, extent, atom.shape[2]) if at % span(extent) < part]
        second = self._panels(b, n, "b")
        first: _Fragment
        if isinstance(a, SharedTile) and a.for_atoms:
            op, first = atom.op, self._panels(a, m, "a")
        else:
            # These are all in registers before the first instruction starts.
            words = Vector(i32, len(atom.a.elements) * atom.dtype.bits // 32)
            held = {
                (depth, row): fragment.value().bitcast(words)
                for depth, rows in self._fragments(a, m, atom.a).items()
                for row, fragment in rows.items()
            }
            op, first = atom.op_from_registers, lambda at: (held[at[self.over], at[m]], {})

        sums = {
            origin: emit(atom.begin, *(plus.registers([index])[0] for index in indices))
            for origin, indices in registers.items()
        }
        for depth in depths:
            for origin, total in sums.items():
                corner = Point(**{**origin, self.over: depth})
                (x, of_x), (y, of_y) = first(corner), second(corner)
                attributes = {**of_x, **of_y, "accumulate": int(adds or depth > 0)}
                sums[origin] = emit(op, x, y, *total, type=None, **attributes)
        token = compute(atom.commit)

        def finish() -> Tile:
            for operand in (a, b):
                if isinstance(operand, SharedTile):
                    operand.require_held()
            tracer().spend(token.ssa, "product")
            emit("wait", token)
            items = (item for total in sums.values() for item in emit(atom.end, *total))
            return Tile(plus.layout, tuple(vector([item]) for item in items))

        return Product(finish)

    def require_panels(
        self, shape: Mapping[str, int], fastest: str, engine: TensorCopyAtom
    ) -> Layout:
        """An operand in shared memory. Raises `SpecError` unless each atom's part lies evenly."""
        (axis,) = shape.keys() - {self.over}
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

    def _panels(self, tile: _Operand, axis: str, name: str) -> _Fragment:
        engine, shape = current_target().tensor_copy, self._operand_shape(axis)
        fastest = next(iter(tile.layout.offset[0]), "") if tile.layout.offset else ""
        if not (
            isinstance(tile, SharedTile)
            and tile.for_atoms
            and engine
            and tile.layout.shape == shape
            and tile.layout == self.require_panels(tile.layout.shape, fastest, engine)
        ):
            fail(f"{self.atom.op} reads only shared tiles that were brought for it")
        layout, size = tile.layout, tile.dtype.bytes
        teams = [Point()] * len(self.atom.acc.wave) + self._team_bases(axis, self.over)
        base = tile.address + linear(wave_id(), list(map(layout.offset_of, teams))) * size
        (other,) = shape.keys() - {fastest}
        attributes = {
            f"{name}_panel": span(shape[other]) * engine.row_bytes,
            f"{name}_transposed": int(fastest != self.over),
        }
        return lambda at: (base, {**attributes, f"{name}_offset": layout.offset_of(at) * size})
