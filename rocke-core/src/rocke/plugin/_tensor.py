"""A user's array as a family sees it, whichever library and device it comes from."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Protocol

from attrs import evolve, frozen

from rocke.plugin._backend import Device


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
        (low, high), (other_low, other_high) = self.bounds, other.bounds
        return max(low, other_low) < min(high, other_high)

    def view(self, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
        """The same memory, from the same first element."""
        return evolve(self, shape=tuple(shape), strides=tuple(strides))

    def empty(self, shape: Sequence[int], dtype: str, *, transposed: bool = False) -> Tensor:
        """A new, dense tensor of the same library and device. Its last axes may be `transposed`."""
        return self.storage.allocate(tuple(shape), dtype, transposed)
