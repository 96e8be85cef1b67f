"""Finds a call's results with no memory and no launch, by the family's own binding."""

from __future__ import annotations

import contextlib
import numbers
import operator
from collections.abc import Callable, Collection
from typing import Any

import torch
from attrs import frozen
from torch import Tensor

import rocke
from rocke.plugin import Placeholder, dtype_name
from rocke_torch._arguments import torch_dtype
from rocke_torch._bridge import arch_of, require_one_device

_UNKNOWN_SIZE = 128
_EQUALITIES = (operator.eq, operator.ne)
_LEAST_LIMIT = 2**24
"""A comparison with so large a constant checks a limit. As a guard, it would fail an export."""


def size_hint(size: Any) -> Any:
    """The size that it had when the graph was traced, or a usual one. This adds no guard."""
    if not isinstance(size, torch.SymInt):
        return size
    if size.node.hint is not None:
        return int(size.node.hint)
    return int(size.node.expr.subs(dict.fromkeys(size.node.expr.free_symbols, _UNKNOWN_SIZE)))


@numbers.Integral.register
class _Size:
    """A symbolic integer. Comparing it adds a guard, unless it depends on data.

    Without a guard, the answer is that for its hint, and the real call checks the real size.
    """

    def __init__(self, symbol: Any) -> None:
        self.symbol = symbol

    @classmethod
    def of(cls, value: Any) -> Any:
        """The value, or the tuple for a list, with this class in place of torch's symbols."""
        if isinstance(value, list):
            return tuple(map(cls.of, value))
        return cls(value) if isinstance(value, torch.SymInt) else value

    def needs_guard(self, comparison: Callable[..., Any], other: Any) -> bool:
        return type(other) is not int or abs(other) < _LEAST_LIMIT

    def __repr__(self) -> str:
        return str(self.symbol)

    def __index__(self) -> int:
        return int(self.symbol)

    def __bool__(self: Any) -> Any:
        return self != 0

    def __abs__(self: Any) -> Any:
        return self if self >= 0 else 0 - self

    def __neg__(self: Any) -> Any:
        return 0 - self


class _UnorderedSize(_Size):
    """A size of a call whose results' forms do not depend on which of two sizes is the larger."""

    def needs_guard(self, comparison: Callable[..., Any], other: Any) -> bool:
        return comparison in _EQUALITIES


def _symbol(value: Any) -> Any:
    return value.symbol if isinstance(value, _Size) else value


def _method(function: Callable[..., Any], order: int) -> Callable[..., Any]:
    def method(self: _Size, other: Any) -> Any:
        if not isinstance(other, numbers.Real):
            return NotImplemented
        operands = (self.symbol, _symbol(other))[::order]
        if not isinstance(result := function(*operands), torch.SymBool):
            return self.of(result)
        if result.node.hint is not None and self.needs_guard(function, other):
            return bool(result)
        if result.node.hint is None and function in _EQUALITIES and size_hint(_symbol(other)) > 1:
            return function is operator.eq  # Sizes that must agree are taken to agree.
        return function(*map(size_hint, operands))

    return method


for _name in ("add", "sub", "mul", "floordiv", "mod", "pow", "eq", "ne", "lt", "le", "gt", "ge"):
    setattr(_Size, f"__{_name}__", _method(getattr(operator, _name), 1))
    setattr(_Size, f"__r{_name}__", _method(getattr(operator, _name), -1))


@frozen(eq=False)
class _Storage:
    """The fake tensor behind a placeholder."""

    source: Tensor
    sizes: type[_Size]
    device = None

    def placeholder(self, *, writable: bool = True) -> Placeholder:
        tensor, dtype = self.source, str(self.source.dtype).removeprefix("torch.")
        with contextlib.suppress(rocke.ArgumentError):
            dtype = dtype_name(dtype)
        return Placeholder(
            dtype=dtype,
            itemsize=tensor.itemsize,
            shape=self.sizes.of(list(tensor.shape)),
            strides=self.sizes.of([stride * tensor.itemsize for stride in tensor.stride()]),
            writable=writable,
            storage=self,
        )

    def allocate(self, shape: tuple[int, ...], dtype: str, transposed: bool) -> Placeholder:
        turned = (*shape[:-2], shape[-1], shape[-2]) if transposed else shape
        is_own = f"torch.{dtype}" == str(self.source.dtype)  # rocKE may have no name for it.
        kind = None if is_own else torch_dtype(dtype)
        made = self.source.new_empty([*map(_symbol, turned)], dtype=kind)
        return _Storage(made.mT if transposed else made, self.sizes).placeholder()

    def native(self, tensor: Any) -> Any:
        return self.source


@frozen
class FakeCaller:
    """`call`, for fake or meta tensors. It also gets a call with one of those among real ones.

    Attributes:
        read_only: The tensors that the op's schema does not let it write.
        guards_order: A result's shape may depend on which of two sizes is the larger.
    """

    read_only: Collection[str]
    guards_order: bool

    def __call__(self, function: Callable[..., Any], first: Tensor, named: dict[str, Any]) -> Any:
        require_one_device(named)
        emulate = named.pop("emulate")
        if not named.get("arch"):  # A result's type may be the target's own.
            has_gpu = first.is_cuda and torch.cuda.is_available()
            named["arch"] = arch_of(first.device, None) if has_gpu else emulate
        sizes = _Size if self.guards_order else _UnorderedSize
        for name, value in named.items():
            if isinstance(value, Tensor):
                value = _Storage(value, sizes).placeholder(writable=name not in self.read_only)
            named[name] = sizes.of(value)
        return function(**named)
