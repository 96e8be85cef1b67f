"""Each installed family's functions. Its plugin builds the IR, and the engine does the rest."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from attrs import frozen

import rocke
from rocke.plugin import Family, Launch
from rocke_engine._engine import EngineError, lower_serialized_ir, verify_serialized_ir

_FUNCTIONS = ("lower_llvm", "serialize_ir", "verify", "is_valid", "kernel_name")


@frozen
class _Functions:
    """`kernel` counts a program's kernels in launch order. By default it is the main one."""

    _family: Family

    def is_valid(self, spec: object, arch: str = "gfx950") -> tuple[bool, str]:
        """Whether the spec is legal, and if not, why."""
        try:
            self._launches(spec, arch)
        except EngineError as error:
            return False, str(error)
        return True, ""

    def kernel_name(self, spec: object, arch: str = "gfx950", *, kernel: int | None = None) -> str:
        return self._launch(spec, arch, kernel).name

    def serialize_ir(self, spec: object, arch: str = "gfx950", *, kernel: int | None = None) -> str:
        """The text that the engine takes."""
        built = self._launch(spec, arch, kernel).build()
        return rocke.serialize_for_engine(built, rocke.get_target(arch))

    def verify(self, spec: object, arch: str = "gfx950") -> list[str]:
        """The faults of all its kernels, or the reason why the spec is not legal."""
        try:
            count = len(self._launches(spec, arch))
        except EngineError as error:
            return [str(error)]
        texts = (self.serialize_ir(spec, arch, kernel=index) for index in range(count))
        return [fault for text in texts for fault in verify_serialized_ir(text, arch)]

    def lower_llvm(
        self,
        spec: object,
        arch: str = "gfx950",
        *,
        kernel: int | None = None,
        flavor: str | None = None,
    ) -> str:
        return lower_serialized_ir(
            self.serialize_ir(spec, arch, kernel=kernel), arch, flavor=flavor
        )

    def _launches(self, spec: object, arch: str) -> tuple[Launch, ...]:
        family = self._family
        try:
            target = rocke.get_target(arch)
            return family.program(
                family.validate(family.spec_fields(spec), target), target
            ).launches
        except rocke.ArgumentError as error:
            raise EngineError(str(error)) from None

    def _launch(self, spec: object, arch: str, index: int | None) -> Launch:
        launches = self._launches(spec, arch)
        if index is None:
            return min(launches, key=lambda launch: len(launch.name))
        if index not in range(len(launches)):
            raise EngineError(f"kernel is {index}, but the last kernel is {len(launches) - 1}")
        return launches[index]


def family_functions() -> dict[str, Callable[..., Any]]:
    return {
        f"{name.replace('-', '_')}_{function}": getattr(_Functions(family), function)
        for name, family in rocke.families().items()
        for function in _FUNCTIONS
    }
