"""Reads what users pass to the functions. `torch.compile` can trace all of it."""

from __future__ import annotations

import inspect
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

import rocke
from rocke.plugin import numpy_dtype
from rocke_family_attention.conventions import flag, integer, scalar

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)


def namesake(original: Callable[..., Any], body: Callable[..., Any]) -> Callable[..., Any]:
    """A function with the name and the parameters of a family's, and `emulate`.

    `body` gets every argument by name, the defaults too.
    """
    parameters = [*inspect.signature(original).parameters.values()]
    parameters.append(inspect.Parameter("emulate", inspect.Parameter.KEYWORD_ONLY, default=None))
    signature, names = inspect.Signature(parameters), [each.name for each in parameters]
    positional = [each.name for each in parameters if each.kind != each.KEYWORD_ONLY]
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}

    def function(*arguments: Any, **keywords: Any) -> Any:
        given = dict(zip(positional, arguments, strict=False), **keywords)
        named = {**defaults, **given}
        is_whole = len(named) == len(names) and not set(keywords) - set(names)
        if not is_whole or len(given) != len(arguments) + len(keywords):
            signature.bind(*arguments, **keywords)  # It raises Python's usual TypeError.
        return body(**named)

    # Dynamo limits the compilations of each code object, so each function needs its own.
    function.__code__ = function.__code__.replace(co_name=original.__name__)
    function.__name__ = function.__qualname__ = original.__name__
    function.__doc__, function.__module__ = original.__doc__, "rocke_torch"
    vars(function)["__signature__"] = signature
    return function


def read_argument(name: str, value: Any, kind: str, like: Tensor, may_be_number: bool) -> Any:
    """The value as that type of a schema. A number in place of a tensor goes to `like`'s device."""
    if kind == "Tensor":
        if may_be_number and isinstance(value, numbers.Real | torch.SymInt | torch.SymFloat):
            return like.new_full((), value, dtype=torch.float32)
        if not isinstance(value, Tensor):
            wanted = "a number or a torch tensor" if may_be_number else "a torch tensor"
            raise rocke.ArgumentError(f"{name} is a {type(value).__name__}; pass {wanted}")
        return value
    if kind == "ScalarType":
        return torch_dtype(value)
    if kind == "SymInt[]":
        if not isinstance(value, list | tuple | range):
            raise rocke.ArgumentError(f"{name} is {value!r:.40}; pass a sequence of integers")
        return tuple(integer(name, each) for each in value)
    readers = {"SymInt": integer, "float": scalar, "bool": flag}
    return readers[kind](name, value) if kind in readers else value


def torch_dtype(dtype: object) -> torch.dtype:
    """torch's type, for any spelling that rocKE takes."""
    if isinstance(dtype, torch.dtype):
        return dtype
    found = np.dtype(bool) if dtype == "bool" else numpy_dtype(dtype)
    return getattr(torch, found.names[0] if found.names else found.name)  # fp4 pairs are a record


def require_tensors(**values: object) -> None:
    for name, value in values.items():
        if not isinstance(value, Tensor):
            raise rocke.ArgumentError(f"{name} is a {type(value).__name__}; pass a torch tensor")


def autocast(tensor: Tensor) -> Tensor:
    """The tensor as autocast gives it to PyTorch's own matrix products."""
    if not torch._C._is_any_autocast_enabled():
        return tensor
    kind = tensor.device.type
    if tensor.dtype in FLOATS and kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind):
        return tensor.to(torch.get_autocast_dtype(kind))
    return tensor


def broadcast_to(name: str, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A view with that shape, whose gradient autograd sums."""
    pairs = zip(tensor.shape[::-1], shape[::-1], strict=False)
    if tensor.dim() > len(shape) or any(has != want and has != 1 for has, want in pairs):
        raise rocke.ArgumentError(
            f"{name} of shape {tuple(tensor.shape)} does not broadcast to {shape}"
        )
    return tensor.expand(shape)


def broadcast_shapes(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    """The shape that they broadcast to, if they do. `broadcast_to` finds those that do not."""
    common = [1] * max(len(shape) for shape in shapes)
    for shape in shapes:
        for axis in range(-len(shape), 0):
            if common[axis] == 1:
                common[axis] = shape[axis]
    return tuple(common)


def with_unit_stride(tensor: Tensor, axes: int = 1) -> Tensor:
    """The tensor, or a copy, with a stride of 1 on one of its last axes, as the fast kernels need.

    The gradient of a sum, for one, is a single element with strides of 0.
    """
    if tensor._is_zerotensor():  # Such a gradient has no memory at all.
        return tensor.new_zeros(tensor.shape)
    return tensor if 1 in tensor.stride()[-axes:] else tensor.contiguous()
