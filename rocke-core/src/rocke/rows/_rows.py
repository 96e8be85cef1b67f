"""The loop over a row, whether a workgroup holds it, a cluster does, or it is streamed."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

from rocke._errors import SpecError
from rocke._trace._axes import grid, size, tiles, whole
from rocke._trace._functions import as_tiles, nodes_of, reduce
from rocke._trace._graph import graph
from rocke._trace._nodes import Block, Counter, Load, Loop, Node, Variable, inputs_of
from rocke._trace._tile import Range, Tile
from rocke._trace._variables import fitted
from rocke._trace._workgroups import reduce_cluster
from rocke.ir import f32, i32
from rocke.lang import clamp, maximum, reciprocal, where
from rocke.lang._tracer import fail
from rocke.rows._tiling import RowTiling

Combine = Callable[[Any, Any], Any]


class Rows:
    """Makes the grid over the axes `rows` and `col`. Loop over it for their ranges.

    Write the loop's body as if a tile were the whole row, and take the row's totals from the
    methods here. If the row is streamed, the body runs along it once for each total, with no
    stores, and then once more with them. So keep no variable from one turn to the next.
    """

    def __init__(self, config: RowTiling) -> None:
        self._config, active = config, graph()
        if active.known_target:
            active.layout = config.layout(active.known_target)
        active.register_limit = config.registers
        self._totals: list[Any] = []
        self._asked = 0
        self._loop: Loop | None = None
        self._block = active.block

    def __iter__(self) -> Iterator[tuple[Range, Range]]:
        for row, col in self._tiles():
            self._count = clamp(size("col") - col.start, 0, col.size)
            yield row, col

    def _tiles(self) -> Iterator[tuple[Range, Range]]:
        config = self._config
        if config.walk == "streamed":
            yield from self._passes(grid(rows=config.rows))
        elif config.walk == "held" and config.cluster == 1:
            yield grid(rows=config.rows), whole(col=config.block)
        else:
            yield grid(rows=config.rows, col=config.block, cluster=config.cluster)

    def in_parts(self, axis: str) -> tuple[Range, Range]:
        """In place of the loop, a grid over that axis and `col`, for one that walks many rows."""
        config = self._config
        return cast(tuple[Range, Range], grid(axis, col=config.block, cluster=config.cluster))

    def reduce(self, parts: Any, combine: Combine = operator.add) -> Any:
        """The row's total, from this tile's: one result, or a tuple, which then takes one exchange.

        Args:
            combine: From two tiles' results, in either order, to that of both. By default it adds.
        """
        if graph().block is not self._block:
            fail("a row's total is needed on every path, so take it outside loops and branches")
        if self._config.walk == "tiled":
            raise SpecError("a row's total needs the walk 'held' or 'streamed', not 'tiled'")
        if not self._loop:
            return reduce_cluster(parts, combine) if self._config.cluster > 1 else parts
        number, self._asked = self._asked, self._asked + 1
        if number < len(self._totals):
            return self._totals[number]
        if number == len(self._totals):
            self._accumulate(self._loop, parts, combine)
        return parts  # All that follows from this is dropped with the pass's stores.

    def sum(self, tile: Tile) -> Tile:
        """The sum along the whole row, in at least 32 bits."""
        total: Tile = self.reduce(tile.sum("col"))
        return total

    def mean(self, tile: Tile) -> Tile:
        """The mean along the whole row."""
        return self.sum(tile) / size("col")

    def moments(self, tile: Tile) -> tuple[Tile, Tile]:
        """The mean and the variance along the whole row, in one exchange and with no cancelling."""
        share = reciprocal(maximum(count := self._count.to(f32), 1))
        gaps = tile - (rough := tile.sum("col") * share)
        error, squares = reduce((gaps, gaps * gaps), _added, "col", neutral=(0, 0))
        # Where the mean is far from 0 the gaps are exact, and their own mean mends its rounding.
        error = where(squares * share < rough * rough, error, 0)
        own = count, rough + error * share, abs(squares - error * error * share)
        _, mean, squares = self.reduce(own, _merged_moments)
        return mean, squares / size("col")

    def max(self, tile: Tile) -> Tile:
        """The largest along the whole row. It passes over NaN."""
        total: Tile = self.reduce(tile.max("col"), maximum)
        return total

    def _passes(self, row: Range) -> Iterator[tuple[Range, Range]]:
        """Each runs back the way that the last came, so that it starts with what is cached."""
        active = graph()
        active.least_sizes["col"] = 1
        while True:
            steps = tiles(col=self._config.block, reverse=len(self._totals) % 2 == 1)
            loop = self._loop = active.add(Loop(operands=(steps.count,)), is_listed=False)
            self._block, self._asked = loop.body, 0
            with active.inside(loop.body):
                loop.counter = active.add(Counter(dtype=i32, is_natural=True, loop=loop))
                yield row, cast(Range, steps.item(loop.counter))
            if loop.results:
                _drop_effects(loop.body)
            _hoist_invariants(loop, active.block)
            active.block.nodes.append(loop)
            if not loop.results:
                return
            self._totals.append(as_tiles(loop.results))

    def _accumulate(self, loop: Loop, parts: Any, combine: Combine) -> None:
        active, nodes = graph(), nodes_of(parts)
        assert loop.block
        kinds = [(x.dtype, x.shape, tuple(e for e in x.edges if e.axes)) for x in nodes]
        with active.inside(loop.block):
            for kind in kinds:
                variable = Variable(owner=loop, dtype=kind[0], shape=kind[1], edges=kind[2])
                variable.operands = (fitted(False, kind),)
                loop.results.append(active.add(variable, is_listed=False))
        so_far = as_tiles(loop.results)
        is_sums = combine is operator.add and len(nodes) > 1
        both = tuple(map(combine, so_far, parts)) if is_sums else combine(so_far, parts)
        is_first = Tile(loop.counter) == 0
        for variable, own, total, kind in zip(
            loop.results, nodes, nodes_of(both), kinds, strict=True
        ):
            variable.operands += (fitted(where(is_first, Tile(own), Tile(total)), kind),)


def _added(a: Any, b: Any) -> tuple[Any, Any]:
    return a[0] + b[0], a[1] + b[1]


def _merged_moments(a: Sequence[Tile], b: Sequence[Tile]) -> tuple[Tile, Tile, Tile]:
    """Of counts, means, and sums of squares about those (Chan, Golub and LeVeque)."""
    count, gap = a[0] + b[0], b[1] - a[1]
    shift = gap * (b[0] * reciprocal(maximum(count, 1)))
    return count, a[1] + shift, a[2] + b[2] + a[0] * shift * gap


def _drop_effects(block: Block) -> None:
    block.nodes[:] = [node for node in block.nodes if not node.has_effect]
    for inner in (inner for node in block.nodes for inner in node.blocks):
        _drop_effects(inner)


def _hoist_invariants(loop: Loop, outside: Block) -> None:
    """Moves before it what is the same in every step, such as the store of a row's total."""
    varying: set[Node] = {loop.counter, *loop.results}
    for node in loop.body.nodes:
        every = (node, *getattr(node, "results", ()))
        may_change = isinstance(node, Load) and node.tensor.is_written
        if node in varying or node.blocks or may_change or not varying.isdisjoint(inputs_of(node)):
            varying.update(every)
        else:
            outside.nodes.append(node)
            for each in every:
                each.block = outside
    loop.body.nodes[:] = filter(varying.__contains__, loop.body.nodes)
