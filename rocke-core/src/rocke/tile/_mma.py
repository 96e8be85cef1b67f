"""Matrix products of tiles over named axes, on the target's matrix instructions."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from attrs import frozen

from rocke.ir import Vector, f32, i32
from rocke.ir._types import parse_type
from rocke.lang import Value, compute, current_target, emit, vector, wave_id
from rocke.lang._tracer import fail, tracer
from rocke.layout import Layout, Point, span
from rocke.target import MmaAtom, ScaledMmaAtom, SharedMmaAtom
from rocke.tile._addressing import linear, require_workgroup
from rocke.tile._lanes import Completion
from rocke.tile._mma_layouts import MmaLayouts
from rocke.tile._pacing import Deferred, Pace, Part
from rocke.tile._shared import SharedTile
from rocke.tile._tile import Tile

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
class Mma(MmaLayouts):
    """How a workgroup computes one product: the layouts of its operands and of its sum.

    Attributes:
        shape: The extents of the product's three axes.
        waves: Into how many parts the waves divide each axis. Where they divide `over`, the sum
            keeps that axis, with one partial sum for each part.
        over: The axis that is summed over.
        along: The axis along which a thread's sums are neighbours.
        terms: The layout of an operand that is already in registers, such as another product's
            sums. The terms are then taken in an order that lets it stay there. An atom that reads
            the other operand from shared memory may then need it as `in_shared_memory` says.
        in_turn: Up to this many atoms take the elements along `along` in turn. A thread then holds
            as many neighbours of that operand, and can load them from a tensor as one vector.
    """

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
        scales: Sequence[Tile] = (),
    ) -> Product:
        """`contract`, for other work to overlap. Shared operands stay held until its result.

        `decode` takes vectors of a `b` that is stored in another type to the atom's, as they are
        needed. If `paced`, operands are read or computed a little ahead, evenly between the
        instructions, and the compiler is held to that order. A scaled atom needs the `scales` of
        both operands.
        """
        layout, sums = self.sums, self.zeros() if plus is None else plus
        if sums.layout != layout or sums.dtype != self.atom.acc_dtype:
            fail("the sum is not in this product's layout and type; start from its zeros()")
        if len(scales) != (count := 2 * isinstance(self.atom, ScaledMmaAtom)):
            fail(f"{self.atom.op} takes {count} tiles of scales, not {len(scales)}")
        (a, b), registers = self._ordered(a, b, decode), self._registers()
        if isinstance(self.atom, MmaAtom):
            chunks = self._in_registers(self.atom, a, b, sums, registers, decode, paced, scales)
            result = Tile(layout, chunks)
            return Product(lambda: result)
        sum_up = self._in_shared_memory(self.atom, a, b, sums, registers, adds=plus is not None)
        return Product(lambda: Tile(layout, sum_up()))

    def fold(
        self, combine: Callable[..., Value], total: Tile, a: _Operand, b: _Operand, *others: Tile
    ) -> Tile:
        """`total.map(combine, self.contract(a, b), *others)`, in fewer registers.

        An asynchronous atom's sums are combined before the next atom's are begun.
        """
        if isinstance(self.atom, MmaAtom):
            return total.map(combine, self.contract(a, b), *others)
        (a, b), zeros = self._ordered(a, b, None), self.zeros()
        columns = [tile.read(self.sums).in_chunks(1).chunks for tile in (total, *others)]
        rows, chunks = list(zip(*columns, strict=True)), list[Value]()
        for origin, indices in self._registers().items():
            sums = self._in_shared_memory(self.atom, a, b, zeros, {origin: indices}, adds=False)()
            pairs = zip(rows[len(chunks) :], sums, strict=False)
            combined = (combine(before, own, *more)[0] for (before, *more), own in pairs)
            # Or a compiler puts this off until the next atom is under way, and keeps both.
            kept = emit(self.atom.end, *(item.bitcast(f32) for item in combined))
            chunks += (vector([item.bitcast(total.dtype)]) for item in kept)
            if len(chunks) < len(rows):
                emit("schedule_join")
        return Tile(self.sums, tuple(chunks))

    def _ordered(
        self, a: _Operand, b: _Operand, decode: _Decode | None
    ) -> tuple[_Operand, _Operand]:
        """As the atom takes them."""
        require_workgroup(self.sums)
        can_decode = decode and isinstance(self.atom, MmaAtom)
        if a.dtype != self.atom.dtype or (b.dtype != self.atom.dtype and not can_decode):
            fail(f"{self.atom.op} multiplies {self.atom.dtype}, not {a.dtype} and {b.dtype}")
        return (a, b) if self._names["m"] in a.layout.shape else (b, a)

    def _registers(self) -> dict[Point, range]:
        """Of each atom's sums, by their origin."""
        elements, width = self.sums.elements, len(self.atom.acc.elements)
        return {elements[at]: range(at, at + width) for at in range(0, len(elements), width)}

    def _in_registers(
        self,
        atom: MmaAtom,
        a: _Operand,
        b: _Operand,
        plus: Tile,
        registers: Mapping[Point, range],
        decode: _Decode | None,
        paced: bool,
        scales: Sequence[Tile],
    ) -> tuple[Value, ...]:
        m, n = self._names["m"], self._names["n"]
        first, second = self._fragments(a, m, atom.a, decode), self._fragments(b, n, atom.b, decode)
        declared = tracer().ops.get(atom.op) or fail(f"this target lacks {atom.op}")
        types = [parse_type(pattern) for pattern in declared.operands.values()]
        sums = {origin: plus.registers(indices) for origin, indices in registers.items()}
        corners = [(depth, origin) for depth in first for origin in sums]
        pairs = [(first[depth][origin[m]], second[depth][origin[n]]) for depth, origin in corners]
        by_axis = {axis: tile for tile in scales for axis in tile.layout.shape}
        factors = {axis: self._factors(by_axis[axis], axis) for axis in (m, n) if scales}
        needs = [[x.parts for x in side] for side in zip(*pairs, strict=True)] if paced else []
        # Where lanes hold each operand twice, half the lead takes the same registers and time.
        pace = Pace(needs, least=4 if all(atom.a.lane) else 2)
        for number, ((depth, origin), (x, y)) in enumerate(zip(corners, pairs, strict=True)):
            pace.after(number - 1)
            more = (each[depth, origin[axis]] for axis, each in factors.items())
            operands = map(Value.bitcast, (x.value(), y.value(), sums[origin], *more), types)
            total = compute(atom.op, *operands, type=None, **atom.attributes)
            sums[origin] = total.bitcast(sums[origin].type)
        return tuple(sums.values())

    def _factors(self, scales: Tile, axis: str) -> dict[tuple[int, int], Value]:
        """One instruction's scale, by its origin along the summed axis and along `axis`."""
        held = scales.read(self.scales(axis))
        block = self.shape[self.over] // held.layout.shape[self.over]
        return {
            (at[self.over] * block, at[axis]): held.registers([index])[0].to(i32) & 0xFF
            for index, at in enumerate(held.layout.elements)
        }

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
    ) -> Callable[[], tuple[Value, ...]]:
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
            origin: emit(
                atom.begin, *(plus.registers([index])[0].bitcast(f32) for index in indices)
            )
            for origin, indices in registers.items()
        }
        for depth in depths:
            for origin, total in sums.items():
                corner = Point(**{**origin, self.over: depth})
                (x, of_x), (y, of_y) = first(corner), second(corner)
                attributes = {**of_x, **of_y, "accumulate": int(adds or depth > 0)}
                sums[origin] = emit(op, x, y, *total, type=None, **attributes, **atom.attributes)
        token = compute(atom.commit)

        def finish() -> tuple[Value, ...]:
            for operand in (a, b):
                if isinstance(operand, SharedTile):
                    operand.require_held()
            tracer().spend(token.ssa, "product")
            emit("wait", token)
            items = (item for total in sums.values() for item in emit(atom.end, *total))
            return tuple(vector([item.bitcast(plus.dtype)]) for item in items)

        return finish

    def _panels(self, tile: _Operand, axis: str, name: str) -> _Fragment:
        engine, shape = current_target().tensor_copy, self._operand_shape(axis)
        fastest = next(iter(tile.layout.offset[0]), "") if tile.layout.offset else ""
        if not (
            isinstance(tile, SharedTile)
            and tile.for_atoms
            and engine
            and tile.layout.shape == shape
            and tile.layout == self.in_shared_memory(tile.layout.shape, fastest, engine)
        ):
            fail(f"{self.atom.op} reads only shared tiles that were brought for it")
        layout, size = self.require_panels(tile.layout.shape, fastest, engine), tile.dtype.bytes
        teams = [Point()] * len(self.atom.acc.wave) + self._team_bases(axis, self.over)
        base = tile.address + linear(wave_id(), list(map(layout.offset_of, teams))) * size
        (other,) = shape.keys() - {fastest}
        attributes = {
            f"{name}_panel": span(shape[other]) * engine.row_bytes,
            f"{name}_transposed": int(fastest != self.over),
        }
        return lambda at: (base, {**attributes, f"{name}_offset": layout.offset_of(at) * size})
