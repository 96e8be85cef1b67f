"""Layouts for shared memory, with a swizzle or a padding that is chosen to avoid bank conflicts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from attrs import evolve

from rocke._errors import SpecError
from rocke.ir import Scalar
from rocke.layout import Layout, Point, combine, rank, span, steps
from rocke.target import Target, TensorCopyAtom, TransposeAtom
from rocke.tile._addressing import MAX_ACCESS_BYTES, run_bits


def dense(shape: Mapping[str, int], fastest: str, *, padding: int = 0) -> Layout:
    """Rows along `fastest`, each followed by `padding` unused elements.

    An extent such as 96 is stored as repeats of its span, so there a row is 32 long.
    """
    axes = dict.fromkeys([fastest, *reversed(list(shape))])
    offset = [basis for axis in axes for basis in steps(axis, 1, span(shape[axis]))]
    return Layout(shape, offset=offset, padding=(span(shape[fastest]), padding))


def panels(shape: Mapping[str, int], fastest: str, dtype: Scalar, atom: TensorCopyAtom) -> Layout:
    """A tile of two axes as the copy engine leaves it. Raises `SpecError` if it cannot."""
    (other,), width = shape.keys() - {fastest}, atom.row_bytes // dtype.bytes
    least_rows = atom.period // atom.row_bytes
    if shape[fastest] % width or shape[other] % least_rows:
        raise SpecError(
            f"the copy engine needs a tile that is a multiple of {width} along {fastest} and of "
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
    """A dense layout, with its 16-byte groups permuted to spare these accesses bank conflicts.

    Each offset bit above one row of banks may flip any of the bits that choose a group in the row.
    Such a map is its own inverse, and keeps every vector whole. The flips are chosen in turn.
    """
    plain = dense(shape, fastest)
    row = target.banks.banks * 4 // dtype.bytes
    group = MAX_ACCESS_BYTES // dtype.bytes

    phases = []
    for layouts, rule, atoms in (
        (reads, target.banks.read, target.transpose_atoms),
        (writes, target.banks.write, ()),
    ):
        for layout in layouts:
            addressed, bits, _ = plan_access(plain, layout, dtype, atoms)
            size = max(4, dtype.bytes << len(bits))
            lanes = list(map(plain.offset_of, addressed.lane))
            phases.append(([combine(lanes, lane) for lane in rule[size]], size // dtype.bytes))

    def conflicts(flips: Sequence[int]) -> int:
        # A phase is a subspace. It takes 2^n turns, where n dimensions are lost to the banks.
        total = 0
        for offsets, unit in phases:
            moved = [offset ^ combine(flips, offset // row) for offset in offsets]
            total += 1 << rank(at // unit for at in moved) - rank(at % row // unit for at in moved)
        return total

    low_bits = row.bit_length() - 1
    flips = [0] * max(0, len(plain.offset) - low_bits)
    for bit in [*range(len(flips))] * 2:
        options = ([*flips[:bit], flip, *flips[bit + 1 :]] for flip in range(0, row, group))
        flips = min(options, key=conflicts)

    def point(offset: int) -> Point:
        result = Point()
        for bit, basis in enumerate(plain.offset):
            result ^= basis if offset >> bit & 1 else Point()
        return result

    high = (basis ^ point(flip) for basis, flip in zip(plain.offset[low_bits:], flips, strict=True))
    return evolve(plain, offset=(*plain.offset[:low_bits], *high))
