"""Seeing inside a kernel: `print`, `assert` and `watch`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from attrs import evolve

from rocke import tile
from rocke._trace._collectives import call
from rocke._trace._elementwise import inside
from rocke._trace._explicit import as_explicit_tile
from rocke._trace._graph import TRACED
from rocke._trace._nodes import Call, Node
from rocke._trace._tile import Tile, node, unwrapped
from rocke._trace._types import Narrow
from rocke.lang._tracer import fail


def _showing(name: str, function: Callable[..., None], items: Sequence[Any]) -> None:
    """Calls it with each tile as a `Shown`, whose axes are in the author's order."""
    given = list(map(unwrapped, items))
    masks = {each: inside(each.edges) for each in given if isinstance(each, Node)}
    operands = (*masks, *filter(None, masks.values()))

    def emit(*values: Any) -> None:
        held = dict(zip(operands, map(as_explicit_tile, values), strict=True))

        def shown(item: Node) -> tile.Shown:
            ordered = held[item].read(evolve(held[item].layout, shape=item.shape))
            dtype = item.dtype.name if isinstance(item.dtype, Narrow) else None
            return tile.Shown(ordered, dtype, held[mask] if (mask := masks[item]) else None)

        function(*(shown(item) if isinstance(item, Node) else item for item in given))

    call(Call(name=name, function=emit, operands=operands, is_pure=False), [])


def show(*items: Any, flush: bool = False, **options: Any) -> None:
    """What `print` means in a kernel: a line for each workgroup, once the launch has ended."""
    for name in options:
        fail(f"print() takes no `{name}` in a kernel; pass only what to print")
    if TRACED.get():
        _showing("print", tile.debug_print, items)
    else:  # It is in a function that `explicit` runs.
        tile.debug_print(*items)


def check(condition: Tile, *message: Any) -> None:
    """What `assert` means for a tile. Its elements past an edge pass."""

    def emit(shown: tile.Shown, *items: Any) -> None:
        holds = shown.item
        assert isinstance(holds, tile.Tile)
        mask = None if shown.inside is None else tile.convert_layout(shown.inside, holds.layout)
        tile.debug_assert(holds, *items, inside=mask)

    _showing("assert", emit, [condition, *message])


def watch(**tiles: Tile) -> None:
    """Under `with rocke.emulate() as run:`, `watch(x=x)` adds x to `run.tiles["x"][workgroup]`.

    It is a NumPy array with the axes of `x.shape`, masked past the tile's edges.
    """
    for name, each in tiles.items():
        _showing("watch", tile.watch, [name, Tile(node(each, name))])
