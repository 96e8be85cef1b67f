"""What a kernel's stores leave unwritten, and those that workgroups would race for."""

from __future__ import annotations

from collections.abc import Set

from rocke._errors import IRError, SpecError
from rocke._trace._graph import Graph
from rocke._trace._nodes import (
    Access,
    Block,
    Branch,
    Call,
    Counter,
    Load,
    Loop,
    Node,
    Storage,
    Store,
    ancestors,
)
from rocke._trace._types import stored_as

_Cover = tuple[Storage, frozenset[Counter]]
"""A tensor that is written whole, once each of those counters has taken all its values."""


def _covers(block: Block, graph: Graph) -> set[_Cover]:
    covers = set[_Cover]()
    for node in block.nodes:
        if isinstance(node, Store) and not node.atomic and node.sweeps is not None:
            covers.add((node.tensor, frozenset(x.counter for x in node.sweeps if x.counter)))
        elif isinstance(node, Loop) and not node.proceeds:
            inner = _covers(node.body, graph)
            covers |= {(x, left - {node.counter}) for x, left in inner if node.counter in left}
        elif isinstance(node, Branch):
            first, second = (_covers(arm, graph) for arm in node.arms)
            covers |= first & second
            for exchange in (x for x in graph.exchanges if x.is_last is node.operands[0]):
                counters = {axis.counter for axis in graph.grid if axis.name in exchange.axes}
                covers |= {(x, left | counters) for x, left in first if left.isdisjoint(counters)}
    return covers


def wholly_written(graph: Graph, live: Set[Node]) -> set[Storage]:
    """The tensors of which it surely writes every element, and reads none."""
    grid = {axis.counter for axis in graph.grid}
    written = {tensor for tensor, left in _covers(graph.body, graph) if left == grid}
    for node in live:
        if isinstance(node, Load) or (isinstance(node, Store) and node.atomic):
            written.discard(node.tensor)
        elif isinstance(node, Call):
            written.difference_update(node.tensors)
    return written


def require_distinct_stores(graph: Graph) -> None:
    """A value that differs along an axis of the grid needs a place that does."""
    for store in (x for x in graph.body.walk() if isinstance(x, Store) and not x.atomic):
        assert store.block
        place = ancestors(*store.scalars, *store.places, *store.block.owners)
        if any(isinstance(node, Access | Call) and node.has_effect for node in place):
            continue
        value = _varying(store.operands[0])
        for axis in graph.grid:
            if axis.counter in value and axis.counter not in place:
                raise IRError(
                    f"{store.location}: the workgroups along {axis.name!r} would overwrite each "
                    f"other in {store.tensor.name}; loop along that axis with tiles(), take it "
                    "whole, or combine them by reduce_grid() or an atomic operation"
                )


def require_whole_words(graph: Graph) -> None:
    """An atomic that rewrites more than its element must find all of that in the tensor."""
    least = graph.target.min_atomic_bytes
    for store in (x for x in graph.body.walk() if isinstance(x, Store) and x.atomic):
        if (tensor := store.tensor).vector * stored_as(tensor.dtype).bytes < least:
            raise SpecError(
                f"{store.location}: an atomic on {tensor.dtype} rewrites {least} bytes on "
                f"{graph.target.name}, so {tensor.name} needs contiguous rows that start and end "
                f"at multiples of {least} bytes; pad it, or use fp32"
            )


def _varying(value: Node) -> set[Node]:
    """What it follows from; or nothing, if a cluster may have made its workgroups agree."""
    found = ancestors(value)
    return (
        set() if any(isinstance(x, Call) and x.name == "reduce_cluster" for x in found) else found
    )
