"""The way down from a kernel's function to the explicit layer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from rocke import tile
from rocke._trace._collectives import call
from rocke._trace._nodes import Call, Node
from rocke._trace._tensor import Tensor
from rocke._trace._tile import Tile, node, unwrapped
from rocke.lang import Value, current_target, vector
from rocke.lang._tracer import tracer
from rocke.layout import Layout, Point


def scalar_layout() -> Layout:
    """That of a tile with no axes, which every thread holds."""
    lanes = current_target().wave_size.bit_length() - 1
    return Layout({}, (), [Point()] * lanes, [Point()] * (tracer().team.bit_length() - 1 - lanes))


def as_explicit_tile(held: tile.Tile | Value) -> tile.Tile:
    return held if isinstance(held, tile.Tile) else tile.Tile(scalar_layout(), (vector([held]),))


def explicit(
    function: Callable[..., Any], *operands: Any, like: Tile | Sequence[Tile] | None = None
) -> Any:
    """Runs a function of `rocke.lang` and `rocke.tile` at this point of the kernel.

    It gets each tile as a `rocke.tile.Tile`, in the layout that `in_layout` states or else the
    inferred one; each scalar as a `Value`; and each tensor as a `TensorView`.

    Args:
        like: It returns a tile, or a tuple of tiles, with the types and the axes of these.
    """
    given = [x if isinstance(x, Tensor) else unwrapped(x) for x in operands]
    nodes = tuple(x for x in given if isinstance(x, Node))
    tensors = tuple(x.storage for x in given if isinstance(x, Tensor))

    def emit(*values: Any) -> Any:
        held, views = iter(values), iter(values[len(nodes) :])
        return function(
            *(
                next(held) if isinstance(x, Node) else next(views) if isinstance(x, Tensor) else x
                for x in given
            )
        )

    models = [] if like is None else like if isinstance(like, tuple | list) else [like]
    kinds = [(x.dtype, x.shape, x.edges) for x in (node(each, "`like`") for each in models)]
    made = Call(name="explicit", function=emit, operands=nodes, tensors=tensors, is_pure=False)
    results = tuple(map(Tile, call(made, kinds)))
    return results if isinstance(like, tuple | list) else next(iter(results), None)
