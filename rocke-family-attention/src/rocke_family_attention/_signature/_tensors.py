"""The kinds of tensor in attention's signature, with the sizes and strides that each can state.

The axes are b (the batch), q (queries), k (keys), h (query heads), g (KV heads) and d (features).
Packed sequences have a batch stride of 0. A paged cache has its pages along b. The tensors that
choose blocks count those along q and k.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rocke.expr import Condition, Expr, Term, field, gcd, maximum, minimum, where
from rocke.family import ALIGNMENT, Declaration, In, Out, is_distinct
from rocke.plugin import Axis, Fact, Input, Tensor

FP8 = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
FLOATS = ("fp32", "fp16", "bf16")
DATA = (*FLOATS, *FP8)
PRODUCTS = ("", "fp8", "int8")
GRADIENTS = {"dout": "out", "dq": "q", "dk": "k", "dv": "v"}

MAX_SIZE = 2**29
"""Kernels count positions in 32 bits, and add a window to them."""

_SIZES = {"b": "batch", "q": "seqlen_q", "k": "seqlen_k", "h": "nhead_q", "g": "nhead_k"}
_SIZES["d"] = "hdim_q"


def primal(tensor: str) -> str:
    """The tensor itself, or the one of which it is the gradient."""
    return GRADIENTS.get(tensor, tensor)


def has(*names: str) -> Expr:
    """Whether a problem has any of these optional tensors."""
    return functools.reduce(operator.or_, (field(f"inputs.{name}") != "" for name in names))


IS_PAGED, IS_SPARSE = field("page_size") > 0, has("block_mask", "block_indices")
PACKED = {"q": has("cu_seqlens_q"), "k": has("cu_seqlens_k") & ~IS_PAGED}
"""Whether the sequences on each side lie one after another, with no padding."""
IS_BHSD = (field("layout") == "BHSD") & ~PACKED["q"] & ~IS_PAGED


class Strided(In):
    """A tensor with its own size and stride along each axis. By default it is optional and dense.

    Args:
        sizes: The default sizes that are not the problem's own. None may be smaller.
        free: By axis, when any size will do, as only numbers on the device say what is used.
        like: An earlier tensor, whose first two sizes this one has.
        number: The type of a plain number that a call may pass in its place.
    """

    is_vectorised = False
    sized_axes = ()

    def __init__(
        self,
        axes: str,
        *,
        sizes: Mapping[str, Term] | None = None,
        free: Mapping[str, Term] | None = None,
        like: Strided | None = None,
        number: type | None = None,
        **options: Any,
    ) -> None:
        super().__init__(axes, **{"optional": True, **options})
        self.number, self._like, self._free = number, like, free or {}
        shared = {axis: like.size(axis) for axis in like.axes[:2]} if like else {}
        self._sizes: dict[str, Term] = {axis: field(_SIZES[axis]) for axis in self.axes}
        self._sizes |= {**shared, **(sizes or {})}
        self._side: str = like._side if like else ""
        """The side, q or k, of a tensor whose rows are packed when that side's are."""

    @property
    def alignment(self) -> Term:
        shared = maximum(gcd(field("alignment"), ALIGNMENT), self.itemsize)
        return shared if self.is_vectorised else self.itemsize

    def size(self, axis: str) -> Expr:
        return field(f"{self.name}_size_{axis}")

    def vector(self, most: int) -> Expr:
        """The elements in its longest access, up to `most`. An empty tensor has no accesses."""
        sizes, (*outer, step) = [*map(self.size, self.axes)], map(self.stride, self.axes)
        alignment = gcd(field("alignment"), ALIGNMENT)
        aligned = where(alignment == ALIGNMENT, most, maximum(alignment // self.itemsize, 1))
        whole = where(step == 1, gcd(aligned, sizes[-1], *outer), 1)
        return where(minimum(*sizes, 1) == 0, most, whole)

    def _default_stride(self, axis: str) -> Term:
        return self.dense_stride(axis)

    def _size_steps(self) -> Iterator[Declaration]:
        for axis in self.axes:
            yield Input(f"{self.name}_size_{axis}", default=self._sizes[axis], least=0)

    def steps(self) -> Iterator[Declaration]:
        yield from self._size_steps()
        for axis in self.axes:
            yield Input(f"{self.name}_stride_{axis}", default=self._default_stride(axis))
        if self._side:
            yield Fact(f"{self.name}_stride_b", where(PACKED[self._side], 0, self.stride("b")))
        yield from map(self._coverage, self.axes)
        if self.is_output:
            sizes = [where(PACKED[self._side], 1, self.size("b")), *map(self.size, self.axes[1:])]
            holds = is_distinct(sizes, [*map(self.stride, self.axes)])
            reason = f"{self.name} overlaps itself; set all its strides, or none"
            yield self._if_given(holds, reason)

    def _if_given(self, holds: Expr, reason: str) -> Condition:
        return Condition(where(self.is_given, holds, True) if self.is_optional else holds, reason)

    def _coverage(self, axis: str) -> Condition:
        size, stride = (f"{self.name}_{what}_{axis}" for what in ("size", "stride"))
        holds = (field(size) >= self._sizes[axis]) | self._free.get(axis, False)
        reason = f"{size} is {{{size}}}, too few for the problem"
        if self.is_broadcast and axis != "k":
            holds, reason = holds | (field(stride) == 0), f"{reason}; to broadcast, make {stride} 0"
        return self._if_given(holds, reason)

    def extent(self) -> Sequence[Axis]:
        return [self._extent_along(axis) for axis in self.axes]

    def _extent_along(self, axis: str) -> Axis:
        size, is_bound = self.size(axis), self._is_bound(axis)
        if self._side and axis == "b":
            size = where(PACKED[self._side], 1, size)
        elif axis == self._side:
            is_counted = PACKED[axis] & (field(f"total_{axis}") > 0)
            size = where(is_counted, field(f"total_{axis}"), size)
            is_bound = where(is_counted, False, is_bound)
        return Axis(size, self.stride(axis), is_bound=is_bound)

    def _is_bound(self, axis: str) -> Term:
        """Whether its size is a default that it need not reach.

        Where a default stride follows from a default size, the tensor must have that size.
        """
        source = self._like or self
        if not isinstance(is_free := source._free.get(axis), Expr):
            return False
        if place := self.axes.index(axis):
            is_outermost = PACKED[axis] if place == 1 and self._side else False
            is_free &= field(f"stated.{self.name}_stride_{self.axes[place - 1]}") | is_outermost
        own, theirs = (field(f"stated.{primal(x.name)}_size_{axis}") for x in (self, source))
        return is_free & ~(own | theirs)

    def state(self, array: Tensor, fields: dict[str, Any]) -> None:
        is_filled = array.size > 0
        for axis, size, stride in zip(self.axes, array.shape, array.strides, strict=True):
            step = stride // array.itemsize if is_filled and size > 1 else 0
            fields[f"{self.name}_size_{axis}"], fields[f"{self.name}_stride_{axis}"] = size, step
        if is_filled and self.is_vectorised:
            fields["alignment"] = math.gcd(fields.get("alignment", ALIGNMENT), array.address)


class Main(Strided):
    """q, k, v or out. Unless it is packed or paged, it lies in the problem's layout.

    Args:
        written: When kernels write it, though it is an input.
    """

    is_vectorised = True

    def __init__(self, axes: str, *, written: Term = False, **options: Any) -> None:
        super().__init__(axes, optional=False, **options)
        self._side, self.is_written = self.axes[1], self.is_output or written

    def _default_stride(self, axis: str) -> Term:
        b, position, head, d = self.axes
        by_head = self.dense_stride(axis, (b, head, position, d))
        return where(IS_BHSD & ~PACKED[position], by_head, self.dense_stride(axis))


class Gradient(Main):
    """The gradient of a main tensor, which has that one's sizes."""

    def __init__(self, of: Main, **options: Any) -> None:
        super().__init__(" ".join(of.axes), like=of._like or of, **options)
        self._sizes = {axis: of.size(axis) for axis in of.axes}

    def _size_steps(self) -> Iterator[Declaration]:
        return (Fact(f"{self.name}_size_{axis}", self._sizes[axis]) for axis in self.axes)


class Mask(Strided):
    """The mask. It is read in runs of keys, as far as its own alignment allows."""

    @property
    def alignment(self) -> Term:
        return maximum(field("mask_run"), 1) * self.itemsize

    def state(self, array: Tensor, fields: dict[str, Any]) -> None:
        super().state(array, fields)
        fields["mask_alignment"] = math.gcd(ALIGNMENT, array.address if array.size else 0)


class StridedOut(Strided, Out):
    """A result with an entry for each query."""


class MainOut(Main, Out):
    """The result."""


class GradientOut(Gradient, Out):
    """A gradient that the backward pass writes."""
