"""A user's array as a family sees it, whichever library and device it comes from."""

from __future__ import annotations

import math
import types
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from attrs import evolve, frozen

from rocke.plugin._backend import Device

_MAX_OVERLAP_WORK: Any = 2**16  # NumPy takes any count, but its stubs only 0 and -1


class Storage(Protocol):
    """The user's object behind a tensor and its views."""

    @property
    def source(self) -> Any: ...

    @property
    def device(self) -> Device | None:
        """None for host memory."""

    def allocate(self, shape: tuple[int, ...], dtype: str, transposed: bool) -> Tensor: ...

    def native(self, tensor: Tensor) -> Any:
        """A view of it that the library can assign to and from."""


@frozen(kw_only=True, eq=False)
class Tensor:
    """Strides count bytes. `dtype` is rocKE's name for it if there is one, else the library's."""

    address: int
    dtype: str
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    writable: bool
    storage: Storage

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bounds(self) -> tuple[int, int]:
        """The lowest address, and the one after the highest."""
        if not self.size:
            return self.address, self.address
        spans = [(n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True)]
        low, high = sum(s for s in spans if s < 0), sum(s for s in spans if s > 0)
        return self.address + low, self.address + high + self.itemsize

    def may_overlap(self, other: Tensor) -> bool:
        """Whether they share a byte. Strides too irregular to decide in moments count as yes."""
        (low, high), (other_low, other_high) = self.bounds, other.bounds
        if max(low, other_low) >= min(high, other_high):
            return False
        return np.may_share_memory(self._outline(), other._outline(), _MAX_OVERLAP_WORK)

    def may_overlap_itself(self) -> bool:
        """Whether two of its elements share a byte, as `may_overlap` decides it."""
        pairs = zip(self.shape, self.strides, strict=True)
        reach = self.itemsize
        inner: list[tuple[int, int]] = []
        for stride, size in sorted((abs(stride), size) for size, stride in pairs if size > 1):
            if stride < reach and self.size:
                first = self.view([n for n, _ in inner], [step for _, step in inner])
                rest = first.view((*first.shape, size - 1), (*first.strides, stride))
                if first.may_overlap(evolve(rest, address=self.address + stride)):
                    return True
            reach += stride * (size - 1)
            inner.append((size, stride))
        return False

    def _outline(self) -> Any:
        """An array at its addresses, which may be a device's: its elements must not be read."""
        form = {"shape": self.shape, "strides": self.strides, "typestr": f"|V{self.itemsize}"}
        interface = {**form, "version": 3, "data": (self.address, True)}
        return np.asarray(types.SimpleNamespace(__array_interface__=interface))

    def view(self, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
        """The same memory, from the same first element."""
        return evolve(self, shape=tuple(shape), strides=tuple(strides))

    def empty(self, shape: Sequence[int], dtype: str, *, transposed: bool = False) -> Tensor:
        """A new, dense tensor of the same library and device. Its last axes may be `transposed`."""
        return self.storage.allocate(tuple(shape), dtype, transposed)


@frozen(kw_only=True, eq=False)
class Placeholder(Tensor):
    """A tensor with no memory, for a compiler that traces a program. Its sizes may be symbolic.

    Given these, `rocke.run` checks the arguments and has `storage` allocate the results, and then
    returns them with no dispatch and no launch.
    """

    address: int = 0

    def may_overlap(self, other: Tensor) -> bool:
        return False

    def may_overlap_itself(self) -> bool:
        return False
