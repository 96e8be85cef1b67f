"""Turns NumPy arrays, torch tensors, and other libraries' device arrays into `Tensor`s."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from attrs import evolve, frozen

from rocke._dtypes import dtype_name, library_name, numpy_dtype
from rocke._errors import ArgumentError, UnsupportedError
from rocke._registry import registry
from rocke._runtime._devices import local_devices
from rocke._runtime._dlpack import read_capsule
from rocke.plugin import Device, Storage, Tensor

_DLPACK_CPU = 1
_LEGACY_STREAM = 1  # another name for the default stream


@frozen
class Place:
    """Where a call runs. `device` is None for host arrays, which go wherever the target runs.

    Attributes:
        wait: Nothing else orders the caller's later work after the kernels, so wait for them.
        keeps_scratch: Memory that is freed after the call is not reused before its kernels end.
    """

    device: Device | None
    stream: int
    wait: bool
    keeps_scratch: bool


def stream_handle(stream: object) -> int | None:
    names = ("cuda_stream", "native_handle", "ptr")
    handle = next((getattr(stream, name) for name in names if hasattr(stream, name)), stream)
    if handle is not None and (not isinstance(handle, int) or not 0 <= handle < 2**64):
        raise ArgumentError(
            f"a stream is the driver's handle or a library's stream, not {stream!r}"
        )
    return 0 if handle == _LEGACY_STREAM else handle


def convert(values: Mapping[str, Any], stream: object) -> tuple[dict[str, Any], Place]:
    """The values with each array as a `Tensor`, and the one place where they all are."""
    torch = sys.modules.get("torch")
    converted, handle, foreign = dict(values), stream_handle(stream), {}
    for name, value in values.items():
        with _blaming(name, value):
            if isinstance(value, np.ndarray):
                converted[name] = _from_numpy(name, value)
            elif torch and isinstance(value, torch.Tensor):
                converted[name] = _from_torch(name, value)
                if handle is None:
                    handle = torch.cuda.current_stream(value.device).cuda_stream
            elif hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__"):
                foreign[name] = stream_handle(_interface(value).get("stream"))

    # torch's stream comes first: the others can be told which stream to be ready for.
    handle = next((known for known in (handle, *foreign.values()) if known is not None), 0)
    for name in foreign:
        with _blaming(name, values[name]):
            converted[name] = _from_foreign(name, values[name], handle)

    devices = {n: v.storage.device for n, v in converted.items() if isinstance(v, Tensor)}
    for first, second in itertools.pairwise(devices):
        if devices[first] is not devices[second]:
            raise ArgumentError(
                f"{first} is on {describe(devices[first])}, but {second} is on "
                f"{describe(devices[second])}; move them to one device"
            )
    device, is_own = next(iter(devices.values()), None), set(foreign.values()) <= {handle}
    return converted, Place(
        device, handle, device is None or (stream is None and not is_own), is_own
    )


@contextlib.contextmanager
def _blaming(name: str, array: object) -> Iterator[None]:
    """Libraries raise all sorts of errors for arrays that are traced, deleted or ragged."""
    try:
        yield
    except (RuntimeError, TypeError, ValueError, AttributeError, BufferError) as error:
        if isinstance(error, ArgumentError):
            raise
        raise ArgumentError(
            f"{name} is a {type(array).__name__} with no plain memory: {error}"
        ) from error


def describe(device: Device | None) -> str:
    return f"GPU {device.ordinal} ({device.name})" if device else "the host"


def _name(dtype: object) -> str:
    try:
        return dtype_name(dtype)
    except ArgumentError:
        return str(dtype).removeprefix("torch.")


def _own_or(find: Callable[[str], Any], dtype: str, like: Any) -> Any:
    """The library's type of that name. That of the array `like` need not be one that rocKE has."""
    return like.dtype if dtype == _name(getattr(like, "dtype", None)) else find(dtype)


def _torch_dtype(dtype: str) -> Any:
    return getattr(sys.modules["torch"], library_name(dtype))


def _allocate(empty: Any, shape: tuple[int, ...], transposed: bool, **options: object) -> Any:
    if not transposed:
        return empty(shape, **options)
    return empty((*shape[:-2], shape[-1], shape[-2]), **options).swapaxes(-1, -2)


@frozen(eq=False)
class _Host:
    source: Any
    device = None

    def allocate(self, shape: tuple[int, ...], dtype: str, transposed: bool) -> Tensor:
        kind = _own_or(numpy_dtype, dtype, self.source)
        return _from_numpy("", _allocate(np.empty, shape, transposed, dtype=kind))

    def native(self, tensor: Tensor) -> Any:
        low, high = tensor.bounds
        return over(tensor, (ctypes.c_char * (high - low)).from_address(low))


def over(tensor: Tensor, buffer: Any) -> Any:
    """An array with the tensor's form, in a buffer that stands for the bytes within its bounds."""
    first, opaque = tensor.address - tensor.bounds[0], np.dtype(f"V{tensor.itemsize}")
    return np.ndarray(tensor.shape, opaque, buffer, first, tensor.strides)


def _from_numpy(name: str, array: Any) -> Tensor:
    if array.dtype.hasobject or isinstance(array, np.ma.MaskedArray):
        raise ArgumentError(f"{name} has a mask or Python objects; pass a plain array of numbers")
    return Tensor(
        address=array.ctypes.data,
        dtype=_name(array.dtype),
        itemsize=array.itemsize,
        shape=array.shape,
        strides=array.strides,
        writable=array.flags.writeable,
        storage=_Host(array),
    )


@frozen(eq=False)
class Torch:
    source: Any
    device: Device

    def allocate(self, shape: tuple[int, ...], dtype: str, transposed: bool) -> Tensor:
        torch = sys.modules["torch"]
        options = {"dtype": _own_or(_torch_dtype, dtype, self.source), "device": self.source.device}
        return _from_torch("", _allocate(torch.empty, shape, transposed, **options))

    def native(self, tensor: Tensor) -> Any:
        strides = [stride // tensor.itemsize for stride in tensor.strides]
        # A family may have retyped it, and torch cannot copy every 8-bit float.
        source, dtype = self.source, "uint8" if tensor.itemsize == 1 else tensor.dtype
        kind = _own_or(_torch_dtype, dtype, source)
        plain = source.new_empty(0, dtype=kind)  # free of autograd's and inference mode's rules
        start = source.storage_offset() * source.element_size() // tensor.itemsize
        return plain.set_(source.untyped_storage(), start, tensor.shape, strides)


def note_writes(tensors: Iterable[Tensor]) -> None:
    """Lets autograd notice if it had saved one of them."""
    if sources := [t.storage.source for t in tensors if isinstance(t.storage, Torch)]:
        sys.modules["torch"].autograd.graph.increment_version(sources)


def _from_torch(name: str, tensor: Any) -> Tensor:
    if not tensor.is_cuda:
        raise ArgumentError(
            f"{name} is on {tensor.device}; move it to the GPU, or pass NumPy arrays"
        )
    if tensor.layout != sys.modules["torch"].strided or tensor.is_neg():
        raise ArgumentError(f"{name} is sparse or lazily negated; pass a plain, strided tensor")
    if "complex" in str(tensor.dtype) and tensor.is_conj():
        raise ArgumentError(f"{name} is lazily conjugated; pass {name}.resolve_conj()")
    if tensor.numel() and not (tensor.data_ptr() and tensor.untyped_storage().nbytes()):
        raise ArgumentError(f"{name} has no memory of its own: it is fake, freed or a wrapper")
    return Tensor(
        address=tensor.data_ptr(),
        dtype=_name(tensor.dtype),
        itemsize=tensor.element_size(),
        shape=tuple(tensor.shape),
        strides=tuple(stride * tensor.element_size() for stride in tensor.stride()),
        writable=True,
        storage=Torch(tensor, _numbered_device(name, *tensor.__dlpack_device__())),
    )


@frozen(eq=False)
class _Foreign:
    source: Any
    device: Device
    _capsule: object
    _stream: int | None

    def allocate(self, shape: tuple[int, ...], dtype: str, transposed: bool) -> Tensor:
        library = sys.modules.get(type(self.source).__module__.partition(".")[0])
        if hasattr(self.source, "__array_namespace__"):
            library = self.source.__array_namespace__()
        if not (empty := getattr(library, "empty", None)):
            raise ArgumentError(f"rocKE cannot allocate a {self._kind}; pass out= and workspace=")
        with self.device.activate():
            array = _allocate(
                empty, shape, transposed, dtype=_own_or(numpy_dtype, dtype, self.source)
            )
        tensor = _from_foreign("the result", array, self._stream)
        if tensor.storage.device is not self.device:
            raise ArgumentError(f"a new {self._kind} is on another GPU; pass out= and workspace=")
        return evolve(tensor, writable=True)

    def native(self, tensor: Tensor) -> Any:
        raise ArgumentError(
            f"this needs a copy of a {self._kind}, which rocKE cannot make; pass dense arrays in "
            "the plan's layout, and an output that overlaps no input"
        )

    @property
    def _kind(self) -> str:
        return type(self.source).__name__


def _interface(array: Any) -> Mapping[str, Any]:
    with contextlib.suppress(AttributeError, TypeError, ValueError, RuntimeError):
        return dict(array.__cuda_array_interface__)  # some libraries refuse it for some dtypes
    return {}


def _from_foreign(name: str, array: Any, stream: int | None) -> Tensor:
    interface, capsule = _interface(array), None
    if hasattr(array, "__dlpack__"):
        device = _numbered_device(name, *array.__dlpack_device__())
        capsule = array.__dlpack__(
            stream=stream or None
        )  # the producer orders its work before ours
        fields = read_capsule(capsule)
    else:
        fields = _read_interface(name, interface)
        device = _owning_device(name, fields["address"])
        if stream_handle(interface.get("stream")) not in (None, stream):
            with device.activate():
                device.synchronize(interface["stream"])
    steps = itertools.accumulate(fields["shape"][:0:-1], operator.mul, initial=fields["itemsize"])
    dense = tuple(steps)[::-1][: len(fields["shape"])]
    storage: Storage = _Foreign(array, device, capsule, stream)
    fields.update(dtype=_name(fields["dtype"]), strides=tuple(fields["strides"] or dense))
    # A library that has the interface, and withholds it for this dtype, may be an immutable one.
    is_withheld = hasattr(type(array), "__cuda_array_interface__")
    return Tensor(
        **fields, writable=not interface.get("data", (0, is_withheld))[1], storage=storage
    )


def _read_interface(name: str, interface: Mapping[str, Any]) -> dict[str, Any]:
    if not interface.keys() >= {"data", "shape", "typestr"} or interface.get("mask") is not None:
        raise ArgumentError(f"{name}'s __cuda_array_interface__ is incomplete, or has a mask")
    dtype = np.dtype(interface["typestr"])
    return {
        "address": interface["data"][0],
        "dtype": "bf16" if dtype == np.dtype("V2") else dtype,  # the protocol has no other name
        "itemsize": dtype.itemsize,
        "shape": tuple(interface["shape"]),
        "strides": interface.get("strides"),
    }


def _numbered_device(name: str, kind: int, ordinal: int) -> Device:
    if kind == _DLPACK_CPU:
        raise ArgumentError(f"{name} is on the CPU; move it to the GPU, or pass NumPy arrays")
    reason = "no installed plugin drives that kind of device"
    for runtime in registry().all("runtimes"):
        if runtime.dlpack_device == kind:
            try:
                devices: dict[int, Device] = {d.ordinal: d for d in runtime.devices(None)}
            except UnsupportedError as error:
                reason = str(error)
                continue
            if ordinal in devices:
                return devices[ordinal]
            reason = f"{runtime.name} has {len(devices)} devices"
    raise ArgumentError(f"{name} is on device {ordinal} of DLPack type {int(kind)}, but {reason}")


def _owning_device(name: str, address: int) -> Device:
    devices, reasons = local_devices()
    for device in devices:
        if not address or device.owns(address):  # an empty array has no address
            return device
    raise ArgumentError("; ".join([f"{name} is not in the memory of any GPU here", *reasons]))
