"""Calls rocKE's functions on tensors: a GPU's as they are, and a CPU's on the emulator."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

import rocke

_BITS = {1: torch.uint8, 2: torch.int16}


def _name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def as_array(tensor: Tensor) -> Any:
    """Over the same memory. torch cannot export the types that NumPy has only from ml_dtypes."""
    if extension := getattr(ml_dtypes, _name(tensor.dtype), None):
        return tensor.detach().view(_BITS[tensor.itemsize]).numpy().view(extension)
    return tensor.detach().numpy()


def as_tensor(array: np.ndarray[Any, Any]) -> Tensor:
    """Over the same memory."""
    if hasattr(ml_dtypes, array.dtype.name):
        bits = torch.from_numpy(array.view(_name(_BITS[array.itemsize])))
        return bits.view(getattr(torch, array.dtype.name))
    return torch.from_numpy(array)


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


def call(
    function: Callable[..., Any], emulate: str | None, first: Tensor, *others: Any, **options: Any
) -> Any:
    """`function(first, *others, **options)`, wherever `first` is."""
    if in_forward_mode():  # torch would take the result's tangent for zero
        raise rocke.UnsupportedError("rocKE's ops have no forward-mode derivative; use backward")
    if first.is_cuda:
        return function(first, *others, **options)

    def convert(value: Any) -> Any:
        return as_array(value) if isinstance(value, Tensor) and value.is_cpu else value

    def restore(value: Any) -> Any:
        return as_tensor(value) if isinstance(value, np.ndarray) else value

    options = {name: convert(value) for name, value in options.items()}
    arch = arch_of(first.device, emulate)
    with rocke.emulate():
        result = function(*map(convert, (first, *others)), **options, arch=arch)
    return tuple(map(restore, result)) if isinstance(result, tuple) else restore(result)
