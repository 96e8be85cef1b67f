"""Layouts for shared memory, with a swizzle or a padding that is chosen to avoid bank conflicts."""

from __future__ import annotations

import functools
import itertools
import operator
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from attrs import evolve, frozen

from rocke._errors import SpecError
from rocke.ir import Scalar
from rocke.layout import Layout, Point, combine, rank, span, steps
from rocke.target import Target, TensorCopyAtom, TransposeAtom
from rocke.tile._addressing import MAX_ACCESS_BYTES, run_bits

_Rule = Mapping[int, tuple[int, ...]]


def dense(shape: Mapping[str, int], fastest: str, *, padding: int = 0) -> Layout:
    """Rows along `fastest`, each followed by `padding` unused elements.

    An extent such as 96 is stored as repeats of its span, so there a row is 32 long.
    """
    axes = dict.fromkeys([fastest, *reversed(list(shape))])
    offset = [basis for axis in axes for basis in steps(axis, 1, span(shape[axis]))]
    return Layout(shape, offset=offset, padding=(span(shape[fastest]), padding))


def panels(shape: Mapping[str, int], fastest: str, dtype: Scalar, atom: TensorCopyAtom) -> Layout:
    """A tile of two axes as TMA leaves it. Raises `SpecError` if it cannot."""
    (other,), width = shape.keys() - {fastest}, atom.row_bytes // dtype.bytes
    least_rows = atom.period // atom.row_bytes
    if shape[fastest] % width or shape[other] % least_rows:
        raise SpecError(
            f"TMA needs a tile that is a multiple of {width} along {fastest} and of "
            f"{least_rows} along {other}, not {shape[fastest]} and {shape[other]}"
        )
    rows = steps(other, 1, span(shape[other]))
    offset = [*steps(fastest, 1, width), *rows, *steps(fastest, width, span(shape[fastest]))]
    shift = dtype.bytes.bit_length() - 1
    for source, flipped in atom.flips:
        offset[source - shift] ^= offset[flipped - shift]
    return Layout(shape, offset=offset)


def panel_box(
    shape: Mapping[str, int], fastest: str, dtype: Scalar, atom: TensorCopyAtom
) -> dict[str, int]:
    """What one copy of such a tile moves, the fastest axis first."""
    (other,) = shape.keys() - {fastest}
    return {fastest: atom.row_bytes // dtype.bytes, other: min(span(shape[other]), atom.max_rows)}


def plan_access(
    shared: Layout, held: Layout, dtype: Scalar, atoms: Iterable[TransposeAtom] = ()
) -> tuple[Layout, list[int], TransposeAtom | None]:
    """The widest way to reach `shared`: the layout as addressed, its run bits, and the atom."""
    interval, padding = shared.padding
    limit = min(MAX_ACCESS_BYTES // dtype.bytes, *((interval, span(padding)) if padding else (16,)))
    bits = run_bits(held, shared.offset_of, limit)
    for atom in atoms:
        count = len(atom.register)
        if atom.bits == dtype.bits and len(bits) < count <= len(held.register):
            register, lane = (
                [getattr(held, dimension)[bit] for dimension, bit in sources]
                for sources in (atom.register, atom.lane)
            )
            source = evolve(held, register=(*register, *held.register[count:]), lane=lane)
            if run_bits(source, shared.offset_of, limit)[:count] == list(range(count)):
                return source, list(range(count)), atom
    return held, bits, None


def padded(plain: Layout, interval: int, dtype: Scalar, target: Target, reader: Layout) -> Layout:
    """`plain`, with the least padding after each `interval` that gives the fewest conflicts."""
    addressed, bits, _ = plan_access(plain, reader, dtype, target.transpose_atoms)
    size, row = max(4, dtype.bytes << len(bits)), target.banks.banks * 4
    lanes, rule = list(map(plain.offset_of, addressed.lane)), target.banks.read[size]
    phase = [combine(lanes, combine(rule, member)) for member in range(1 << len(rule))]

    def turns(layout: Layout) -> int:
        places = {layout.padded(offset) * dtype.bytes // size for offset in phase}
        return max(Counter(place % (row // size) for place in places).values())

    paddings = (groups * MAX_ACCESS_BYTES // dtype.bytes for groups in (1, 2, 4))
    return min((evolve(plain, padding=(interval, padding)) for padding in paddings), key=turns)


def swizzled(
    shape: Mapping[str, int],
    fastest: str,
    dtype: Scalar,
    target: Target,
    *,
    reads: Sequence[Layout] = (),
    writes: Sequence[Layout] = (),
) -> Layout:
    """A dense layout, with groups of elements permuted to spare these accesses bank conflicts.

    A group is the widest of the accesses; with no `writes`, the 16 bytes that a copy may move.
    Writes are narrowed to the reads' width where those would otherwise have to conflict.
    Each offset bit may flip any lower bits that choose a group in a row of banks. Such a map keeps
    every vector whole. The flips are chosen in turn, and then in pairs.
    """
    plain = dense(shape, fastest)
    row = target.banks.banks * 4 // dtype.bytes

    def phase(held: Layout, rule: _Rule, most: int, atoms: Iterable[TransposeAtom] = ()) -> _Phase:
        addressed, bits, _ = plan_access(plain, held, dtype, atoms)
        size = max(4, dtype.bytes * min(1 << len(bits), most))
        lanes = list(map(plain.offset_of, addressed.lane))
        unit, offsets = size // dtype.bytes, tuple(combine(lanes, lane) for lane in rule[size])
        # A phase that cannot fill a row is taken to have only the banks that it can fill.
        return _Phase(offsets, unit, min(row, unit << len(offsets)))

    group = MAX_ACCESS_BYTES // dtype.bytes
    reading = [phase(held, target.banks.read, group, target.transpose_atoms) for held in reads]
    if writes:
        writing = (phase(held, target.banks.write, group) for held in writes)
        group = max(each.unit for each in (*reading, *writing))
        if any(each.unavoidable_turns(group) for each in reading):
            group = max(each.unit for each in reading)
    phases = (*reading, *(phase(held, target.banks.write, group) for held in writes))
    images = _search(phases, len(plain.offset), range(0, row, group))
    # What each bit of the new offset stands for: a bit that is flipped has a lower image.
    bases: list[Point] = []
    for basis, image in zip(plain.offset, images, strict=True):
        for bit, lower in enumerate(list(bases)):
            basis ^= lower if image >> bit & 1 else Point()
        bases.append(basis)
    return evolve(plain, offset=bases)


@frozen
class _Phase:
    """Lanes that are served together. Their offsets are a subspace, with these bases.

    Each moves `unit` elements, and `row` elements fill their banks.
    """

    offsets: tuple[int, ...]
    unit: int
    row: int

    def extra_turns(self, images: Sequence[int]) -> int:
        """It takes 2^n turns, where n dimensions are lost to the banks."""
        moved = [combine(images, offset) // self.unit for offset in self.offsets]
        return (1 << rank(moved) - rank(at % (self.row // self.unit) for at in moved)) - 1

    def unavoidable_turns(self, group: int) -> int:
        """Those that no order of whole groups can spare it."""
        within = rank(at % group // self.unit for at in self.offsets)
        reached = within + (self.row // group).bit_length() - 1
        return (1 << max(0, rank(at // self.unit for at in self.offsets) - reached)) - 1


@functools.lru_cache(maxsize=256)
def _search(phases: tuple[_Phase, ...], bits: int, flips: range) -> tuple[int, ...]:
    """Where each bit of an offset goes."""

    def cost(images: Sequence[int]) -> int:
        return sum(phase.extra_turns(images) for phase in phases)

    row = min((phase.row for phase in phases), default=1 << bits)
    used = functools.reduce(operator.or_, (at for phase in phases for at in phase.offsets), 0)
    free = [bit for bit in range(bits) if used >> bit & 1 and 1 << bit >= row]
    images = [1 << bit for bit in range(bits)]
    least, floor = cost(images), sum(phase.unavoidable_turns(flips.step) for phase in phases)
    for chosen in (*zip(free * 2), *itertools.combinations(free, 2)):
        options = ([1 << bit | flip for flip in flips if flip < 1 << bit] for bit in chosen)
        for option in itertools.product(*options):
            if least <= floor:
                return tuple(images)
            trial = list(images)
            for bit, image in zip(chosen, option, strict=True):
                trial[bit] = image
            if (found := cost(trial)) < least:
                images, least = trial, found
    return tuple(images)
