"""A stand-in for torch and a GPU, with no memory and no kernels. It notes what is launched."""

import contextlib
import math
import sys
import zlib
from collections import Counter
from types import SimpleNamespace

import pytest

import rocke
from rocke._runtime._kernel import CompiledKernel
from rocke._runtime._replay import Replayer
from rocke.expr import evaluate
from rocke.ir import f32, global_ptr, i64, tensor_map_ptr
from rocke.plugin import TensorMap

ITEMSIZES = {"float16": 2, "bfloat16": 2, "float32": 4, "int32": 4, "int64": 8, "int8": 1}
ITEMSIZES |= {"int16": 2, "uint8": 1}


class DType(str):
    """torch's are of a class of their own too."""


def dense(shape):
    return tuple(math.prod(max(n, 1) for n in shape[axis + 1 :]) for axis in range(len(shape)))


class Tensor:
    """What rocKE asks of a torch tensor."""

    is_cuda, layout, device = True, "strided", SimpleNamespace(index=0)

    def __init__(self, address, shape, dtype, strides=None):
        self.address, self.shape, self.dtype = address, tuple(shape), DType(dtype)
        self.strides = dense(self.shape) if strides is None else tuple(strides)

    def __repr__(self):
        strides = [stride * (n > 1) for n, stride in zip(self.shape, self.strides, strict=True)]
        return f"Tensor({self.address:#x}, {self.shape}, {self.dtype!r}, {strides})"

    def __setitem__(self, index, source):
        sys.modules["torch"].log.append(f"copy {source} to {self}")

    def __dlpack_device__(self):
        return 0, 0

    def swapaxes(self, first, second):
        shape, strides = list(self.shape), list(self.strides)
        for axes in shape, strides:
            axes[first], axes[second] = axes[second], axes[first]
        return Tensor(self.address, shape, self.dtype, strides)

    def data_ptr(self):
        return self.address if self.numel() else 0

    def stride(self):
        return self.strides

    def element_size(self):
        return ITEMSIZES[self.dtype]

    def numel(self):
        return math.prod(self.shape)

    def get_device(self):
        return 0

    def is_neg(self):
        return False

    def untyped_storage(self):
        return SimpleNamespace(nbytes=lambda: 1)

    def storage_offset(self):
        return 0

    def new_empty(self, _, dtype):
        return SimpleNamespace(
            set_=lambda *form: Tensor(self.address, form[2], self.dtype, form[3])
        )


class Gpu:
    """Its `log` has the launches, copies and noted writes of the call in hand."""

    name, ordinal, compute_units = "paper", 0, 0
    activate = contextlib.nullcontext

    def __init__(self, arch):
        self.arch, self.log, self._allocated = arch, [], Counter()

    def load(self, binary, name):
        return name

    def prepare(self, kernel, grid, threads, arguments):
        return lambda stream: self.log.append((kernel, tuple(grid), threads, tuple(arguments)))

    def tensor_map(self, *description):
        return repr(description).encode()

    def empty(self, shape, strides=None, *, dtype, device):
        """The address depends on the size, so that a wrong one shows in the launches."""
        self._allocated[form := (math.prod(shape), dtype)] += 1
        place = zlib.crc32(repr((form, self._allocated[form])).encode()) % 2**22
        return Tensor((2**22 + place) << 40, shape, dtype, strides)

    def current_stream(self, device):
        """The long way asks for it first, and so reuses what a replay allocated in vain."""
        self._allocated.clear()
        return SimpleNamespace(cuda_stream=0)

    def note_writes(self, tensors):
        if written := sorted({tensor.address for tensor in tensors if tensor.address < 2**62}):
            self.log.append(written)

    def outcome(self, call):
        """All that a call does, or its refusal."""
        self.log.clear()
        self._allocated.clear()
        try:
            return repr(call()), list(self.log)
        except rocke.RockeError as error:
            return type(error), str(error)


def _compile(choice):
    """A kernel's parameters are all the arguments that its launch offers."""
    facts = {**choice.request.facts(), **choice.target.facts}

    def kind(term):
        if isinstance(term, TensorMap):
            return tensor_map_ptr
        return {str: global_ptr, float: f32}.get(type(evaluate(term, facts)), i64)

    def is_passed(term):
        return (
            isinstance(term, TensorMap)
            or type(x := evaluate(term, facts)) is not str
            or x in arrays
        )

    def kernel(launch):
        offered = {name: x for name, x in launch.arguments.items() if is_passed(x)}
        parameters = tuple((name, kind(term)) for name, term in offered.items())
        return CompiledKernel(
            name=launch.name,
            target=choice.target,
            threads=64,
            parameters=parameters,
            binary=b"",
            origin=None,
        )

    arrays = {name for name in choice._family.extents if facts.get(f"inputs.{name}") != ""}
    if evaluate(choice._program.workspace_bytes, facts):
        arrays.add("workspace")
    return rocke.Plan(
        request=choice.request,
        spec=choice.spec,
        target=choice.target,
        kernels=tuple(map(kernel, choice._program.launches)),
        family=choice._family,
        program=choice._program,
    )


@contextlib.contextmanager
def paper_gpu(arch):
    gpu = Gpu(arch)
    torch = SimpleNamespace(
        Tensor=Tensor,
        strided="strided",
        **{name: DType(name) for name in ITEMSIZES},
        empty=gpu.empty,
        empty_strided=gpu.empty,
        cuda=SimpleNamespace(current_stream=gpu.current_stream),
        autograd=SimpleNamespace(graph=SimpleNamespace(increment_version=gpu.note_writes)),
        compiler=SimpleNamespace(is_compiling=lambda: False),
        log=gpu.log,
        _C=None,
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "torch", torch)
        patch.setattr("rocke._runtime._interop._numbered_device", lambda *_: gpu)
        patch.setattr("rocke._dispatch._run._replayer", Replayer())
        patch.setattr(rocke.Choice, "compile", _compile)
        yield gpu
