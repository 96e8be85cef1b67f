"""How threads share rows, and the rule that chooses that from a row's length."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, Self

from rocke._errors import SpecError
from rocke.expr import Expr, Term, ceil_div, gcd, maximum, minimum, where
from rocke.family import ALIGNMENT, Config, choice
from rocke.layout import Layout, span, steps
from rocke.target import Target

_POWERS = tuple(1 << bit for bit in range(11))
_LINE_BYTES = 128
"""The threads of a row take at least a cache line at once."""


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
    """

    walk = choice("held", "streamed", "tiled")
    threads = choice(256, 64, 128, 512, 1024)
    lanes = choice(256, *(n for n in _POWERS if n != 256))
    elements = choice(32, 1, 2, 4, 8, 12, 16, 24, 48, 64)
    vector = choice(8, 1, 2, 4, 16)
    cluster = choice(1, 2, 4, 8)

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
        if self.block < 2:
            raise SpecError("a tile needs two columns or more")
        if self.cluster > target.max_cluster:
            raise SpecError(f"{target.name} has no clusters of {self.cluster}")
        across, bits = self.vector * self.lanes, target.wave_size.bit_length() - 1
        threads = (*steps("col", self.vector, across), *steps("rows", 1, self.rows))
        own = (*steps("col", 1, self.vector), *steps("col", across, span(self.block)))
        shape = {"rows": self.rows} if self.rows > 1 else {}
        return Layout({**shape, "col": self.block}, own, threads[:bits], threads[bits:])

    @classmethod
    def holding(
        cls, length: Expr, itemsize: Term, target: Any, *, elements: int = 32, group: Term = 0
    ) -> Self:
        """For a candidate: rows of that length stay on the chip if they fit there.

        It reads no count of rows and no stride, so a row has the same bits in any batch.

        Args:
            itemsize: The bytes in an element of the main input.
            elements: How many a thread should hold. Give fewer if the kernel keeps several values
                for each. It holds up to twice as many, rather than read a row twice.
            group: A power of two, if the kernel splits a tile into groups of so many columns.
        """
        has_clusters = target.max_cluster > 1
        most_lanes = minimum(where(has_clusters, 512, 1024), target.max_threads)
        cluster = minimum(
            cls.cluster.at_least(ceil_div(length, most_lanes * elements)), target.max_cluster
        )
        part = ceil_div(length, cluster)
        fits = part <= most_lanes * where(has_clusters, elements, 2 * elements)
        part = where(fits, part, most_lanes * elements)
        shares = cls._shares(part, length, itemsize, elements, most_lanes, group)
        return cls(walk=where(fits, "held", "streamed"), cluster=where(fits, cluster, 1), **shares)

    @classmethod
    def tiling(cls, length: Expr, itemsize: Term, *, group: Term = 0) -> Self:
        """Likewise, for a kernel that needs no total of a row."""
        part = minimum(length, 4096)
        return cls(walk="tiled", **cls._shares(part, length, itemsize, 16, 256, group))

    @classmethod
    def _shares(
        cls, part: Expr, length: Expr, itemsize: Any, elements: int, most_lanes: Term, group: Term
    ) -> dict[str, Term]:
        """How a workgroup holds `part` columns of rows of that length."""
        vector = gcd(length, ALIGNMENT // itemsize)
        line = maximum(minimum(_LINE_BYTES // itemsize, part), group) // vector
        lanes = minimum(cls.lanes.at_least(maximum(ceil_div(part, elements), line, 2)), most_lanes)
        whole_vectors = ceil_div(maximum(ceil_div(part, lanes), 1), vector) * vector
        return {
            "threads": maximum(lanes, 128),
            "lanes": lanes,
            "elements": cls.elements.at_least(whole_vectors),
            "vector": vector,
        }

    @classmethod
    def space(cls) -> Iterator[dict[str, Any]]:
        """The walk and the vector stay as the candidate has them."""
        for lanes, elements, cluster in itertools.product(
            cls.lanes.values, (32, 8, 16, 64), cls.cluster.values
        ):
            if cluster == 1 or lanes >= 128:
                own = {"lanes": lanes, "elements": elements, "cluster": cluster}
                yield {"threads": max(lanes, 128), **own}
