"""Opens a bundle in Python, and makes plans of its programs."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from attrs import evolve, frozen

from rocke._bundle import _format
from rocke._bundle._rules import stored_fields
from rocke._compile._compiler import compile_kernel, find_toolchain, lower_kernel_to_llvm
from rocke._compile._counts import SHARED, shared_fields
from rocke._dispatch._choice import Choice, dispatch, family_of
from rocke._errors import ArgumentError, BundleError, IRError, UnsupportedError
from rocke._registry import registry
from rocke._runtime._devices import with_compute_units
from rocke._runtime._kernel import CompiledKernel
from rocke._runtime._plan import Plan
from rocke._runtime._serving import remedy_for, require_compiling
from rocke.expr import Condition, Term, first_failure, from_data
from rocke.ir import KernelDef, Type, parse
from rocke.ir._types import parse_parameter_type, signed
from rocke.plugin import Launch, Program, Request, Resources, TensorMap
from rocke.target import Target

_Fields = Mapping[str, Any]

_log = logging.getLogger("rocke")
_OUTDATED = (
    "it is of version 1, whose kernels trust lengths and offsets on the device, leave unused rows "
    "of results unwritten, can be wrong in 8-bit attention, in gradients at large scores and for "
    "blocks that are listed twice, and may hold an instruction that some GPUs miscompute, and "
    "whose arrays C cannot check for overlap"
)


def engine_build_id() -> str:
    """Empty if no engine is installed."""
    for engine in registry().all("engines"):
        with contextlib.suppress(UnsupportedError):
            return str(engine.build_id())
    return ""


def open_bundle(folder: str | os.PathLike[str], *, exact_build: bool = False) -> Bundle:
    """Read and check a whole bundle. The folder is not needed afterwards.

    Args:
        exact_build: Refuse one that another build of the engine made, and not just warn.
    """
    try:
        bundle = Bundle(Path(folder))
        if bundle.version == 1:
            _log.warning("rocke: rebuild the bundle %s: %s", folder, _OUTDATED)
        if bundle.build_id != (ours := engine_build_id()):
            warning = f"the bundle's build id is {bundle.build_id!a}, and this engine's is {ours!a}"
            if exact_build:
                raise BundleError(warning)
            _log.warning("rocke: %s", warning)
    except (BundleError, ArgumentError, IRError) as error:
        raise BundleError(f"cannot open the bundle {folder}: {error}") from None
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise BundleError(f"cannot open the bundle {folder}: it is malformed: {error!r}") from None
    return bundle


class Bundle:
    """Made by `open_bundle`. Pass it to `rocke.serve`, or ask it for a `plan`.

    Attributes:
        kernel_ids: Those of the programs that it holds, for all its targets.
        has_binaries: It serves with no compiler.
        version: Of its format.
    """

    def __init__(self, folder: Path) -> None:
        manifest = _format.read_manifest(folder)
        _format.require_intact(manifest)
        self.version: int = manifest["version"]
        self.build_id = str(manifest["build_id"])
        self.targets = tuple(manifest["targets"])
        self.has_binaries = True
        self._compute_units: dict[str, int] = {}
        self._programs: dict[tuple[str, str, str], list[_Program]] = {}
        for arch, target in manifest["targets"].items():
            _format.read_file(folder, target["pack"])
            self._compute_units[arch] = target["facts"]["target.compute_units"]
            kernels = [_Kernel.read(folder, entry) for entry in target["kernels"]]
            self.has_binaries &= all(kernel.binary for kernel in kernels)
            for family, rules in target["families"].items():
                counts = rules.get("run_time_counts", {})
                programs = [_Program(entry, kernels, counts) for entry in rules["programs"]]
                for candidate in rules["candidates"]:
                    own = sorted({v["program"] for v in candidate["variants"] if "program" in v})
                    found = [programs[index] for index in own if programs[index].kernels]
                    self._programs[arch, family, candidate["name"]] = found
        every = (program.id for programs in self._programs.values() for program in programs)
        self.kernel_ids = tuple(dict.fromkeys(every))

    def plan(self, request: Request) -> Plan:
        """With the kernels that dispatch chooses, or else the most similar that are right."""
        choice = dispatch(request)
        if choice.target.name not in self.targets:
            known = ", ".join(self.targets)
            raise BundleError(f"the bundle is for {known}, not for {choice.target.name!r}")
        if plan := self.find(choice, exact=False):
            return plan
        raise UnsupportedError(
            f"the bundle has neither {choice.kernel_id} nor a kernel that can stand in for it; "
            f"{remedy_for(choice)}"
        )

    def find(self, choice: Choice, *, exact: bool) -> Plan | None:
        """The plan for a choice if the bundle has its kernels, or without `exact`, similar ones."""
        if not (count := self._compute_units.get(choice.target.name)):
            return None
        # A kernel may have the count built in, so its grid must follow the same one.
        family, target = family_of(choice.request), with_compute_units(choice.target, count)
        facts = {**choice.request.facts(), **target.facts}
        for distance, stored, fields in self._nearest(choice, exact or choice.is_pinned):
            counts = stored.counts_for(fields)
            program = stored.with_counts(**counts)
            if first_failure(program.conditions, facts) is None:
                return Plan(
                    request=choice.request,
                    spec=types.MappingProxyType(stored.spec | counts) if distance else choice.spec,
                    target=target,
                    kernels=tuple(kernel.loaded(target) for kernel in stored.kernels),
                    family=family,
                    program=program,
                    leaves_rows=self.version == 1,
                )
        return None

    def _nearest(self, choice: Choice, exact: bool) -> Iterator[tuple[int, _Program, _Fields]]:
        """Each program's distance, which is 0 only for the choice's; it; and the wanted fields."""
        family = family_of(choice.request)
        place = choice.target.name, family.name
        wanted = stored_fields(family, choice.spec)
        for key, programs in self._programs.items():
            if key[:2] == place:
                yield from ((0, each, wanted) for each in programs if each.is_for(wanted))
        for verdict in () if exact else choice.verdicts:
            if verdict.spec is not None:
                fields = stored_fields(family, verdict.spec)
                programs = self._programs.get((*place, verdict.candidate), [])
                # A program that is older than an option has no condition to refuse it with.
                used = {name for name, value in fields.items() if value}
                programs = [each for each in programs if used <= each.spec.keys()]
                distances = [(1 + each.distance(fields), each, fields) for each in programs]
                yield from sorted(distances, key=lambda entry: entry[0])


@frozen(eq=False)
class _Kernel:
    name: str
    threads: int
    parameters: tuple[tuple[str, Type], ...]
    ir: bytes
    binary: bytes | None
    resources: Resources | None

    @classmethod
    def read(cls, folder: Path, entry: Mapping[str, Any]) -> _Kernel:
        return cls(
            entry["name"],
            entry["threads"],
            tuple((x["name"], parse_parameter_type(x["type"])) for x in entry["parameters"]),
            _format.read_file(folder, entry["ir"]),
            entry["binary"] and _format.read_file(folder, entry["binary"]),
            entry["binary"] and Resources(**entry["resources"]),
        )

    def build(self) -> KernelDef:
        unsigned = frozenset(name for name, type in self.parameters if signed(type) is not type)
        return evolve(parse(self.ir.decode()), unsigned=unsigned)

    def loaded(self, target: Target) -> CompiledKernel:
        if not self.binary:
            require_compiling(f"a code object of {self.name}")
            return _compiled(self, target)
        return CompiledKernel(
            name=self.name,
            target=target,
            threads=self.threads,
            parameters=self.parameters,
            binary=self.binary,
            origin=_Stored(self, target),
        )


@functools.lru_cache(maxsize=256)
def _compiled(kernel: _Kernel, target: Target) -> CompiledKernel:
    return compile_kernel(kernel.build(), target)


@frozen
class _Stored:
    _kernel: _Kernel
    _target: Target

    @property
    def llvm_ir(self) -> str:
        return lower_kernel_to_llvm(self._kernel.build(), self._target)

    def resources(self, binary: bytes) -> Resources:
        assert self._kernel.resources
        return self._kernel.resources

    def assembly(self) -> str:
        require_compiling(f"a listing of {self._kernel.name}")
        return find_toolchain(self._target).assembly(self.llvm_ir)


class _Program:
    """A stored program, which serves every value of its family's run-time counts above 1."""

    def __init__(self, entry: _Fields, kernels: list[_Kernel], counts: Mapping[str, int]) -> None:
        self.id: str = entry["id"]
        self.spec: dict[str, Any] = dict(entry["spec"])
        self.kernels = [kernels[launch["kernel"]] for launch in entry["launches"]]
        self._entry, self._counts = entry, counts
        self.with_counts = functools.cache(self._read)
        self.with_counts(**self.counts_for(self.spec))  # refuses a malformed one at once

    def is_for(self, wanted: _Fields) -> bool:
        return self.spec == shared_fields(wanted, self._counts)

    def distance(self, wanted: _Fields) -> int:
        """A count is the more unlike another, the more often it would have to double."""

        def bits(value: object) -> int:
            return max(value, 0).bit_length() if isinstance(value, int) else 0

        wanted, has = shared_fields(wanted, self._counts), self.spec
        differing = (name for name in wanted if has.get(name, wanted[name]) != wanted[name])
        return sum(max(1, abs(bits(wanted[name]) - bits(has[name]))) for name in differing)

    def counts_for(self, wanted: _Fields) -> dict[str, int]:
        """The nearest to the wanted ones that its kernels take."""
        return {name: max(wanted[name], SHARED) for name in self._counts if self.spec[name] > 1}

    def _read(self, **counts: int) -> Program:
        facts = {f"spec.{name}": count for name, count in counts.items()}
        entry = _filled_in(self._entry, facts) if facts else self._entry
        return Program(
            launches=tuple(map(_launch, entry["launches"], self.kernels)),
            conditions=tuple(
                Condition(from_data(each["holds"]), each["reason"]) for each in entry["conditions"]
            ),
            workspace_bytes=from_data(entry["workspace_bytes"]),
        )


def _filled_in(data: Any, facts: Mapping[str, int]) -> Any:
    """The data, with the values of these facts wherever its rules read them."""
    match data:
        case ["field", str(name)]:
            return facts.get(name, data)
        case list():
            return [_filled_in(item, facts) for item in data]
        case dict():
            return {key: _filled_in(value, facts) for key, value in data.items()}
    return data


def _launch(entry: Mapping[str, Any], kernel: _Kernel) -> Launch:
    names = (name for name, _ in kernel.parameters)
    return Launch(
        name=kernel.name,
        build=kernel.build,
        grid=tuple(map(from_data, entry["grid"])),
        arguments=dict(zip(names, map(_argument, entry["arguments"]), strict=True)),
    )


def _argument(data: Any) -> Term | TensorMap:
    if not isinstance(data, dict):
        return from_data(data)
    extents, strides = (tuple(map(from_data, data[name])) for name in ("extents", "strides"))
    return TensorMap(array=data["array"], extents=extents, strides=strides, box=tuple(data["box"]))
