"""Tiles of the grid that lie wholly past the end of their axis.

They fill an axis's last cluster, and stand for an empty axis that workgroups reduce along.
"""

from __future__ import annotations

from rocke._trace._graph import Graph
from rocke._trace._nodes import Access, Affine, Node, Store, ancestors


def check_spare_tiles(graph: Graph) -> None:
    """No access may take it for granted that such a tile starts inside its tensor."""
    reduced = {name for exchange in graph.exchanges for name in exchange.axes}
    counters = {axis.counter for axis in graph.grid if axis.name in reduced}
    counters |= {graph.grid[-1].counter} if graph.cluster > 1 else set()
    for access in (x for x in graph.body.walk() if counters and isinstance(x, Access)):
        access.unchecked -= {x for x, start in access.starts.items() if counters & ancestors(start)}


def needs_guard(graph: Graph, node: Node) -> bool:
    """Whether it is a store that a cluster's spare tile would make, were it not stopped."""
    if graph.cluster == 1 or not isinstance(node, Store):
        return False
    name, block, counter = graph.grid[-1]
    return name not in node.starts or Affine.of(node.starts[name]) != Affine.of(counter) * block
