"""What a backend declares: passes, lowerings, engines, compilers, runtimes and emulators."""

from __future__ import annotations

import array
import functools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Literal, Protocol

from attrs import frozen

from rocke.ir import KernelDef
from rocke.target import MmaAtom, Target


@frozen(kw_only=True, eq=False)
class Pass:
    """Rewrites every kernel, before its waits are derived. Passes run by `order`, then by name."""

    name: str
    run: Callable[[KernelDef, Target], KernelDef]
    order: int = 0


@frozen(kw_only=True, eq=False)
class Lowering:
    """Prints a kernel, after all passes, as source text: `rocke compile --emit NAME`."""

    name: str
    lower: Callable[[KernelDef, Target], str]


@frozen(kw_only=True, eq=False)
class Engine:
    """Stands in for the Python lowering, and gives the same bytes. `ROCKE_BACKEND` names one.

    Attributes:
        build_id: A hash of its sources. It raises `UnsupportedError` if the engine does not load.
        lower: From serialised IR, a target pack, a flavor and whether to add a line table, the
            optimised kernel's LLVM IR. It raises `IRError`.
        staleness: How it is known to lag behind its sources, if it is.
    """

    name: str
    build_id: Callable[[], str]
    lower: Callable[[str, str, str, bool], str]
    staleness: Callable[[], str | None]


@frozen(kw_only=True, eq=False)
class Template:
    """What `rocke new KIND NAME` writes, beside the packaging.

    Attributes:
        folder: Each `*.py.in` in it becomes a module of the package, or a test if it is named so.
            `$name`, `$Name`, `$package` and the keys of `values(NAME)` are replaced.
        requires: The distributions that it needs beside the core.
    """

    name: str
    kind: Literal["family", "arch"]
    folder: Path
    requires: tuple[str, ...] = ()
    values: Callable[[str], Mapping[str, str]] = lambda name: {}


@frozen(kw_only=True)
class Resources:
    """What a compiled kernel takes. Registers count 32 bits; `scratch_bytes` is a thread's.

    None is for what the target does not have, or what only its driver will decide.
    """

    vector_registers: int | None = None
    scalar_registers: int | None = None
    spills: int | None = None
    scratch_bytes: int | None = None
    lds_bytes: int


class Toolchain(Protocol):
    """A compiler, ready for one target. It raises `CompileError`, and is thread-safe.

    It is opened, and it compiles, inside `no_fork`.
    """

    @property
    def identity(self) -> str:
        """Differs whenever the same LLVM IR could give another binary. Part of the cache key."""

    @property
    def flavor(self) -> str: ...

    def compile(self, llvm_ir: str) -> bytes: ...

    def assembly(self, llvm_ir: str) -> str: ...

    def resources(self, binary: bytes) -> Resources: ...


@frozen(kw_only=True, eq=False)
class Compiler:
    """Serves the targets of `backend`. The highest priority that can is used.

    `open` raises `UnsupportedError` to let the next one try. While the environment sets
    `chosen_by`, this compiler is tried first.
    """

    name: str
    backend: str
    priority: int = 0
    chosen_by: str = ""
    open: Callable[[Target], Toolchain]


def pack_arguments(arguments: Sequence[bytes]) -> tuple[bytes, object]:
    """A C array of pointers to a launch's arguments, and the object that keeps those alive."""
    memory = array.array("B", b"".join(arguments))
    offsets, ones = _pointer_table(tuple(map(len, arguments)))
    # As the digits of one integer, all the pointers are moved at once. Filling an array of
    # `c_char_p` takes five times as long, and a call with new addresses pays for this.
    pointers = offsets + ones * memory.buffer_info()[0]
    return pointers.to_bytes(8 * len(arguments), "little"), memory


@functools.lru_cache(maxsize=1024)
def _pointer_table(sizes: tuple[int, ...]) -> tuple[int, int]:
    """Each argument's offset, and a 1 for each, as the 64-bit digits of two integers."""
    offsets = sum(sum(sizes[:place]) << 64 * place for place in range(len(sizes)))
    return offsets, sum(1 << 64 * place for place in range(len(sizes)))


class Device(Protocol):
    """One GPU. Its methods raise `LaunchError`, and are called inside `activate()`."""

    @property
    def name(self) -> str: ...

    @property
    def arch(self) -> str: ...

    @property
    def ordinal(self) -> int: ...

    @property
    def compute_units(self) -> int:
        """This card's or partition's own count. Without it, dispatch takes the target's."""

    def activate(self) -> AbstractContextManager[None]:
        """Make this the calling thread's device, for a while."""

    def load(self, binary: bytes, name: str) -> int:
        """A kernel's handle. Asking again is cheap."""

    def prepare(
        self, kernel: int, grid: Sequence[int], threads: int, arguments: Sequence[bytes]
    ) -> Callable[[int], None]:
        """A function that queues this launch on a stream. Any thread may call it, at any time."""

    def tensor_map(
        self,
        address: int,
        itemsize: int,
        extents: Sequence[int],
        strides: Sequence[int],
        box: Sequence[int],
    ) -> bytes:
        """The argument that describes a tensor to TMA. Strides count bytes."""

    def owns(self, address: int) -> bool:
        """Whether that is this device's memory. It needs no `activate()`."""

    def synchronize(self, stream: int) -> None: ...

    def is_capturing(self, stream: int) -> bool:
        """Whether a graph is being captured from the stream. Without this method, none ever is."""

    def time(self, launch: Callable[[], None], stream: int) -> float:
        """The seconds that the device spends on what `launch` puts on the stream."""

    def allocate(self, size: int) -> AbstractContextManager[int]:
        """The address of device memory, aligned to 256 bytes."""

    def register(self, address: int, size: int, *, writable: bool) -> AbstractContextManager[int]:
        """The address at which kernels reach this host memory."""

    def clear(self, address: int, size: int, stream: int) -> None:
        """Queue the writing of so many bytes of zeros."""

    def upload(self, destination: int, source: int, size: int) -> None: ...

    def download(self, destination: int, source: int, size: int) -> None: ...


@frozen(kw_only=True, eq=False)
class Runtime:
    """Launches on the targets whose `api` is `name`.

    `devices` lists those of the driver library at a path or, given None, the machine's own with
    the calling thread's first. It raises `UnsupportedError` to say why the machine has none.
    """

    name: str
    dlpack_device: int
    """DLPack's number for this kind of device."""
    devices: Callable[[str | None], Sequence[Device]]
    present: Callable[[], Iterable[str]] = tuple
    """Describes each GPU that the kernel driver shows, even if `devices` cannot open it."""
    chosen_by: str = ""
    """The environment variable that names its library. Dispatch asks anew when that changes."""


@frozen(kw_only=True, eq=False)
class Emulator:
    """A library that stands in for the driver of `api`.

    `observe(check, counters)` surrounds a thread's launches. It turns the checker on or off (None
    leaves the default), adds to the counters, and raises a kernel's fault in full.

    `work(counters, atoms)` weighs the counters of one workgroup into named parts of one unit. Its
    kernel uses those atoms, and spills `counters["spills"]` registers. With no GPU, `rocke tune`
    ranks by the parts' sum.
    """

    name: str
    api: str
    targets: tuple[str, ...]
    library: Callable[[], str]
    observe: Callable[[bool | None, Counter[str]], AbstractContextManager[None]]
    work: Callable[[Counter[str], Sequence[MmaAtom]], Mapping[str, float]] | None = None
