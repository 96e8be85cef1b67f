"""Tiles: what a whole workgroup loads, multiplies, reduces and stores. They expand to plain IR."""

from rocke.tile._across import arrive, reduce_across_workgroups
from rocke.tile._addressing import is_first_copy
from rocke.tile._atomic import atomic_tile
from rocke.tile._banks import dense, padded, panel_box, panels, swizzled
from rocke.tile._cluster import reduce_across_cluster
from rocke.tile._convert import convert_layout, relayout, store_coalesced
from rocke.tile._debug import Shown, debug_assert, debug_print, watch
from rocke.tile._drawing import draw
from rocke.tile._gathered import GatheredView
from rocke.tile._global import coalesced, load_tile, store_tile, tile_loader
from rocke.tile._keys import argmax, argmin
from rocke.tile._lookup import look_up
from rocke.tile._mma import Mma, Product
from rocke.tile._pacing import Deferred
from rocke.tile._paged import PagedView
from rocke.tile._partials import partial_bytes
from rocke.tile._pipeline._grouped import GroupedScheduler, GroupSizes
from rocke.tile._pipeline._load import Load, RouteName
from rocke.tile._pipeline._pipe import Pipe
from rocke.tile._pipeline._plan import Pipeline
from rocke.tile._pipeline._scheduler import SplitK, TileScheduler, WorkTile, each_index, raster
from rocke.tile._pipeline._simple import Schedule, Stream, pipeline
from rocke.tile._pipeline._sources import Source
from rocke.tile._pipeline._store import Store
from rocke.tile._pipeline._stream_k import Share, StreamKScheduler, StreamKTile
from rocke.tile._pipeline._streams import Held, Streams
from rocke.tile._reduce import reduce, reduce_across_waves, reduce_in_threads
from rocke.tile._scan import scan
from rocke.tile._shared import Loan, Pending, SharedTile, Slot, copy_atom, shared_memory, wait
from rocke.tile._sort import sort, top_k
from rocke.tile._tile import Tile
from rocke.tile._view import MappedView, TensorView

__all__ = [
    "Deferred", "GatheredView", "GroupSizes", "GroupedScheduler", "Held", "Load", "Loan",
    "MappedView", "Mma", "PagedView", "Pending", "Pipe", "Pipeline", "Product", "RouteName",
    "Schedule", "Share", "SharedTile", "Shown", "Slot", "Source", "SplitK", "Store", "Stream",
    "StreamKScheduler", "StreamKTile", "Streams", "TensorView", "Tile", "TileScheduler", "WorkTile",
    "argmax", "argmin", "arrive", "atomic_tile", "coalesced", "convert_layout", "copy_atom",
    "debug_assert", "debug_print", "dense", "draw", "each_index", "is_first_copy", "load_tile",
    "look_up", "padded", "panel_box", "panels", "partial_bytes", "pipeline", "raster", "reduce",
    "reduce_across_cluster", "reduce_across_waves", "reduce_across_workgroups", "reduce_in_threads",
    "relayout", "scan", "shared_memory", "sort", "store_coalesced", "store_tile", "swizzled",
    "tile_loader", "top_k", "wait", "watch",
]  # fmt: skip
