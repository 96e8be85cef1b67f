"""Infers layouts, in two passes.

Forwards, each tile gets a *home*. A product, a collective or the author fixes it. A load only
suggests one, and so does whatever follows from such tiles alone: those are *free*.

Backwards, each user asks for its operands in the layouts that it needs. A free tile is computed in
each of those. A fixed one is computed at home, and converted.
"""

from __future__ import annotations

import enum
import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence, Set
from typing import NamedTuple

from attrs import evolve

from rocke._errors import SpecError
from rocke._expand._layouts import (
    access_layout,
    cut,
    default_layout,
    doubled,
    halved,
    holders,
    own_layout,
)
from rocke._expand._products import Chooser, Product
from rocke._trace import _nodes as nodes
from rocke._trace._elementwise import rehearsal
from rocke._trace._graph import Graph
from rocke._trace._nodes import Block, Node, Shape, inputs_of
from rocke._trace._types import held_as
from rocke.layout import Layout
from rocke.tile import panels

_MOST_REGISTERS = 1024
"""Elements of one tile in one thread. Far fewer already spill, but these still compile."""


class Firmness(enum.IntEnum):
    FREE = 0
    FIXED = 1
    SUMS = 2
    """It is that of a product's sums."""
    STATED = 3


class Home(NamedTuple):
    layout: Layout
    firmness: Firmness


def _claim(home: Home) -> tuple[int, int]:
    """Of several homes the firmest wins, and then the one with the longest vectors."""
    first = home.layout.register[:1]
    axis = next((axis for basis in first for axis in basis), "")
    run = (basis for bit, basis in enumerate(home.layout.register) if basis[axis] == 1 << bit)
    return home.firmness, len(list(run))


class Layouts:
    """The layouts of a graph's tiles. Making it is the forward pass.

    Attributes:
        wanted: The layouts that each tile's users ask for.
        in_shared_memory: The tiles that a matrix instruction reads there, with their rows' axis.
        for_products: The tiles that are asked for on the way to a product's operand.
    """

    def __init__(self, graph: Graph, live: Set[Node], threads: int, *, is_free: bool) -> None:
        self._target, self._live, self._is_free = graph.target, live, is_free
        self._order = [x for node in graph.body.walk() for x in _with_results(node) if x in live]
        self._users = defaultdict[Node, list[Node]](list)
        for node in self._order:
            for operand in node.operands:
                self._users[operand].append(node)
        self.homes: dict[Node, Home] = {}
        self.products: dict[Node, Product] = {}
        self.wanted = defaultdict[Node, dict[Hashable, Layout]](dict)
        self.in_shared_memory: dict[Node, str] = {}
        self.for_products: set[Node] = set()
        self._threads, self._usual = threads, graph.layout
        with rehearsal(graph.target, threads):
            self._settle(graph.body)

    def is_fixed(self, node: Node) -> bool:
        return node in self.homes and self.homes[node].firmness > Firmness.FREE

    def _best(self, shape: Shape, operands: Iterable[Node]) -> Home | None:
        homes = (self.homes[x] for x in operands if x in self.homes and x.shape == shape)
        best = max(homes, key=_claim, default=None)
        firmness = best.firmness if best else Firmness.FREE
        if self._usual and self._usual.shape == shape and firmness <= Firmness.FIXED:
            return Home(self._usual.onto(shape), firmness)
        return best

    def _fixed(self, shape: Shape, operands: Iterable[Node]) -> Home:
        layout, firmness = self._best(shape, operands) or (default_layout(shape), Firmness.FREE)
        return Home(layout, max(firmness, Firmness.FIXED))

    def home(self, node: Node) -> Layout:
        return self._fixed(node.shape, [node]).layout

    def panels_of(self, node: Node) -> Layout:
        """How a tile lies in shared memory for the matrix instruction that reads it there."""
        assert self._target.tensor_copy
        rows, dtype = self.in_shared_memory[node], held_as(node.dtype)
        return panels(node.shape, rows, dtype, self._target.tensor_copy)

    def _settle(self, block: Block) -> None:
        for node in filter(self._live.__contains__, block.nodes):
            results = [x for x in _with_results(node)[1:] if x.shape and x in self._live]
            if isinstance(node, nodes.Loop):
                self._settle_loop(node, results)
                continue
            for inner in node.blocks:
                self._settle(inner)
            for result in results:
                self.homes[result] = self._home_of_result(result, node)
            if node.shape and (home := self._home_of(node)):
                self.homes[node] = home
            else:
                self.homes.pop(node, None)

    def _settle_loop(self, loop: nodes.Loop, variables: Sequence[Node]) -> None:
        """A variable takes the home that a step gives it when it has none to begin with."""
        for variable in variables:
            self.homes.pop(variable, None)
        self._settle(loop.body)
        for variable in variables:
            self.homes[variable] = self._fixed(variable.shape, variable.operands[::-1])
        if variables:
            self._settle(loop.body)

    def _home_of_result(self, result: Node, owner: Node) -> Home:
        if isinstance(owner, nodes.Call) and owner.over:
            layout, firmness = self._fixed(owner.operands[0].shape, owner.operands)
            return Home(
                owner.leaves(layout) if owner.leaves else cut(layout, result.shape), firmness
            )
        return self._fixed(result.shape, result.operands or owner.operands)

    def _home_of(self, node: Node) -> Home | None:
        match node:
            case nodes.Stated():
                return Home(node.layout, Firmness.STATED)
            case nodes.Dot():
                homes = ((x, self.homes.get(x)) for x in node.operands[:2])
                sums = {
                    x: home.layout for x, home in homes if home and home.firmness == Firmness.SUMS
                }
                waves = self._threads // self._target.wave_size
                chooser = Chooser(node, self._target, self._users, sums)
                self.products[node] = chooser.choose(waves, is_free=self._is_free)
                return Home(self.products[node].mma.sums, Firmness.SUMS)
            case nodes.Access():
                # An axis of 1, as of one scale for a group, is no reason to move what is stored.
                long = {axis: size for axis, size in node.shape.items() if size > 1}
                best = self._best(node.shape, [*node.operands, *node.places])
                if not best and (best := self._best(long, node.operands)):
                    best = best._replace(layout=evolve(best.layout, shape=node.shape))
                usual, may_be_out = (
                    self._usual,
                    node.tensor.is_written and not node.tensor.is_output,
                )
                if may_be_out and not best and usual and node.shape.items() <= usual.shape.items():
                    best = Home(usual.onto(node.shape), Firmness.FREE)
                layout = access_layout(node, best.layout) if best else own_layout(node)
                if not (node.tensor.is_written or any(map(self.is_fixed, node.places))):
                    is_usual = self._usual and self._usual.shape == node.shape
                    is_own = node.width > 1 and not is_usual
                    return Home(own_layout(node) if is_own else layout, Firmness.FREE)
                return Home(layout, Firmness.FIXED)
            case nodes.Relabel() | nodes.Unpack():
                if not (own := self.homes.get(node.operands[0])):
                    return None
                return Home(_forward(node)(own.layout), own.firmness)
        best = self._best(node.shape, node.operands)
        return self._fixed(node.shape, node.operands) if best and self._leans(node) else best

    def _leans(self, node: Node) -> bool:
        return any(map(self.is_fixed, node.operands))

    def ask_all(self, streamed: Set[Node]) -> None:
        """The backward pass. The indices of a `streamed` load are computed where it needs them."""
        asked: list[tuple[Node, Layout, bool]] = []
        for node in self._order:
            asked += ((*each, isinstance(node, nodes.Dot)) for each in self._first_needs(node))
        computed = (x for x in self.in_shared_memory if not is_constant_load(x))
        asked += ((node, self.home(node), False) for node in computed)
        asked.reverse()
        while asked:
            node, layout, is_for_product = asked.pop()
            if not node.shape or (key := holders(layout)) in self.wanted[node]:
                continue
            if len(layout.elements) > _MOST_REGISTERS:
                raise SpecError(
                    f"{node.location or 'a kernel'}: a tile of {dict(node.shape)} gives a thread "
                    f"{len(layout.elements)} elements; use a smaller one, or loop over tiles()"
                )
            self.wanted[node][key] = layout
            if is_for_product:
                self.for_products.add(node)
            if not (self.is_fixed(node) or node in streamed):
                asked += ((*each, is_for_product) for each in needs(node, layout))

    def _first_needs(self, node: Node) -> Iterator[tuple[Node, Layout]]:
        """What it asks for, whatever is asked of it."""
        if isinstance(node, nodes.Dot):
            product = self.products[node]
            for operand, place in zip(node.operands, product.operands, strict=False):
                if isinstance(place, Layout):
                    yield operand, place
                elif self.in_shared_memory.setdefault(operand, place) != place:
                    raise SpecError(f"{node.location}: two products need one tile in two orders")
            yield from ((x, product.mma.sums.onto(x.shape)) for x in node.operands[2:])
        elif isinstance(node, nodes.Call):
            pairs = zip(node.operands, self.of_operands(node), strict=True)
            yield from ((operand, layout) for operand, layout in pairs if layout)
        elif self.is_fixed(node):
            yield from needs(node, self.home(node))

    def of_operands(self, call: nodes.Call) -> list[Layout | None]:
        """The layout in which a call takes each operand, or None for a scalar."""
        if call.over:
            return [self._fixed(call.operands[0].shape, call.operands).layout] * len(call.operands)
        return [self.home(each) if each.shape else None for each in call.operands]


def is_constant_load(node: Node) -> bool:
    """Whether it is the load of a tensor that the kernel never writes."""
    return isinstance(node, nodes.Load) and not node.tensor.is_written


def _with_results(node: Node) -> list[Node]:
    has_results = isinstance(node, nodes.Call | nodes.Loop | nodes.Branch)
    return [node, *getattr(node, "results", ())] if has_results else [node]


def _forward(node: nodes.Relabel | nodes.Unpack) -> Callable[[Layout], Layout]:
    if isinstance(node, nodes.Relabel):
        return node.forward
    return functools.partial(doubled, axis=node.axis)


def needs(node: Node, layout: Layout) -> Iterator[tuple[Node, Layout]]:
    """What it takes to compute a tile in a layout."""
    if isinstance(node, nodes.Relabel):
        yield node.operands[0], node.backward(layout)
    elif isinstance(node, nodes.Unpack):
        yield node.operands[0], halved(layout, node.axis)
    else:
        layout = access_layout(node, layout) if isinstance(node, nodes.Load) else layout
        yield from ((each, layout.onto(each.shape)) for each in inputs_of(node) if each.shape)
