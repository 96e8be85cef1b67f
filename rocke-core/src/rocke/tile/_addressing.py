"""Turns a layout into index arithmetic, and finds the vectors that it allows."""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence

from rocke.ir import i32
from rocke.lang import Value, const, current_target, lane_id, wave_id
from rocke.lang._tracer import fail, tracer
from rocke.layout import Layout, Point

MAX_ACCESS_BYTES = 16

Image = Callable[[Point], int]
"""A linear map from a tile's elements to integers: a coordinate, or an offset."""

Run = tuple[int, ...]
"""The registers that one access moves, in the order of their addresses."""


def linear(index: Value, bases: Sequence[int]) -> Value:
    """The XOR of the bases at the set bits of `index`, with one term for each distinct shift."""
    masks: defaultdict[int, int] = defaultdict(int)
    for source, basis in enumerate(bases):
        for bit in range(basis.bit_length()):
            if basis >> bit & 1:
                masks[bit - source] |= 1 << source
    terms = [_shifted(index & mask, shift) for shift, mask in sorted(masks.items())]
    return functools.reduce(operator.xor, terms) if terms else const(0, i32)


def _shifted(value: Value, by: int) -> Value:
    return value << by if by > 0 else value >> -by if by else value


def require_workgroup(layout: Layout) -> None:
    lanes, threads = current_target().wave_size, tracer().team
    if 1 << len(layout.lane) != lanes or lanes << len(layout.wave) != threads:
        fail(
            f"this layout is for {1 << len(layout.wave)} waves of {1 << len(layout.lane)} lanes, "
            f"but the kernel has {threads} threads in waves of {lanes}"
        )


class PerThread:
    """An image of the elements that the running thread holds."""

    def __init__(self, layout: Layout, image: Image) -> None:
        require_workgroup(layout)
        lanes, waves = list(map(image, layout.lane)), list(map(image, layout.wave))
        self._image = image
        self._varying = functools.reduce(operator.or_, lanes + waves, 0)
        parts = [linear(get(), x) for get, x in ((lane_id, lanes), (wave_id, waves)) if any(x)]
        self._flipped = {0: functools.reduce(operator.xor, parts) if parts else const(0, i32)}

    def split(self, element: Point) -> tuple[Value, int]:
        """For an element of thread 0, the image of this thread's own, as a sum of disjoint bits.

        The constant can be an instruction's immediate, and many elements share the value.
        """
        image = self._image(element)
        overlap = image & self._varying
        if overlap not in self._flipped:
            self._flipped[overlap] = self._flipped[0] ^ overlap
        return self._flipped[overlap], image - overlap


def along(layout: Layout, axis: str) -> Image:
    """Numbers the elements so that only neighbours along `axis` are neighbours."""
    return lambda point: point[axis] + (layout.shape[axis] << 1 if point.without(axis) else 0)


def run_bits(layout: Layout, image: Image, limit: int) -> list[int]:
    """The register bits that count through up to `limit` aligned, consecutive elements."""
    registers = list(map(image, layout.register))
    images = [*registers, *map(image, layout.lane + layout.wave)]
    bits: list[int] = []
    while 2 * (step := 1 << len(bits)) <= limit:
        if step not in registers or sum(bool(other & step) for other in images) > 1:
            break
        bits.append(registers.index(step))
    return bits


def runs(layout: Layout, bits: Sequence[int]) -> list[Run]:
    """All the registers, in runs that count through `bits`."""
    within = [0]
    for bit in bits:
        within += [register | 1 << bit for register in within]
    starts = (register for register in range(len(layout.elements)) if not register & within[-1])
    return [tuple(start | register for register in within) for start in starts]


def is_first_copy(layout: Layout) -> Value | None:
    """Where several threads hold the same elements, whether this one speaks for them."""
    lanes, waves = (
        sum(1 << bit for bit, basis in enumerate(bases) if not basis)
        for bases in (layout.lane, layout.wave)
    )
    return (lane_id() & lanes | wave_id() & waves) == 0 if lanes or waves else None
