"""Conformance suites. Name your plugin in a subclass:

    class TestMine(FamilySuite):
        family = "mine"

A kernel runs on a matching GPU, or else on an emulator with its checker on. With neither it is only
compiled, and its test skips.
"""

from __future__ import annotations

import contextlib
import re
import zlib
from typing import ClassVar

import attrs
import numpy as np
import pytest

import rocke
from rocke._compile._compiler import find_toolchain
from rocke._compile._lowering import disagreement
from rocke._dispatch._reports import plugin_problems
from rocke._registry import registry
from rocke._runtime._devices import is_emulated, matching_gpu
from rocke.ir import parse, serialize, verify
from rocke.plugin import Case, Request
from rocke.target import Target
from rocke.testing._cases import cases, run_case
from rocke.testing._probes import Probe, probes

__all__ = ["ArchSuite", "FamilySuite"]

pytest_plugins = ["rocke.testing._pytest"]


def _running(target: Target, *, copy: bool = False) -> contextlib.AbstractContextManager[object]:
    if matching_gpu(target):
        return contextlib.nullcontext()
    if not is_emulated(target):
        pytest.skip(f"it compiles, but nothing here runs {target.name}")
    return rocke.emulate(check=True, copy=copy)


def _problems_of(distribution: str, family: str | None = None) -> list[str]:
    is_own = re.compile(rf"(^| and ){re.escape(distribution)}[ ']").search
    return list(filter(is_own, plugin_problems(family)))


def _serves(request: Request) -> bool:
    try:
        rocke.dispatch(request)
    except rocke.UnsupportedError:
        return False
    return True


@pytest.mark.no_device
@pytest.mark.usefixtures("rocke_cache")
class FamilySuite:
    """Each of a family's conformance cases, on every installed target."""

    family: ClassVar[str]

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "case" in metafunc.fixturenames:
            found = [(arch, case) for arch in rocke.targets() for case in cases(self.family, arch)]
            names = [f"{arch}-{self.family}-{case.name}" for arch, case in found]
            metafunc.parametrize("case", [case for _, case in found], ids=names)

    def test_its_plugin_loads_and_its_example_is_served_where_it_has_cases(self) -> None:
        example = registry().get("families", self.family, "family").conformance.example
        assert not _problems_of(registry().owner("families", self.family), self.family)
        served = [arch for arch in rocke.targets() if _serves(attrs.evolve(example, arch=arch))]
        assert served, "it serves its example on no installed arch"
        tested = [arch for arch in rocke.targets() if cases(self.family, arch)]
        assert served == tested, f"it serves its example on {served}, but has cases for {tested}"

    @pytest.mark.slow
    def test_the_ir_verifies_reads_back_and_lowers_alike(self, case: Case) -> None:
        choice = rocke.dispatch(case.request, candidate=case.candidate, spec=case.spec)
        engines, target = registry().all("engines"), choice.target
        for kernel in choice.build():
            assert verify(kernel, target.op_table) == []
            text = rocke.serialize_for_engine(kernel, target)
            assert serialize(read := parse(text)) == text
            for engine in engines:
                assert (
                    disagreement(engine, read, target, rocke.default_flavor(target), True) is None
                )
        if not engines:
            pytest.skip("the IR is right, but there is no second engine to compare")

    def test_it_compiles_and_agrees_with_its_reference(self, case: Case) -> None:
        choice = rocke.dispatch(case.request, candidate=case.candidate, spec=case.spec)
        try:
            find_toolchain(choice.target)
        except rocke.CompileError as error:  # the arch's own suite fails for that
            pytest.skip(str(error))
        assert all(kernel.binary for kernel in choice.compile().kernels)
        # From one target to the next, a case's arrays are used in place or copied, as for a GPU.
        turn = list(rocke.targets()).index(choice.target.name) + zlib.crc32(case.name.encode())
        with _running(choice.target, copy=turn % 2 == 1):
            assert run_case(case).failure is None


@pytest.mark.no_device
@pytest.mark.usefixtures("rocke_cache")
class ArchSuite:
    """Each of a target's atoms and copies, in a small kernel of its own."""

    arch: ClassVar[str]

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "probe" in metafunc.fixturenames:
            found = list(probes(rocke.get_target(self.arch)))
            metafunc.parametrize("probe", found, ids=[probe.name for probe in found])

    def test_its_plugin_loads_and_its_heuristics_are_sound(self) -> None:
        assert not _problems_of(registry().owner("targets", rocke.get_target(self.arch).name))

    @pytest.mark.sample(12)
    def test_an_atom_is_in_the_listing_and_computes_as_declared(self, probe: Probe) -> None:
        target = rocke.get_target(self.arch)
        kernel = rocke.compile_kernel(probe.build(), target)
        assert probe.listing, "give the atom a `listing`"
        assert re.search(probe.listing, kernel.assembly()), f"no {probe.listing!r} in the listing"
        with _running(target):
            np.testing.assert_array_equal(*probe.run(kernel))
