"""Calls rocKE's functions on tensors: a GPU's as they are, and a CPU's on the emulator."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

import rocke
from rocke.plugin import numpy_dtype


def as_array(tensor: Tensor) -> Any:
    """Over the same memory. torch cannot export the types that NumPy has only from ml_dtypes."""
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy().view(numpy_dtype(tensor.dtype))
    if tensor.is_floating_point() and tensor.itemsize == 1:
        return tensor.detach().view(torch.uint8).numpy().view(numpy_dtype(tensor.dtype))
    return tensor.detach().numpy()


def as_tensor(array: np.ndarray[Any, Any]) -> Tensor:
    """Over the same memory. Pairs of fp4 are a record in NumPy, whose field has the type's name."""
    bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
    return bits.view(getattr(torch, (array.dtype.names or [array.dtype.name])[0]))


def arch_of(device: torch.device, emulate: str | None) -> str:
    """The target that serves a device. Raises a `RockeError` if none does."""
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        name = gpu.gcnArchName if torch.version.hip else f"sm{gpu.major}{gpu.minor}"
        return rocke.get_target(name).name
    if device.type == "cpu" and emulate is not None:
        return rocke.get_target(emulate).name
    remedy = ", or pass emulate='gfx950' to run them on the emulator" * (device.type == "cpu")
    raise rocke.UnsupportedError(f"the tensors are on {device}; move them to a GPU{remedy}")


def in_forward_mode() -> bool:
    return bool(forward_ad._current_level >= 0)


def require_one_device(named: dict[str, Any]) -> None:
    if len(devices := {str(x.device) for x in named.values() if isinstance(x, Tensor)}) > 1:
        raise rocke.ArgumentError(
            f"the tensors are on {' and '.join(sorted(devices))}; move them to one device"
        )


def call(function: Callable[..., Any], first: Tensor, named: dict[str, Any]) -> Any:
    """`function(**named)`, wherever the tensor `first` is.

    Of `named`, `emulate` is for CPU tensors alone. `arch` is for those too; a GPU must be of it.
    """
    if in_forward_mode():  # torch would take the result's tangent for zero
        raise rocke.UnsupportedError("rocKE's ops have no forward-mode derivative; use backward")
    emulate = named.pop("emulate", None)
    if first.is_cuda:
        return function(**named)

    def restore(value: Any) -> Any:
        return as_tensor(value) if isinstance(value, np.ndarray) else value

    require_one_device(named)
    arch = named.get("arch")
    if emulate and arch and arch_of(first.device, emulate) != arch_of(first.device, arch):
        raise rocke.ArgumentError(f"emulate is {emulate!r}, but arch is {arch!r}; pass one of them")
    named["arch"] = arch_of(first.device, arch if emulate is None else emulate)
    with rocke.emulate():
        result = function(
            **{x: as_array(y) if isinstance(y, Tensor) else y for x, y in named.items()}
        )
    return tuple(map(restore, result)) if isinstance(result, tuple) else restore(result)
