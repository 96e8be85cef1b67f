"""Where attention's tensors lie and which are written, for the C runtime to check for overlap."""

from __future__ import annotations

from collections.abc import Mapping

from rocke.expr import Term, field, where
from rocke.plugin import Axis, Extent
from rocke_family_attention._facts import (
    IS_PAGED,
    PACKED_K,
    PACKED_Q,
    element_bytes,
    has,
)
from rocke_family_attention._tensors import FORMS, GRADIENTS, primal, stored_type

_SIZED_BY = {"out": "q", "lse": "q", "v": "k"}
"""Whose sizes a tensor has, unless it is given its own."""


def _is_bound(tensor: str, axis: str) -> Term:
    """Whether its size is a default that the tensor need not reach.

    Where a default stride follows from a default size, the tensor must have that size.
    """
    like = primal(tensor)
    source = _SIZED_BY.get(like, like)
    may_be_short = has("cu_seqlens_k", "seqused_k")
    if "b" in FORMS[like].axes:
        may_be_short &= field(f"stated.{tensor}_stride_b")
    is_open = {
        ("q", "q"): PACKED_Q & (field("stated.lse_stride_h") if like == "lse" else True),
        ("k", "b"): IS_PAGED | has("cache_batch_idx"),
        ("k", "k"): PACKED_K | (may_be_short & ~IS_PAGED),
        ("block_table", "b"): has("cache_batch_idx"),
        ("block_table", "k"): may_be_short,
    }.get((source, axis))
    if is_open is None:
        return False
    return is_open & ~(field(f"stated.{like}_size_{axis}") | field(f"stated.{source}_size_{axis}"))


def _extent(tensor: str, is_written: Term, totals: str) -> Extent:
    """`totals` names the sides, of q and k, whose packed rows the problem can count."""
    like = primal(tensor)
    side = _SIZED_BY.get(like, like)
    is_packed = {"q": PACKED_Q, "k": PACKED_K}.get(side)
    axes = []
    for axis in FORMS[like].axes:
        size, is_bound = field(f"{tensor}_size_{axis}"), _is_bound(tensor, axis)
        if axis == "b" and is_packed is not None:
            size = where(is_packed, 1, size)
        if axis == side and is_packed is not None and side in totals:
            is_counted = is_packed & (field(f"total_{side}") > 0)
            size = where(is_counted, field(f"total_{side}"), size)
            is_bound = where(is_counted, False, is_bound)
        axes.append(Axis(size, field(f"{tensor}_stride_{axis}"), is_bound=is_bound))
    only, *others = FORMS[like].dtypes  # the backward pass has an lse that `inputs` does not list
    itemsize = element_bytes(tensor) if others else stored_type(only).bytes
    return Extent(itemsize=itemsize, axes=axes, is_written=is_written)


_APPENDS = field("appended") > 0
_WRITTEN: Mapping[str, Term] = {
    "out": True,
    "lse": True,
    "k": _APPENDS,
    "v": _APPENDS,
    "q": has("q_unrotated"),
}

EXTENTS = {tensor: _extent(tensor, _WRITTEN.get(tensor, False), "q") for tensor in FORMS}
BACKWARD_EXTENTS = {
    tensor: _extent(tensor, tensor in GRADIENTS and tensor != "dout", "qk")
    for tensor in (*FORMS, *GRADIENTS)
}
