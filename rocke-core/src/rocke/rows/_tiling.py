"""How threads share rows, and the rule that chooses that from a row's length."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, Self

from rocke._errors import SpecError
from rocke.expr import Expr, Term, gcd, maximum, minimum, where
from rocke.family import ALIGNMENT, Config, choice
from rocke.layout import Layout, span, steps
from rocke.target import Target

_POWERS = tuple(1 << bit for bit in range(11))
_MOST_CLUSTER_LANES, _LONGEST_TILE = 512, 4096
_LINE_BYTES = 128
"""The threads of a row take at least a cache line at once."""


def vector_of(length: Expr, itemsize: Any) -> Expr:
    """The longest vector that every dense row of that length is aligned to."""
    return gcd(length, ALIGNMENT // itemsize)


def _parts(length: Expr, size: Expr | int) -> Expr:
    """How many of that size cover it, and at least 1. A bundle stores a rule as a tree, so this
    reads each operand once.
    """
    return maximum(length - 1, 0) // size + 1


def _shares(lanes: Expr, each: Expr, vector: Expr) -> dict[str, Term]:
    step = maximum(vector, 4)
    own = {"lanes": lanes, "elements": _parts(each, step) * step, "vector": vector}
    return {"threads": maximum(lanes, 128), **own}


class RowTiling(Config):
    """The config of a kernel with `Rows`. Only `threads` leaves the order of a row's sums alone.

    Attributes:
        walk: `held` keeps a row in registers. `streamed` reads it again for each reduction. With
            `tiled`, each tile has a workgroup of its own, so there is no reduction.
        threads: In a workgroup. It takes several rows if that is more than `lanes`.
        lanes: The threads of a workgroup that share a row.
        elements: How many of a row each of those holds.
        vector: How many of them are neighbours.
        cluster: The workgroups that hold a row together.
        registers: The most that a thread should take, so that more workgroups fit at once; or 0.
    """

    walk = choice("held", "streamed", "tiled")
    threads = choice(256, 64, 128, 512, 1024)
    lanes = choice(256, *(n for n in _POWERS if n != 256))
    elements = choice(32, *(n for n in range(4, 65, 4) if n != 32))
    vector = choice(8, 1, 2, 4, 16)
    cluster = choice(*range(1, 9))
    registers = choice(0, 64, 80, 128)

    @property
    def block(self) -> int:
        """The columns in a tile."""
        return int(self.lanes * self.elements)

    @property
    def rows(self) -> int:
        """The rows in a tile."""
        return max(int(self.threads // self.lanes), 1)

    def layout(self, target: Target) -> Layout:
        """That of a tile over `rows` and `col`."""
        if self.elements % self.vector:
            raise SpecError(f"{self.elements} elements are no whole vectors of {self.vector}")
        if self.cluster > target.max_cluster:
            raise SpecError(f"{target.name} has no clusters of {self.cluster}")
        across, bits = self.vector * self.lanes, target.wave_size.bit_length() - 1
        threads = (*steps("col", self.vector, across), *steps("rows", 1, self.rows))
        own = (*steps("col", 1, self.vector), *steps("col", across, span(self.block)))
        shape = {"rows": self.rows} if self.rows > 1 else {}
        return Layout({**shape, "col": self.block}, own, threads[:bits], threads[bits:])

    @classmethod
    def holding(
        cls,
        length: Expr,
        itemsize: Term,
        target: Any,
        *,
        group: Term = 0,
        elements: int = 32,
        lanes: Term = 256,
        is_heavy: bool = False,
        is_lean: Term = False,
    ) -> Self:
        """For a candidate: rows of that length stay on the chip if they fit there.

        It reads no count of rows and no stride, so a row has the same bits in any batch.

        Args:
            itemsize: The bytes in an element of the main input.
            group: A power of two, if the kernel splits a tile into groups of so many columns.
            elements: How many a thread holds in 64 registers. A long row has twice as many in 128.
            lanes: The threads of a workgroup at which a cluster takes over, where there is one.
                Several small workgroups on a compute unit overlap their loads and their exchanges.
            is_heavy: An element takes much arithmetic, which only more threads overlap with loads.
                So a thread holds twice `elements` only where a cluster cannot hold the row without.
            is_lean: A thread keeps one value for an element, and loads no other array. With no
                cluster, only then do twice `elements` fit the largest workgroup without spills.
        """
        # An odd row's elements each take a register while they load, so fewer of those fit.
        is_even = length % 2 == 0
        usual = lanes * where(is_even, elements if is_heavy else 2 * elements, elements)
        cluster = minimum(_parts(length, usual), target.max_cluster)
        most_lanes = where(length <= usual * target.max_cluster, lanes, _MOST_CLUSTER_LANES)
        most_lanes = where(target.max_cluster > 1, most_lanes, target.max_threads)
        most = where((target.max_cluster > 1) | is_lean, 2 * elements, elements)
        fits = length <= most_lanes * target.max_cluster * most
        own = minimum(cls._lanes(length, itemsize, elements, group, _LINE_BYTES), most_lanes)
        each = where(fits, _parts(_parts(length, cluster), own), elements // 2)
        squeezed = where(most_lanes > 256, 64, 80)  # for one more workgroup than at 128
        registers = where(each <= elements, 64, where(each * 4 <= elements * 5, squeezed, 128))
        return cls(
            walk=where(fits, "held", "streamed"),
            cluster=where(fits, cluster, 1),
            registers=where(is_even, registers, 0),
            **_shares(own, each, vector_of(length, itemsize)),
        )

    @classmethod
    def tiling(cls, length: Expr, itemsize: Term, *, group: Term = 0, elements: int = 16) -> Self:
        """Likewise, for a kernel that needs no total of a row.

        More `elements` spread a thread's fixed costs. Over 32 take half lines of a short row.
        """
        part = _parts(length, _parts(length, _LONGEST_TILE))
        line = _LINE_BYTES // 2 if elements > 32 else _LINE_BYTES
        most_lanes = min(_LONGEST_TILE // min(elements, 32), 256)
        lanes = minimum(cls._lanes(length, itemsize, elements, group, line), most_lanes)
        return cls(walk="tiled", **_shares(lanes, _parts(part, lanes), vector_of(length, itemsize)))

    @classmethod
    def _lanes(
        cls, length: Expr, itemsize: Any, elements: int, group: Any, line_bytes: int
    ) -> Term:
        """So many that each has at most `elements`, and that they span a line and a group."""
        vector = vector_of(length, itemsize)
        line = minimum(minimum(line_bytes // itemsize, length) // vector, 16)
        return cls.lanes.at_least(maximum(_parts(length, elements), line, group // vector, 2))

    @classmethod
    def space(cls) -> Iterator[dict[str, Any]]:
        """The walk and the vector stay as the candidate has them."""
        for lanes, elements, cluster in itertools.product(
            cls.lanes.values, (32, 8, 16, 64), (1, 2, 4, 8)
        ):
            if cluster == 1 or lanes >= 128:
                own = {"lanes": lanes, "elements": elements, "cluster": cluster}
                yield {"threads": max(lanes, 128), **own}
