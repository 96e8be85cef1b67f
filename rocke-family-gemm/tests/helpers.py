"""What the GEMM tests share. The float64 here is not the family's own reference."""

import contextlib
import math

import ml_dtypes
import numpy as np
import pytest

import rocke
from rocke._runtime._devices import device_for

BF16 = ml_dtypes.bfloat16

erf = np.vectorize(math.erf, otypes=[float])

ACTIVATIONS = {
    None: lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * 0.5 * (1 + erf(x * 0.5**0.5)),
    "gelu_tanh": lambda x: x * 0.5 * (1 + np.tanh((2 / math.pi) ** 0.5 * (x + 0.044715 * x**3))),
    "silu": lambda x: x / (1 + np.exp(-x)),
}


def amid_nan(shape, dtype, transposed, pad, skip=0, steps=(1, 1)):
    *batch, rows, columns = (*shape[:-2], *shape[:-3:-1]) if transposed else shape
    height, width = rows * abs(steps[0]), columns * abs(steps[1])
    buffer = np.full((*batch, height + 2, skip + width + pad), np.nan, dtype)
    view = buffer[..., 1:-1, skip : skip + width][..., :: steps[0], :: steps[1]]
    return buffer, view.swapaxes(-1, -2) if transposed else view


def eighths(random, shape, dtype=BF16):
    """Their products' sums are exact in fp32, so that all the error is the epilogue's."""
    return (random.integers(-9, 10, shape) / 8).astype(dtype)


def assert_fused(out, sums, bias=0, activation=None, residual=0, output_scale=1):
    """Within the manual's bound: 2**-21 of the activation's operand, and then the roundings."""
    bias, residual, output_scale = (np.asarray(x, float) for x in (bias, residual, output_scale))
    x = sums + bias
    with np.errstate(over="ignore"):
        if activation == "gated_silu":
            gate, up = np.split(x, 2, axis=-1)
            y, error = ACTIVATIONS["silu"](gate) * up, abs(gate * up) * (2**-21 + 2**-24)
        else:
            y, error = ACTIVATIONS[activation](x), abs(x) * 2**-21
    exact, type = (y + residual) * output_scale, ml_dtypes.finfo(out.dtype)
    error = error * abs(output_scale) + abs(exact) * 2**-23
    error += (abs(exact) + error) * float(type.eps) / 2 + float(type.smallest_subnormal)
    assert out.shape == exact.shape
    assert (abs(out.astype(float) - exact) <= error).all()


def run_in_c(folder, family, fields, arrays, monkeypatch, arch="gfx942"):
    """Select from a bundle as a C program does, launch on the emulator, and describe the choice."""
    monkeypatch.setenv("ROCKE_HIP_LIB", str(pytest.importorskip("rocke_emulator").library_path()))
    engine = pytest.importorskip("rocke_engine._engine").native()
    selection = engine.Bundle(str(folder), arch, 0).select(family, fields)
    with device_for(rocke.get_target(arch)) as (device, _), contextlib.ExitStack() as stack:
        addresses = {
            name: stack.enter_context(device.register(x.ctypes.data, x.nbytes, writable=True))
            for name, x in arrays.items()
        }
        selection.launch(addresses, 0, 0)
    return selection.describe()
