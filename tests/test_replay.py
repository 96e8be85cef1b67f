"""Repeated calls on torch tensors, with no GPU: the emulator is HIP, and a stand-in is torch."""

import contextlib
import ctypes
import functools
import sys
from types import SimpleNamespace
from unittest import mock

import attrs
import numpy as np
import pytest

import rocke
import rocke_emulator
from rocke._runtime._interop import _numbered_device
from rocke._runtime._plan import Plan
from rocke._runtime._replay import Replayer
from rocke_family_gemm import GemmRequest, UniversalGemmSpec, grouped_matmul, matmul

DLPACK_ROCM = 10


class Tensor:
    """What rocKE asks of a torch tensor. `array` is its memory, on the first GPU."""

    is_cuda, layout, device = True, "strided", SimpleNamespace(index=0)

    def __init__(self, array, whole=None):
        self.array, self.whole = array, array if whole is None else whole
        self.shape, self.dtype = array.shape, array.dtype

    def __getitem__(self, index):
        return Tensor(self.array[index], self.whole)

    def __setitem__(self, index, source):
        self.array[index] = source.array

    def __dlpack_device__(self):
        return DLPACK_ROCM, 0

    def data_ptr(self):
        return self.array.ctypes.data

    def stride(self):
        return tuple(stride // self.array.itemsize for stride in self.array.strides)

    def element_size(self):
        return self.array.itemsize

    def numel(self):
        return self.array.size

    def get_device(self):
        return 0

    def is_neg(self):
        return False

    def untyped_storage(self):
        return SimpleNamespace(nbytes=lambda: self.whole.nbytes)

    def storage_offset(self):
        return 0

    def new_empty(self, _, dtype):
        def view(_, __, shape, strides):
            strides = [stride * self.array.itemsize for stride in strides]
            return Tensor(np.lib.stride_tricks.as_strided(self.array, shape, strides))

        return SimpleNamespace(set_=view)


@pytest.fixture
def upload(monkeypatch):
    """New memory is NaN, as the emulator gives it."""
    monkeypatch.setenv("ROCKE_HIP_LIB", str(rocke_emulator.library_path()))
    gpu = _numbered_device("the emulator", DLPACK_ROCM, 0)

    def empty(shape, *_, dtype, device=None):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        with gpu.activate():
            address = stack.enter_context(gpu.allocate(size))
        return Tensor(np.ndarray(shape, dtype, (ctypes.c_char * size).from_address(address)))

    def upload_array(array):
        (tensor := empty(array.shape, dtype=array.dtype)).array[...] = array
        return tensor

    torch = SimpleNamespace(
        Tensor=Tensor,
        strided="strided",
        **{name: np.dtype(name) for name in ("float16", "float32", "int8")},
        empty=empty,
        empty_strided=empty,
        cuda=SimpleNamespace(current_stream=lambda _: SimpleNamespace(cuda_stream=0)),
        autograd=SimpleNamespace(graph=SimpleNamespace(increment_version=lambda _: None)),
        _C=None,
    )
    monkeypatch.setitem(sys.modules, "torch", torch)
    monkeypatch.setattr("rocke._dispatch._run._replayer", Replayer())
    with contextlib.ExitStack() as stack:
        yield upload_array


def bindings(call):
    """How often a call goes the long way."""
    with mock.patch.object(Plan, "_execute", autospec=True, side_effect=Plan._execute) as execute:
        call()
    return execute.call_count


A = np.random.default_rng(0).integers(-1, 2, (32, 32)).astype(np.float16)
SQUARE = A.astype(float) @ A.astype(float)
SPEC = UniversalGemmSpec(name="x", tile_m=32, tile_n=32, tile_k=32, warp_m=2, warp_n=1)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"spec": SPEC, "arch": "gfx942", "out_dtype": np.float16},
        {"epilogue": lambda x: x * 2, "out_dtype": np.dtype("float16"), "fast_accum": np.False_},
    ],
)
def test_a_call_with_constant_options_is_replayed(upload, options):
    call = functools.partial(matmul, *[upload(A)] * 2, **options)
    assert [bindings(call), bindings(call)] == [1, 0]


def test_new_shapes_come_to_need_no_binding_and_are_right(upload):
    a, spec = upload(A), attrs.evolve(SPEC, split_k=2)

    def check(rows):
        out = matmul(a[:rows], a, residual=a[:rows], spec=spec)
        assert (out.array == (SQUARE + A)[:rows]).all()

    counts = [bindings(functools.partial(check, rows)) for rows in range(2, 12)]
    assert counts == [1] * 4 + [0] * 6


def test_a_bundles_own_kernel_serves_new_shapes_by_a_template_and_a_stand_in_does_not(
    upload, tmp_path
):
    a, b = upload(np.tile(A, (3, 1))), upload(A)
    bundle = rocke.build_bundle(tmp_path, [GemmRequest(8, 32, 32, layout="RRR", arch="gfx942")])

    def check(rows):
        assert (matmul(a[:rows], b).array == np.tile(SQUARE, (3, 1))[:rows]).all()

    with rocke.serve(bundle, compile=False):
        counts = [bindings(functools.partial(check, rows)) for rows in (*range(2, 9), 70, 71, 72)]
    assert counts == [1] * 4 + [0] * 3 + [1] * 3


@attrs.frozen
class Frozen:
    """It compares by value, and yet follows a state."""

    read: object

    def __call__(self, x):
        return x * self.read()


@pytest.mark.parametrize("wrap", [lambda read: lambda x: x * read(), Frozen])
@pytest.mark.parametrize("through", ["run", "plan"])
def test_a_function_is_traced_on_every_call(upload, wrap, through):
    a, factor = upload(A), 2
    epilogue = wrap(lambda: factor)
    call = functools.partial(rocke.run, "gemm")
    if through == "plan":
        request = GemmRequest(32, 32, 32, layout="RRR", epilogue=epilogue, arch="gfx942")
        call = rocke.dispatch(request).compile()
    assert (call(a, a, epilogue=epilogue).array == 2 * SQUARE).all()
    factor = 3
    if through == "plan":
        with pytest.raises(rocke.ArgumentError, match=r"epilogue is 'x \* 3.0'"):
            call(a, a, epilogue=epilogue)
    else:
        assert (call(a, a, epilogue=epilogue).array == 3 * SQUARE).all()


def test_an_equal_option_of_another_type_is_checked_anew(upload):
    a = upload(A)
    matmul(a, a, fast_accum=True)
    with pytest.raises(rocke.ArgumentError, match="fast_accum is 1.0"):
        matmul(a, a, fast_accum=1.0)


@pytest.mark.parametrize("shift", [0, 8])
@pytest.mark.parametrize("name", ["a", "b", "residual", "y0"])
@pytest.mark.parametrize("grouped", [False, True])
def test_a_replay_is_right_when_out_comes_to_lie_over_an_input(upload, grouped, name, shift):
    def call(out, a, b, residual, y0):
        fused = {"residual": residual, "epilogue": "x - 2 * y0", "epilogue_inputs": [y0]}
        if grouped:
            return grouped_matmul(a, b[None], sizes, out=out, spec=spec, **fused)
        return matmul(a, b, out=out, spec=spec, **fused)

    spec = attrs.evolve(SPEC, tile_m=16, tile_n=16, warp_m=1)
    sizes, buffer = upload(np.int32([32])), upload(np.concatenate([A, A[:8]]))
    inputs = {each: upload(A) for each in ("a", "b", "residual", "y0")}
    call(upload(A), **inputs)
    out = call(buffer[shift : shift + 32], **inputs | {name: buffer[:32]})
    assert (out.array == SQUARE - A).all()


def test_column_blocks_of_one_matrix_are_replayed_only_while_they_stay_apart(upload):
    def call(start):
        matrix = upload(np.tile(A, 2))
        out = matrix[:, start : start + 32]
        count = bindings(lambda: matmul(matrix[:, :32], b, out=out, spec=spec))
        assert (out.array == SQUARE).all()
        return count

    b, spec = upload(A), attrs.evolve(SPEC, tile_m=16, tile_n=16, warp_m=1)
    assert [call(start) for start in (32, 32, 16, 0, 32)] == [1, 0, 1, 1, 0]


def test_a_replay_refuses_a_workspace_that_comes_to_lie_over_an_array(upload):
    spec, buffer = attrs.evolve(SPEC, split_k=2), upload(np.concatenate([A] * 4))
    arrays = {"a": upload(A), "b": upload(A), "out": upload(A), "residual": upload(A)}
    matmul(**arrays, spec=spec, workspace=buffer)
    for name in arrays:
        with pytest.raises(rocke.ArgumentError, match="the workspace overlaps"):
            matmul(**arrays | {name: buffer[32:64]}, spec=spec, workspace=buffer)


def test_a_replay_zeroes_the_rows_that_its_own_sizes_leave(upload):
    a, b, sizes = upload(A), upload(A[None]), upload(np.int32([32]))
    grouped_matmul(a, b, sizes)
    sizes.array[0] = 5
    out = grouped_matmul(a, b, sizes).array
    assert (out[:5] == SQUARE[:5]).all()
    assert (out[5:] == 0).all()
