"""ROCm's compiler, through the C API of `libamd_comgr`."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import re
import threading
from collections.abc import Callable, Sequence
from ctypes import POINTER, byref, c_bool, c_char_p, c_int, c_size_t, c_uint64
from pathlib import Path
from typing import Any, NamedTuple

from attrs import frozen

from rocke import CompileError, UnsupportedError
from rocke_backend_amdgpu._dialect import TRIPLE
from rocke_backend_amdgpu._negation import with_scalar_negations

_Handle = c_uint64  # each of the header's handles is a struct of one uint64_t

SIGNATURES: dict[str, list[Any]] = {
    "get_isa_count": [POINTER(c_size_t)],
    "get_isa_name": [c_size_t, POINTER(c_char_p)],
    "create_data": [c_int, POINTER(_Handle)],
    "release_data": [_Handle],
    "set_data": [_Handle, c_size_t, c_char_p],
    "set_data_name": [_Handle, c_char_p],
    "get_data": [_Handle, POINTER(c_size_t), c_char_p],
    "create_data_set": [POINTER(_Handle)],
    "destroy_data_set": [_Handle],
    "data_set_add": [_Handle, _Handle],
    "action_data_get_data": [_Handle, c_int, c_size_t, POINTER(_Handle)],
    "create_action_info": [POINTER(_Handle)],
    "destroy_action_info": [_Handle],
    "action_info_set_isa_name": [_Handle, c_char_p],
    "action_info_set_language": [_Handle, c_int],
    "action_info_set_option_list": [_Handle, POINTER(c_char_p), c_size_t],
    "action_info_set_logging": [_Handle, c_bool],
    "do_action": [c_int, _Handle, _Handle, _Handle],
}

KIND_SOURCE, KIND_LOG, KIND_BC, KIND_RELOCATABLE, KIND_EXECUTABLE = 1, 5, 6, 7, 8
LANGUAGE_OPENCL_1_2, ACTION_PREPROCESS, ACTION_TO_BC = 1, 0, 2


class Numbering(NamedTuple):
    """The constants that comgr 3 renumbered."""

    llvm_ir: int
    to_relocatable: int
    to_assembly: int
    to_executable: int


NUMBERINGS = {2: Numbering(5, 6, 7, 9), 3: Numbering(4, 4, 5, 7)}

FIRST_LLVM = {"gfx1250": 23}
"""AMD's LLVM 22 predates LLVM's release 22, and knows that chip only in part: its int8 WMMA takes
other operands, and it switches banks of registers in a way that the emulator cannot check."""

_REVISION = 2
"""Part of the cache key. Raise it when the steps of `Comgr.translate` change the output."""

_lock = threading.Lock()  # comgr drives LLVM through global options


class _Library:
    def __init__(self, path: str) -> None:
        self._path, self._dll = path, ctypes.CDLL(path)
        try:
            for name, arguments in SIGNATURES.items():
                getattr(self._dll, f"amd_comgr_{name}").argtypes = arguments
            major, minor = c_size_t(), c_size_t()
            self._dll.amd_comgr_get_version(byref(major), byref(minor))
        except AttributeError as error:
            raise UnsupportedError(f"{path} is not a comgr that rocKE can use: {error}") from None
        self.version = f"{major.value}.{minor.value}"
        if major.value not in NUMBERINGS or (major.value, minor.value) < (2, 8):
            raise UnsupportedError(f"{path} is comgr {self.version}; rocKE knows 2.8 to 3.x")
        self.numbering = NUMBERINGS[major.value]

    def call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._dll, f"amd_comgr_{name}")(*arguments):
            raise CompileError(f"amd_comgr_{name} failed with status {status} in {self._path}")

    @functools.cached_property
    def processors(self) -> list[str]:
        count, name, names = c_size_t(), c_char_p(), []
        self.call("get_isa_count", byref(count))
        for index in range(count.value):
            self.call("get_isa_name", index, byref(name))
            names.append((name.value or b"").decode().rpartition("--")[2])
        return names

    @functools.cached_property
    def llvm_major(self) -> int:
        """comgr's own version does not tell: 3.0 has come with LLVM 19, 20 and 22."""
        step = (ACTION_PREPROCESS, KIND_SOURCE, ["-cl-no-stdinc", "-nogpulib"])
        source = b"llvm __clang_major__\n"
        text = self.run(self.processors[-1], source, "version.cl", LANGUAGE_OPENCL_1_2, [step])
        if not (match := re.search(rb"^llvm (\d+)", text, re.MULTILINE)):
            raise UnsupportedError(f"{self._path} does not say which LLVM it holds")
        return int(match[1])

    def run(
        self,
        processor: str,
        source: bytes,
        name: str,
        language: int,
        steps: Sequence[tuple[int, int, Sequence[str]]],
    ) -> bytes:
        """Take `source` through steps, each an action, the kind that it makes, and options."""
        with _lock, contextlib.ExitStack() as stack:

            def own(create: str, destroy: str, *arguments: object) -> _Handle:
                handle = _Handle()
                self.call(create, *arguments, byref(handle))
                stack.callback(self.call, destroy, handle)
                return handle

            data = own("create_data", "release_data", KIND_SOURCE)
            self.call("set_data", data, len(source), source)
            self.call("set_data_name", data, name.encode())
            info = own("create_action_info", "destroy_action_info")
            self.call("action_info_set_isa_name", info, f"{TRIPLE}--{processor}".encode())
            self.call("action_info_set_language", info, language)
            self.call("action_info_set_logging", info, True)
            for action, kind, options in steps:
                inputs, outputs = (own("create_data_set", "destroy_data_set") for _ in range(2))
                self.call("data_set_add", inputs, data)
                listed = (c_char_p * len(options))(*(option.encode() for option in options))
                self.call("action_info_set_option_list", info, listed, len(options))
                first = functools.partial(own, "action_data_get_data", "release_data", outputs)
                try:
                    self.call("do_action", action, info, inputs, outputs)
                except CompileError as error:
                    raise CompileError(f"{error}{self._log(first)}") from None
                data = first(kind, 0)
            return self._contents(data)

    def _log(self, first: Callable[[int, int], _Handle]) -> str:
        try:
            log = self._contents(first(KIND_LOG, 0)).decode(errors="replace")
        except CompileError:
            return ""
        return "".join(f"\n{line}" for line in log.splitlines() if "error" in line.lower())

    def _contents(self, data: _Handle) -> bytes:
        size = c_size_t()
        self.call("get_data", data, byref(size), None)
        buffer = ctypes.create_string_buffer(size.value)
        self.call("get_data", data, byref(size), buffer)
        return buffer.raw


_library = functools.cache(_Library)


@frozen
class Comgr:
    path: str
    processor: str

    def __attrs_post_init__(self) -> None:
        library = _library(self.path)
        if self.processor not in library.processors:
            raise UnsupportedError(
                f"{self.path} (comgr {library.version}) does not know {self.processor}; "
                "install a newer ROCm"
            )
        if (first := FIRST_LLVM.get(self.processor)) and library.llvm_major < first:
            raise UnsupportedError(
                f"{self.path} has LLVM {library.llvm_major}, and {self.processor} needs AMD's "
                f"{first}; install a newer ROCm"
            )

    @property
    def llvm_major(self) -> int:
        return _library(self.path).llvm_major

    @property
    def identity(self) -> str:
        return _identity(self.path)

    def translate(self, llvm_ir: str, assembly: bool) -> bytes:
        library = _library(self.path)
        numbers = library.numbering

        def run(text: str, *steps: tuple[int, int, Sequence[str]]) -> bytes:
            return library.run(self.processor, text.encode(), "kernel.ll", numbers.llvm_ir, steps)

        optimized = run(llvm_ir, (ACTION_TO_BC, KIND_BC, ["-O3", "-nogpulib", "-S"])).decode()
        as_it_is = ["-O3", "-Xclang", "-disable-llvm-passes"]
        steps = [(ACTION_TO_BC, KIND_BC, [*as_it_is, "-nogpulib"])]
        if assembly:
            steps += [(numbers.to_assembly, KIND_SOURCE, as_it_is)]
        else:
            steps += [(numbers.to_relocatable, KIND_RELOCATABLE, as_it_is)]
            steps += [(numbers.to_executable, KIND_EXECUTABLE, [])]
        return run(with_scalar_negations(optimized), *steps)


@functools.cache
def _identity(path: str) -> str:
    """Releases of ROCm share a comgr version, so the file itself tells them apart."""
    library, file = _library(path), Path(path).resolve()
    stamp = (
        f", {file.stat().st_size} bytes of {int(file.stat().st_mtime)}" if file.is_file() else ""
    )
    return (
        f"comgr {library.version}, LLVM {library.llvm_major}, {file}{stamp}, revision {_REVISION}"
    )
