"""A view whose elements lie where tiles of indices say: a gather, or a scatter."""

from __future__ import annotations

from collections.abc import Callable

from attrs import fields, frozen

from rocke.lang import Value
from rocke.layout import Layout, Point
from rocke.tile._tile import Tile
from rocke.tile._view import TensorView

Places = Callable[[Layout], tuple[Tile, Tile]]


@frozen(eq=False, kw_only=True)
class GatheredView(TensorView):
    """Each element lies further on than the strides say, by an offset of its own.

    Attributes:
        places: From the layout of an access, the offsets in elements and whether each is in range.
            They are tiles in `layout.onto` some of its axes. Where `width` is above 1, `fastest` is
            not among those. The promises of `width` and `near` cover the offsets that are in range.
    """

    places: Places

    @classmethod
    def of(cls, view: TensorView, places: Places) -> GatheredView:
        own = {field.name.lstrip("_"): getattr(view, field.name) for field in fields(TensorView)}
        own["mapped"] = None
        return cls(**own, places=places)


def by_element(tile: Tile) -> Callable[[Point], Value]:
    """From an element of thread 0 in a layout with more axes, this thread's own value for it."""
    registers = {element: index for index, element in enumerate(tile.layout.elements)}
    axes = tile.layout.shape
    return lambda at: tile.registers([registers[Point(**{x: at[x] for x in axes})]])[0]
