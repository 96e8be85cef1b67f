"""Declares a kernel's pipeline: which loads it brings, how deep, and which may go by TMA."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping, Sequence, Set
from typing import Any

from attrs import evolve

from rocke._errors import SpecError
from rocke._expand._inference import Firmness, Layouts, is_constant_load
from rocke._expand._spare import needs_guard
from rocke._trace import _nodes as nodes
from rocke._trace._explicit import scalar_layout
from rocke._trace._graph import Graph
from rocke._trace._nodes import Access, Affine, Node, ancestors, inputs_of
from rocke._trace._types import held_as, stored_as
from rocke.ir import i1, i32
from rocke.ir._ops import MAP_RANKS
from rocke.layout import Layout
from rocke.tile import Load, Pipeline, Store

_PURE = nodes.Constant, nodes.Coordinates, nodes.Parameter, nodes.Map, nodes.Relabel, nodes.Unpack
_WORTH_SHARING = 1024
"""A product's tile of fewer bytes, such as one of scales, waits in registers."""
_SCRATCH_BYTES = 4096
"""What the default count of stages leaves for exchanges."""
_ADDRESS_REGISTERS, _OPERAND_REGISTERS = 24, 40
"""What a loop needs beside what it keeps. The second is for operands that are read in turn."""

_STAGES = (
    {"tma": 4, "direct": 3, "staged": 2},
    {"tma": 3, "direct": 2, "staged": 2},
    {"tma": 2, "direct": 2, "staged": 2},
    {"tma": 1, "direct": 1, "staged": 1},
)
"""By route, the stages to try where none are stated."""


def name_of(access: Node) -> str:
    """As the pipeline knows it."""
    assert isinstance(access, Access)
    return f"{access.tensor.name}_{access.number}"


def _is_repeatable(node: Node) -> bool:
    """Whether its value follows from its inputs alone, so that it can be computed ahead of time."""
    return is_constant_load(node) or isinstance(node, (*_PURE, nodes.Counter))


def streamed_loads(graph: Graph, live: Set[Node]) -> dict[Node, nodes.Loop]:
    """The loads that their pipelined loops can start ahead of their steps."""
    found: dict[Node, nodes.Loop] = {}
    for loop in (x for x in graph.body.walk() if isinstance(x, nodes.Loop) and x.pipelining):
        of_step, unknown = set[Node]([loop.counter]), set[Node](loop.results)
        for node in filter(live.__contains__, loop.body.nodes):
            inputs = inputs_of(node)
            if not _is_repeatable(node) or unknown.intersection(inputs):
                unknown |= {node, *getattr(node, "results", ())}
            elif of_step.intersection(inputs):
                of_step.add(node)
                found |= {node: loop} if _is_data(node) else {}
    return found


def _is_data(node: Node) -> bool:
    """Whether it is the load of a tile or of a float. A lone integer is more likely an index."""
    return isinstance(node, nodes.Load) and bool(node.shape or held_as(node.dtype).kind == "float")


def _may_be_mapped(access: Access, own: Node | None) -> bool:
    """TMA stops only at the tensor's edges, and a producer computes nothing that the math does."""
    assert access.block
    owners = access.block.owners
    if any(isinstance(x, nodes.Loop) and x.pipelining and x is not own for x in owners):
        return False
    needed = ancestors(*access.scalars, *owners) if isinstance(access, nodes.Load) else ()
    return (
        access.tensor.is_mappable
        and not (access.places or access.limits)
        and len(access.tensor.axes) <= max(MAP_RANKS)
        and len(access.ranges) == len(access.shape) == 2
        and access.width * stored_as(access.dtype).bytes >= 16
        and all(start.dtype == i32 for start in access.starts.values())
        and all(_is_repeatable(x) or isinstance(x, nodes.Loop | nodes.Branch) for x in needed)
    )


def _is_alone(store: nodes.Store, every: Sequence[Node]) -> bool:
    """Whether nothing can meet it, not even itself in another step. TMA keeps no order."""
    assert store.block
    tensors = [x.tensor for x in every if isinstance(x, Access) and x is not store]
    tensors += (tensor for x in every if isinstance(x, nodes.Call) for tensor in x.tensors)
    loops = (x for x in store.block.owners if isinstance(x, nodes.Loop))
    may_alias = any(x is store.tensor or x.name in store.tensor.in_place for x in tensors)
    return not may_alias and all(_moves_on(store, loop) for loop in loops)


def _moves_on(store: nodes.Store, loop: nodes.Loop) -> bool:
    """Whether each step of the loop moves it by a whole tile along some axis."""
    for axis, start in store.starts.items():
        terms = dict(Affine.of(start).terms)
        stride, extent = terms.pop(loop.counter, 0), store.shape.get(store.ranges.get(axis, ""), 1)
        if abs(stride) >= extent and not any(x.block and loop in x.block.owners for x in terms):
            return True
    return False


class Declaration:
    """The pipeline of one graph.

    Attributes:
        loops: For each load that a loop streams, that loop.
        held: The other loads that a matrix instruction reads from shared memory.
        stores: The stores of products' sums, whose path the pipeline picks.
    """

    def __init__(
        self,
        graph: Graph,
        live: Set[Node],
        layouts: Layouts,
        streamed: dict[Node, nodes.Loop],
    ) -> None:
        self._graph, self._target, self._layouts = graph, graph.target, layouts
        shared = layouts.in_shared_memory
        self.loops = {
            x: loop
            for x, loop in streamed.items()
            if layouts.wanted[x] or x in shared or not x.shape
        }
        self.held = [x for x in shared if is_constant_load(x) and x not in self.loops]
        every = [x for x in graph.body.walk() if x in live]
        self.stores = {
            x: self._store(x, is_alone=_is_alone(x, every))
            for x in every
            if isinstance(x, nodes.Store) and self._is_of_sums(x)
        }

    def _is_of_sums(self, store: nodes.Store) -> bool:
        home = self._layouts.homes.get(store.operands[0])
        is_plain = len(store.shape) == 2 and store.fastest and not (store.atomic or store.places)
        return bool(is_plain and home and home.firmness == Firmness.SUMS)

    def _store(self, store: nodes.Store, *, is_alone: bool) -> Store:
        starts = (x for axis, x in store.starts.items() if axis not in store.trusted)
        is_inside = not any(Affine.of(start).multiple for start in starts)
        is_mapped = is_alone and is_inside and _may_be_mapped(store, None)
        is_mapped &= not needs_guard(self._graph, store)
        dtype, layout = stored_as(store.dtype), self._layouts.home(store)
        return Store(layout, dtype, store.fastest or "", is_mapped, width=store.width)

    def _load(self, node: Node, stages: Mapping[str, int]) -> Load:
        assert isinstance(node, nodes.Load)
        layouts, loop, dtype = self._layouts, self.loops.get(node), stored_as(node.dtype)
        stated, rows = loop.pipelining if loop else None, layouts.in_shared_memory.get(node)
        readers = list(layouts.wanted[node].values()) if node.shape else [scalar_layout()]
        promises: dict[str, Any] = {"fastest": node.fastest or "", "width": node.width}
        declare = functools.partial(
            Load, self._target, node.shape, dtype, near=node.is_near, **promises
        )
        if not (rows or self._is_worth_sharing(node)):
            is_beside_products = any(x.block and loop in x.block.owners for x in layouts.products)
            depth = 1 if is_beside_products else (stated and stated.stages) or 2
            return declare(reader=readers[0], route="registers", stages=depth)

        reader = None if rows else readers.pop(0)
        if rows and rows != node.fastest:  # Only staging can transpose it.
            load = declare(reader=reader, also=readers, layout=layouts.panels_of(node))
        else:  # A producer pays where the matrix instruction leaves the waves little else to do.
            has_producer = bool(layouts.in_shared_memory or (stated and stated.schedule))
            load = declare(
                reader=reader, also=readers, mapped=has_producer and _may_be_mapped(node, loop)
            )
        if stated and stated.schedule:
            return evolve(load, **stated.schedule.load_options)
        return evolve(load, stages=(stated.stages or stages[str(load.route)]) if stated else 1)

    def _is_worth_sharing(self, load: nodes.Load) -> bool:
        is_operand = load in self._layouts.for_products and len(load.shape) == 2
        size = load.size * stored_as(load.dtype).bytes
        return is_operand and load.dtype != i1 and size >= _WORTH_SHARING

    def _multicast(self, node: Node, load: Load) -> Load:
        """A cluster shares a load if neither its place nor its steps depend on the rank."""
        assert isinstance(node, Access) and node.block
        graph, needed = self._graph, ancestors(*node.scalars, *node.block.owners)
        if graph.cluster > 1 and load.route == "tma" and graph.grid[-1].counter not in needed:
            with contextlib.suppress(SpecError):  # Its rows may not divide among them.
                return evolve(load, multicast=[range(graph.cluster)])
        return load

    def _is_crowded(self, loop: nodes.Loop, consumers: int, staged: int) -> bool:
        """Whether so many staged words, with what its products keep, leave it too few registers."""
        kept: dict[Node, int] = {}
        passing = 0
        for dot, product in self._layouts.products.items():
            if dot.block and loop in dot.block.owners:
                kept[dot] = len(product.mma.sums.elements)
                for x, place in zip(dot.operands, product.operands, strict=False):
                    if isinstance(place, Layout) and x.block and loop in x.block.owners:
                        passing = _OPERAND_REGISTERS
                    elif isinstance(place, Layout):
                        kept[x] = len(place.elements) * held_as(x.dtype).bits // 32
        most, pool = self._target.max_registers, self._target.register_pool
        most = min(most, pool.registers // consumers) if pool else most
        return sum(kept.values()) + staged + passing + _ADDRESS_REGISTERS > most

    def pipeline(self, consumers: int, other_bytes: int) -> Pipeline:
        """With as many stages as fit, and as leave room for a second workgroup if that helps."""
        limit = self._target.shared_bytes - other_bytes
        for stages in _STAGES:
            found = self._pipeline(consumers, stages, other_bytes)
            room = limit - _SCRATCH_BYTES if stages["tma"] > 2 else limit
            room //= 2 if stages["direct"] > 2 and not found.has_producer else 1
            used = sum(load.tile_bytes * load.stages for load in found.loads.values())
            if found.shared_bytes <= limit and used <= room:
                return found
        raise SpecError(
            f"LDS budget {found.shared_bytes + other_bytes} > {self._target.shared_bytes} cap on "
            f"{self._target.name}; use smaller tiles or fewer stages"
        )

    def _pipeline(self, consumers: int, stages: Mapping[str, int], other_bytes: int) -> Pipeline:
        loads = {x: self._multicast(x, self._load(x, stages)) for x in (*self.loops, *self.held)}
        loops = list(dict.fromkeys(self.loops.values()))
        for loop in loops:
            own = {x: y for x, y in loads.items() if self.loops.get(x) is loop and y.is_piecemeal}
            if self._is_crowded(loop, consumers, sum(x.staged_accesses for x in own.values())):
                loads |= {x: evolve(load, lean=True) for x, load in own.items()}
        are_apart = not self.held and not any(
            x.block and {*x.block.owners} & {*loops} for x in loops
        )
        if are_apart:
            loads = {x: evolve(y, overlay=loops.index(self.loops[x])) for x, y in loads.items()}
        by_tma = [node for node in self.loops if loads[node].route == "tma"]
        groups = ([name_of(x) for x in by_tma if self.loops[x] is loop] for loop in loops)
        schedules = (loop.pipelining.schedule for loop in loops if loop.pipelining)
        return Pipeline(
            self._target,
            consumers,
            {name_of(node): load for node, load in loads.items()},
            {name_of(node): store for node, store in self.stores.items()},
            together=list(filter(None, groups)),
            other_bytes=other_bytes,
            pingpong=any(schedule and schedule.pingpong for schedule in schedules),
        )
