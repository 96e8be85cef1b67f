"""Tiles: what a whole workgroup loads, multiplies, reduces and stores. They expand to plain IR."""

from rocke.tile._addressing import is_first_copy
from rocke.tile._atomic import atomic_tile
from rocke.tile._banks import dense, padded, panel_box, panels, swizzled
from rocke.tile._channel import Channel, Crew, Parcel, Turns
from rocke.tile._convert import convert_layout, relayout, store_coalesced
from rocke.tile._debug import Shown, debug_assert, debug_print, watch
from rocke.tile._drawing import draw
from rocke.tile._gathered import GatheredView
from rocke.tile._global import coalesced, load_tile, store_tile, tile_loader
from rocke.tile._jobs import Job, Walk, Workgroup, run_jobs
from rocke.tile._keys import argmax, argmin
from rocke.tile._mma import Mma, Product
from rocke.tile._outbox import Outbox
from rocke.tile._pacing import Deferred
from rocke.tile._paged import PagedView
from rocke.tile._pipeline import Schedule, Stream, pipeline
from rocke.tile._reduce import reduce, reduce_across_waves, reduce_in_threads
from rocke.tile._ring import Ring, take
from rocke.tile._route import Route
from rocke.tile._scan import scan
from rocke.tile._shared import Loan, Pending, SharedTile, Slot, copy_atom, shared_memory, wait
from rocke.tile._sort import sort, top_k
from rocke.tile._tile import Tile
from rocke.tile._view import Mapped, TensorView

__all__ = [
    "Channel", "Crew", "Deferred", "GatheredView", "Job", "Loan", "Mapped", "Mma", "Outbox",
    "PagedView", "Parcel", "Pending", "Product", "Ring", "Route", "Schedule", "SharedTile", "Shown",
    "Slot", "Stream", "TensorView", "Tile", "Turns", "Walk", "Workgroup", "argmax", "argmin",
    "atomic_tile", "coalesced", "convert_layout", "copy_atom", "debug_assert", "debug_print",
    "dense", "draw", "is_first_copy", "load_tile", "padded", "panel_box", "panels", "pipeline",
    "reduce", "reduce_across_waves", "reduce_in_threads", "relayout", "run_jobs", "scan",
    "shared_memory", "sort", "store_coalesced", "store_tile", "swizzled", "take", "tile_loader",
    "top_k", "wait", "watch",
]  # fmt: skip
