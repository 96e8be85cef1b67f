"""The values of a graph's nodes in the explicit layer, each computed once for each layout."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from rocke._expand._layouts import access_layout, doubled, halved, holders
from rocke._expand._plan import Plan
from rocke._expand._views import Views
from rocke._trace import _nodes as nodes
from rocke._trace._explicit import scalar_layout
from rocke._trace._nodes import Block, Node
from rocke._trace._types import held_as
from rocke.ir import Vector, i1, i32
from rocke.lang import KernelBuilder, Value, const, decode, uniform
from rocke.lang._tracer import at_location, tracer
from rocke.lang._value import as_value
from rocke.layout import Layout
from rocke.tile import SharedTile, Tile, convert_layout, load_tile

_CHUNK = 8
"""The elements to which a function is applied at once. More would only make LLVM split them."""

Held = Value | Tile | SharedTile


def chunk_width(layout: Layout) -> int:
    return min(_CHUNK, 1 << len(layout.register))


class Values:
    """Keeps what has been emitted, and computes what is free where it is first asked for."""

    def __init__(self, plan: Plan, builder: KernelBuilder) -> None:
        self._layouts = plan.layouts
        self.views = Views(plan, builder, self.scalar, self.tile)
        self.scopes: dict[Block | None, dict[Hashable, tuple[Held, object]]] = {None: {}}

    def bind(self, node: Node, value: Held, key: Hashable = None) -> None:
        """With no `key`, the value from which its others come."""
        self.scopes[node.block][node, key] = value, tracer().blocks[-1]

    def bound(self, node: Node, key: Hashable = None) -> Any:
        """What `bind` was given, unless that was in a region which has ended."""
        value, region = self.scopes[node.block].get((node, key), (None, None))
        return value if any(region is each for each in tracer().blocks) else None

    def forget(self, node: Node) -> None:
        scope = self.scopes[node.block]
        for key in [key for key in scope if isinstance(key, tuple) and key[0] is node]:
            del scope[key]

    def of(self, node: Node, layout: Layout | None) -> Any:
        """A scalar's value, or a tile's in the projection of `layout`."""
        return (
            self.tile(node, layout.onto(node.shape)) if layout and node.shape else self.scalar(node)
        )

    def scalar(self, node: Node) -> Value:
        if (value := self.bound(node)) is None:
            with at_location(node.location):
                self.bind(node, value := self._scalar(node))
        assert isinstance(value, Value)
        return value

    def _scalar(self, node: Node) -> Value:
        match node:
            case nodes.Constant():
                return const(node.value, held_as(node.dtype))
            case nodes.Parameter():
                return self.views.parameter(node.name, held_as(node.dtype))
            case nodes.Map():
                result: Value = node.function(*map(self.scalar, node.operands))
                return result
            case nodes.Load():
                return agreed(self._loaded(node, scalar_layout()))
        (operand,) = node.operands
        return self.scalar(operand)

    def _as_vector(self, node: Node, width: int) -> Value:
        type = Vector(held_as(node.dtype), width)
        is_constant = isinstance(node, nodes.Constant)
        return as_value(getattr(node, "value", 0) if is_constant else self.scalar(node), type)

    def tile(self, node: Node, layout: Layout) -> Tile:
        if (tile := self.bound(node, key := holders(layout))) is None:
            with at_location(node.location):
                self.bind(node, tile := self._tile(node, layout), key)
        assert isinstance(tile, Tile)
        return tile.read(layout)

    def _tile(self, node: Node, layout: Layout) -> Tile:
        if node in self.views.assumed:
            return Tile.full(layout, self.views.assumed[node], i1, chunk_width(layout))
        source = self.bound(node)
        if isinstance(source, SharedTile):
            return source.read(layout)
        return convert_layout(source, layout) if source is not None else self.computed(node, layout)

    def computed(self, node: Node, layout: Layout) -> Tile:
        """From its operands, in just that layout."""
        match node:
            case nodes.Coordinates():
                return Tile.coordinates(layout, next(iter(node.shape))).in_chunks(
                    chunk_width(layout)
                )
            case nodes.Load():
                return convert_layout(self._loaded(node, access_layout(node, layout)), layout)
            case nodes.Relabel():
                before = self.tile(node.operands[0], node.backward(layout))
                return Tile(node.forward(before.layout), before.chunks).read(layout)
            case nodes.Unpack():
                packed = self.tile(node.operands[0], halved(layout, node.axis))
                chunks = packed.in_chunks(min(4, chunk_width(packed.layout))).chunks
                numbers = (decode(x, node.packed.name, held_as(node.dtype)) for x in chunks)
                return convert_layout(Tile(doubled(packed.layout, node.axis), (*numbers,)), layout)
            case nodes.Map():
                width = chunk_width(layout)
                columns = [self._chunks(operand, layout, width) for operand in node.operands]
                return Tile(layout, tuple(map(node.function, *columns)))
        (operand,) = node.operands
        return self.tile(operand, layout)

    def _chunks(self, node: Node, layout: Layout, width: int) -> list[Value]:
        if node.shape:
            return self.tile(node, layout.onto(node.shape)).spread(layout, width)
        return [self._as_vector(node, width)] * (len(layout.elements) // width)

    def _loaded(self, node: nodes.Load, layout: Layout) -> Tile:
        self.views.note_aliases(node)
        loaded: Tile = as_loaded(node, load_tile(self.views.of(node), layout))
        return loaded


def as_loaded(node: Node, stored: Any) -> Any:
    """Truth values are stored as bytes."""
    return stored.to(i1) if node.dtype == i1 else stored


def agreed(held: Tile | Value) -> Value:
    """A scalar that all threads hold alike, marked so that a wave keeps it once."""
    value = held.chunks[0][0] if isinstance(held, Tile) else held
    if value.dtype == i1:
        return uniform(value.to(i32)) != 0
    return uniform(value) if value.dtype == i32 else value
