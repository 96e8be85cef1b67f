"""The guards catch what the tests of wild values rely on them for."""

import ml_dtypes
import numpy as np
import pytest

import rocke
from rocke._runtime._interop import convert
from rocke.ir import f32, global_ptr, i32
from rocke.lang import KernelBuilder, load, store
from rocke.testing.guards import Guards, guarded
from rocke_emulator import KernelFault


def move(array, source, destination):
    with KernelBuilder("move", threads=64) as builder:
        x = builder.parameter("x", global_ptr)
        at, to = builder.parameter("at", i32), builder.parameter("to", i32)
        store(x + to * 4, load(x + at * 4, f32))
    rocke.compile_kernel(builder.kernel, "gfx950").launch((1,), array, source, destination)


@pytest.mark.parametrize(("source", "destination"), [(8, 0), (0, 8), (5000, 0)])
def test_an_access_past_an_array_faults(source, destination):
    with pytest.raises(KernelFault, match="outside every array"), guarded("gfx950") as guards:
        guards.call(move, np.zeros(8, np.float32), source, destination)


def test_a_write_between_the_elements_is_caught_and_one_to_an_element_comes_back():
    x = np.arange(8, dtype=np.float32)
    with guarded("gfx950") as guards:
        guards.call(move, x[::2], 6, 2)
    assert x.tolist() == [0, 1, 6, 3, 4, 5, 6, 7]
    with pytest.raises(AssertionError, match="byte 4 of"), guarded("gfx950") as guards:
        guards.call(move, x[::2], 6, 1)


def test_what_rocke_allocates_is_poison():
    like = convert({"x": np.zeros(1)}, None)[0]["x"]
    with guarded("gfx950"):
        made = like.empty([3, 5], "bf16", transposed=True)
    assert made.strides == (2, 6)
    assert np.isnan(made.storage.source.astype(float)).all()


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.int64])
def test_torch_arrays_keep_their_strides_and_are_guarded(dtype):
    guards, x = Guards("cpu"), np.arange(24).reshape(4, 6).astype(dtype)
    assert guards.get(guards.put(x[:0])).shape == (0, 6)
    assert guards.call(lambda t: t.add_(1).stride(), x[1:, 1::2].T) == (2, 6)
    assert x[1].tolist() == [6, 8, 8, 10, 10, 12]
    guards.check()
    guards.put(x).as_strided((25,), (1,))[24] = 0
    with pytest.raises(AssertionError, match="was written"):
        guards.check()
