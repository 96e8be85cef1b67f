"""What all the ops share: their registration, and autocast."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import rocke

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)


def define(
    name: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    *,
    save: Callable[..., None] | None = None,
    backward: Callable[..., Any] | None = None,
    writes: tuple[str, ...] = (),
    schema: str | None = None,
) -> None:
    """Makes `torch.ops.rocke.<name>`, by default with the schema of the kernel's annotations."""

    def save_shapes(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.shapes = [x.shape if isinstance(x, Tensor) else None for x in inputs]

    def refuse(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        refusal = torch.ops.rocke._refuse_gradient(gradients, name)
        # The dispatcher drops trailing arguments that have their defaults.
        pairs = zip(ctx.shapes, ctx.needs_input_grad, strict=False)
        return tuple(refusal.expand(shape) if is_needed else None for shape, is_needed in pairs)

    def checked_fake(*arguments: Any) -> Any:
        """It also serves a call with one meta tensor among real ones, and would give garbage."""
        if len(devices := {str(x.device) for x in arguments if isinstance(x, Tensor)}) > 1:
            raise rocke.ArgumentError(
                f"the tensors are on {' and '.join(sorted(devices))}; move them to one device"
            )
        return fake(*arguments)

    op = torch.library.custom_op(f"rocke::{name}", kernel, mutates_args=writes, schema=schema)
    op.register_fake(checked_fake)
    if not writes:  # torch takes no formula for those
        op.register_autograd(backward or refuse, setup_context=save or save_shapes)


def _refuse_gradient(gradients: list[Tensor], name: str) -> Tensor:
    """An op, since `torch.compile` traces a backward pass even if it will never run."""
    raise rocke.UnsupportedError(
        f"rocke::{name} has no gradient; detach its inputs, or use PyTorch's own ops here"
    )


torch.library.custom_op("rocke::_refuse_gradient", _refuse_gradient, mutates_args=()).register_fake(
    lambda gradients, name: gradients[0].new_empty(())
)


def autocast(tensor: Tensor) -> Tensor:
    """As autocast gives it to PyTorch's own matrix products."""
    kind = tensor.device.type
    if tensor.dtype in FLOATS and kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind):
        return tensor.to(torch.get_autocast_dtype(kind))
    return tensor


def spread(name: str, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Broadcast."""
    require_tensors(**{name: tensor})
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


def require_tensors(**values: object) -> None:
    for name, value in values.items():
        if not isinstance(value, Tensor):
            raise rocke.ArgumentError(f"{name} is a {type(value).__name__}; pass a torch tensor")


def tensor_of(name: str, value: Any, like: Tensor) -> Tensor | None:
    """An op's argument has one type, so a number that may be a tensor becomes one."""
    if value is None or isinstance(value, Tensor):
        return value
    if not isinstance(value, numbers.Real | torch.SymInt | torch.SymFloat):
        raise rocke.ArgumentError(
            f"{name} is a {type(value).__name__}; pass a number or a torch tensor"
        )
    return like.new_full((), value, dtype=torch.float32)


def refuse_gradients(what: str, *inputs: object) -> None:
    """Before the call, since autograd keeps no history of what an op writes in place."""
    if torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in inputs):
        raise rocke.UnsupportedError(
            f"{what} has no gradient; call it under torch.no_grad(), or detach its inputs"
        )


def packed(tensor: Tensor, axes: int = 1) -> Tensor:
    """With neighbours adjacent along one of the last axes, which the fast kernels need.

    The gradient of a sum, for one, is a single element with strides of 0.
    """
    return tensor if 1 in tensor.stride()[-axes:] else tensor.contiguous()
