"""Device tensors on HIP. The emulator's library stands in for ROCm's, and has two GPUs."""

import contextlib
import ctypes

import numpy as np
import pytest

import rocke
import rocke_emulator
from rocke._runtime._devices import local_devices
from rocke_family_gemm import GemmRequest, matmul

DLPACK_ROCM = 10


class WithDLPack:
    def __init__(self, array, ordinal):
        self.array, self.ordinal, self.streams = array, ordinal, []

    def __dlpack_device__(self):
        return DLPACK_ROCM, self.ordinal

    def __dlpack__(self, stream=None):
        self.streams.append(stream)
        return self.array.__dlpack__()


class WithInterface:
    def __init__(self, array, ordinal):
        self.array, self.__cuda_array_interface__ = array, array.__array_interface__


@pytest.fixture
def upload(monkeypatch):
    """Puts an array in the memory of the GPU of an arch, and wraps it."""
    monkeypatch.setenv("ROCKE_HIP_LIB", str(rocke_emulator.library_path()))
    with contextlib.ExitStack() as stack:

        def upload_array(array, arch, wrap=WithDLPack):
            (device,) = (d for d in local_devices()[0] if d.arch.startswith(arch))
            with device.activate():
                address = stack.enter_context(device.allocate(array.nbytes))
            memory = (ctypes.c_char * array.nbytes).from_address(address)
            copy = np.ndarray(array.shape, array.dtype, memory, 0, array.strides)
            copy[...] = array
            return wrap(copy, device.ordinal)

        yield upload_array


RANDOM = np.random.default_rng(0)
A, B = RANDOM.integers(-3, 4, (2, 40, 2048)).astype(np.float16)
OUT = np.zeros((40, 40), np.float32)


@pytest.mark.parametrize("wrap", [WithDLPack, WithInterface])
def test_the_arch_comes_from_the_tensors_and_they_are_used_in_place(upload, amd, wrap):
    size = rocke.dispatch(GemmRequest(40, 40, 2048, arch=amd)).compile().workspace_bytes
    a, b, out, workspace = (upload(x, amd, wrap) for x in (A, B.T, OUT, np.zeros(size, np.uint8)))
    assert matmul(a, b, out=out, workspace=workspace) is out
    np.testing.assert_array_equal(out.array, A.astype(np.float64) @ B.T.astype(np.float64))
    assert workspace.array.any()


def test_the_callers_stream_goes_to_the_producer_and_to_the_launch(upload):
    library, stream = ctypes.CDLL(rocke_emulator.library_path()), ctypes.c_void_p()
    a, b, out = (upload(x, "gfx942") for x in (A[:, :64].copy(), B[:, :64].copy().T, OUT))
    assert library.hipStreamCreate(ctypes.byref(stream)) == 0
    matmul(a, b, out=out, stream=stream.value)
    assert a.streams == out.streams == [stream.value]
    assert library.hipStreamDestroy(stream) == 0
    with pytest.raises(rocke.LaunchError, match="hipModuleLaunchKernel failed"):
        matmul(a, b, out=out, stream=stream.value)


def test_a_tensor_on_the_wrong_device_is_named(upload):
    a, b, out = (upload(x, "gfx942") for x in (A, B.T, OUT))
    for arguments, message in [
        ({"b": upload(B.T, "gfx950")}, r"a is on GPU 0 .* but b is on GPU 1"),
        ({"a": A}, "a is on the host, but b is on GPU 0"),
        ({"arch": "gfx950"}, "which is gfx942.*but the kernel is for gfx950"),
        ({"a": WithDLPack(A, 7)}, "device 7 of DLPack type 10, but hip has 5 devices"),
        ({"a": WithInterface(A, 0)}, "a is not in the memory of any GPU"),
        ({"out": None}, "cannot allocate a WithDLPack; pass out="),
    ]:
        with pytest.raises(rocke.ArgumentError, match=message):
            matmul(**{"a": a, "b": b, "out": out, **arguments})
    assert not out.array.any()
