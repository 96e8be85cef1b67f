"""A compiled kernel: a binary that can be launched, and where it came from."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Protocol

from attrs import field, frozen

from rocke._runtime._launch import launch_on_arrays
from rocke.ir import Type
from rocke.plugin import Resources
from rocke.target import Target


class Origin(Protocol):
    """Where a binary came from: a compiler, or a bundle."""

    @property
    def llvm_ir(self) -> str: ...
    def resources(self, binary: bytes) -> Resources: ...
    def assembly(self) -> str: ...


@frozen(kw_only=True, eq=False)
class CompiledKernel:
    """A kernel's binary, with what it was made from.

    `debug_sites` describes its prints, assertions and watches, if it has any. The binary then
    takes a debug buffer after its `parameters`, which each launch supplies.
    """

    name: str
    target: Target
    threads: int
    parameters: tuple[tuple[str, Type], ...]
    binary: bytes = field(repr=False)
    debug_sites: str = field(default="", repr=False)
    _origin: Origin = field(repr=False)

    @property
    def llvm_ir(self) -> str:
        """It carries the source lines, unless the kernel came from a bundle."""
        return self._origin.llvm_ir

    @functools.cached_property
    def resources(self) -> Resources:
        return self._origin.resources(self.binary)

    def assembly(self) -> str:
        """The compiler's listing. It compiles again."""
        return self._origin.assembly()

    def launch(self, grid: int | Sequence[int], *arguments: object, stream: object = None) -> None:
        """Run `grid` workgroups. Arrays go to pointer parameters; NumPy's are waited for."""
        launch_on_arrays(self, grid, arguments, stream)
