"""How many workgroups each kernel has, and the sizes that the per-element kernels run over."""

from __future__ import annotations

import functools
import operator

from rocke.expr import Expr, Term, ceil_div, field, minimum, where
from rocke_family_attention._spec._forward import MAX_SPLITS

THREADS = 256
"""The threads in a workgroup of any kernel but the tiled ones."""

PARTS_PER_THREAD = 8
"""The parts of a split that one thread merges."""

_CLEARED_ROWS = 16
"""A workgroup clears so many rows, until there is one for each compute unit."""

GROUP = field("nhead_q") // field("nhead_k")
ROWS = field("seqlen_q") * GROUP

# The facts that give a per-element kernel's sequences, and then its other indices.
OVER_RESULTS = ("batch", "seqlen_q", "nhead_q", "hdim_v")
OVER_PARTS = (*OVER_RESULTS[:-1], "row_threads")
OVER_KEYS = ("batch", "nhead_k", "key_stride")
OVER_LISTS = ("batch", "nhead_q", "row_tiles")
OVER_NEW = {
    "q": ("batch", "seqlen_q", "nhead_q", "hdim_q"),
    "k": ("batch", "appended", "nhead_k", "hdim_q"),
    "v": ("batch", "appended", "nhead_k", "hdim_v"),
}
OVER_GRADIENTS = {
    "dq": ("batch", "seqlen_q", "nhead_q", "hdim_q"),
    "dk": ("batch", "seqlen_k", "nhead_k", "hdim_q"),
    "dv": ("batch", "seqlen_k", "nhead_k", "hdim_v"),
}


def per_element_grid(over: tuple[str, ...], **derived: Term) -> Expr:
    """The workgroups of a kernel over these facts. Those that the problem lacks are `derived`."""
    sizes = (derived.get(name, field(name)) for name in over[2:])
    return field(over[0]) * ceil_div(functools.reduce(operator.mul, sizes, field(over[1])), THREADS)


def row_tiles(tile_q: Expr | int, packed: Expr | int) -> Expr:
    """The forward pass's work tiles, before any split."""
    packs = field("batch") * (field("nhead_q") // packed)
    return packs * ceil_div(field("seqlen_q") * packed, tile_q)


def persistent_grid(work_tiles: Expr) -> Expr:
    """A persistent workgroup takes its work tiles in pairs."""
    return minimum(ceil_div(work_tiles, 2), field("target.compute_units"))


def clearing_workgroups(rows: Expr) -> Expr:
    """How many workgroups share the clearing of a result of so many rows."""
    return minimum(ceil_div(rows, _CLEARED_ROWS), field("target.compute_units"))


def merge_arguments(splits: Term) -> dict[str, Term]:
    """The rounds in which lanes exchange their parts, and the threads that merge one row."""
    rounds: Term = 0
    threads = features = ceil_div(field("hdim_v"), 32) * 32
    for n in range(1, (MAX_SPLITS // PARTS_PER_THREAD).bit_length()):
        is_needed = operator.gt(splits, PARTS_PER_THREAD << (n - 1))
        rounds = where(is_needed, n, rounds)
        threads = where(is_needed, features * 2**n, threads)
    return {"merge_rounds": rounds, "row_threads": threads}
