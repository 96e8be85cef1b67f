"""Finds the nodes that matter, and folds sums into the products that they follow."""

from __future__ import annotations

from collections import Counter

from attrs import evolve

from rocke._trace._graph import Graph
from rocke._trace._nodes import Block, Dot, Map, Node, ancestors, inputs_of
from rocke.lang import Value, fma


def live_nodes(body: Block) -> set[Node]:
    """Those on which some effect depends."""
    effects = [node for node in body.walk() if node.has_effect]
    return ancestors(*effects, *(x for node in effects if node.block for x in node.block.owners))


def _fma(a: Value, b: Value, c: Value) -> Value:
    return fma(a, b, c)


def _fms(a: Value, b: Value, c: Value) -> Value:
    return fma(a, b, -c)


def _fnma(a: Value, b: Value, c: Value) -> Value:
    return fma(-a, b, c)


def fuse(graph: Graph) -> None:
    """A product that only a sum uses takes that on: as an accumulator, or as a multiply-add.

    One with other uses is left alone, or `x * s - max(x * s)` would not be 0 at the maximum.
    """
    live = live_nodes(graph.body)
    uses = Counter(each for node in live for each in inputs_of(node))
    sums = (x for x in graph.body.walk() if isinstance(x, Map) and x in live)
    for node in [x for x in sums if x.name in ("fadd", "fsub", "add") and len(x.operands) == 2]:
        sides = [node.operands, node.operands[::-1]]
        sides = [x for x in sides if uses[x[0]] == 1 and x[0].shape == node.shape]
        dots = [x for x in sides if isinstance(x[0], Dot) and x[0].block is node.block]
        products = [x for x in sides if isinstance(x[0], Map) and x[0].name == "fmul"]
        if dots and node.name != "fsub":
            _accumulate(node, *dots[-1])
        elif products and node.name != "add":
            product, other = products[0]
            is_first = product is node.operands[0]
            node.function = _fma if node.name == "fadd" else _fms if is_first else _fnma
            node.name, node.operands = "fma", (*product.operands, other)


def _accumulate(total: Map, product: Node, other: Node) -> None:
    assert total.block
    fused = evolve(product, operands=(*product.operands, other))
    total.block.nodes.insert(total.block.nodes.index(total), fused)
    total.name, total.function, total.operands = "copy", lambda value: value, (fused,)
