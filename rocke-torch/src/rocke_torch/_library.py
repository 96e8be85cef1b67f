"""What all the ops share: their registration, and autocast."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

import rocke


def define(
    name: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    *,
    save: Callable[..., None] | None = None,
    backward: Callable[..., Any] | None = None,
    writes: tuple[str, ...] = (),
) -> None:
    """Makes `torch.ops.rocke.<name>`, with the schema of the kernel's annotations."""

    def refuse(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise rocke.UnsupportedError(
            f"rocke::{name} has no gradient; detach its inputs, or use PyTorch's own op here"
        )

    op = torch.library.custom_op(f"rocke::{name}", kernel, mutates_args=writes)
    op.register_fake(fake)
    if not writes:  # torch takes no formula for those, and refuses their gradients itself
        op.register_autograd(backward or refuse, setup_context=save)


def autocast(tensor: Tensor) -> Tensor:
    """As autocast gives it to PyTorch's own matrix products."""
    kind = tensor.device.type
    is_eligible = tensor.dtype in (torch.float32, torch.float16, torch.bfloat16)
    if is_eligible and kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind):
        return tensor.to(torch.get_autocast_dtype(kind))
    return tensor


def spread(name: str, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Broadcast."""
    pairs = zip(tensor.shape[::-1], shape[::-1], strict=False)
    if tensor.dim() > len(shape) or any(has != want and has != 1 for has, want in pairs):
        raise rocke.ArgumentError(
            f"{name} of shape {tuple(tensor.shape)} does not broadcast to {shape}"
        )
    return tensor.expand(shape)


def common_shape(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    """What they broadcast to, if they do. `spread` finds those that do not."""
    common = [1] * max(len(shape) for shape in shapes)
    for shape in shapes:
        for axis in range(-len(shape), 0):
            if common[axis] == 1:
                common[axis] = shape[axis]
    return tuple(common)


def require_numbers(**values: object) -> None:
    """An op would read a tensor's value and forget its gradient."""
    for name, value in values.items():
        if isinstance(value, Tensor):
            raise rocke.ArgumentError(f"{name} is a tensor; pass a Python number")


def packed(tensor: Tensor, axes: int = 1) -> Tensor:
    """With neighbours adjacent along one of the last axes, which the fast kernels need.

    The gradient of a sum, for one, is a single element with strides of 0.
    """
    return tensor if 1 in tensor.stride()[-axes:] else tensor.contiguous()
