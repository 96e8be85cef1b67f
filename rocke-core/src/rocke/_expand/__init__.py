"""Expands a kernel's graph of tiles into IR, by way of the explicit layer.

A `Plan` first decides all that the author left open: the threads, the matrix instructions, the
layouts, and the route of each load. `build` then emits the nodes in order.
"""

from rocke._expand._kernel import WORK_TILES, build
from rocke._expand._plan import Plan, map_axes
from rocke._expand._streams import name_of

__all__ = ["WORK_TILES", "Plan", "build", "map_axes", "name_of"]
