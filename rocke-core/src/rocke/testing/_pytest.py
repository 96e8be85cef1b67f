"""The pytest plugin: fixtures for tests that launch kernels, and the sample that runs by default.

Nothing here touches a test that has none of these fixtures or markers.
"""

from __future__ import annotations

import contextlib
import functools
import os
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import pytest

import rocke
from rocke._registry import registry
from rocke._runtime._devices import Emulation, is_emulated, matching_gpu
from rocke.plugin import Case

_WEEK = 7 * 24 * 3600
_GOLDEN_RATIO = (1 + 5**0.5) / 2
_MARKERS = (
    "slow: takes long, so `-m 'not slow'` leaves it out",
    "matrix: slow only because it is outside the sample",
    "sample(count): only that many of its sets of parameters are in the sample",
    "every_arch: is in the sample on each of its targets",
    "no_device: the fixture `emulation` neither emulates it nor skips it",
)


def pytest_configure(config: pytest.Config) -> None:
    for marker in _MARKERS:
        config.addinivalue_line("markers", marker)


@pytest.fixture(scope="session")
def rocke_cache(
    pytestconfig: pytest.Config, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[Path]:
    """A compile cache for tests, in place of the user's. Later runs and xdist's workers share it.

    It is `ROCKE_TEST_CACHE_DIR`, or else a folder of pytest's cache that keeps a week's entries.
    """
    if chosen := os.environ.get("ROCKE_TEST_CACHE_DIR"):
        folder = pytestconfig.invocation_params.dir / Path(chosen).expanduser()
    elif hasattr(pytestconfig, "cache") and os.access(pytestconfig.rootpath, os.W_OK):
        for entry in (folder := pytestconfig.cache.mkdir("rocke")).iterdir():
            with contextlib.suppress(OSError):  # Another worker may have removed it.
                if entry.stat().st_mtime < time.time() - _WEEK:
                    entry.unlink()
    else:
        folder = tmp_path_factory.mktemp("rocke")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROCKE_CACHE_DIR", str(folder))
        yield folder


@pytest.fixture(scope="session")
def _rocke_checker() -> Iterator[None]:
    """Turns the emulator's checker on for other threads and processes too."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROCKE_EMULATOR_CHECK", "1")
        yield


@pytest.fixture
def emulation(
    request: pytest.FixtureRequest, rocke_cache: Path, _rocke_checker: None
) -> Iterator[Emulation | None]:
    """Runs a test's launches on the emulator, with its checker on, and gives its counters.

    If the test's `arch` has no emulator, they run on that GPU. With neither, the test skips.
    """
    if request.node.get_closest_marker("no_device"):
        yield None
        return
    arch = request.getfixturevalue("arch") if "arch" in request.fixturenames else None
    if arch is None and not registry().all("emulators"):
        pytest.skip("needs an emulator")
    if arch is not None and arch not in rocke.targets():
        pytest.skip(f"needs the plugin for {arch}")
    if arch is None or is_emulated(rocke.get_target(arch)):
        with rocke.emulate(check=True) as emulation:
            yield emulation
    elif matching_gpu(rocke.get_target(arch)):
        yield None
    else:
        pytest.skip(f"nothing here runs {arch}")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """Marks what lies outside the sample as `slow` and `matrix`."""
    tests = defaultdict(list)
    for item in items:
        if isinstance(item, pytest.Function):
            tests[item.parent, item.originalname].append(item)
    for variants in tests.values():
        sample = variants
        if "rocke_cache" in variants[0].fixturenames and hasattr(variants[0], "callspec"):
            sample = _by_case(variants) if _case_of(variants[0]) else _by_target(variants)
        sample = [item for item in sample if not item.get_closest_marker("slow")]
        if marker := variants[0].get_closest_marker("sample"):
            sample = _spread(sample)[: marker.args[0]]
        for item in set(variants) - set(sample):
            if not item.get_closest_marker("slow"):
                item.add_marker("slow")
                item.add_marker("matrix")


def _spread(items: list[pytest.Function]) -> list[pytest.Function]:
    """The items in an order whose first few are far apart, whatever their parameters' periods."""
    return [items[n] for n in sorted(range(len(items)), key=lambda n: n * _GOLDEN_RATIO % 1)]


@functools.cache
def _leading_targets() -> set[str]:
    """The default target, and a local GPU's."""
    names = {name for name, target in rocke.targets().items() if target.is_default}
    with contextlib.suppress(rocke.ArgumentError):
        names.add(rocke.get_target().name)
    return names


def _by_target(variants: list[pytest.Function]) -> list[pytest.Function]:
    """Leaves out those on other targets, if the test also runs on a leading one."""
    names = set(rocke.targets())
    targets = {
        item: names & {x for x in item.callspec.params.values() if isinstance(x, str)}
        for item in variants
    }
    leading = _leading_targets() & set().union(*targets.values())
    if not leading or variants[0].get_closest_marker("every_arch"):
        return variants
    return [item for item in variants if not targets[item] or targets[item] & leading]


def _case_of(item: pytest.Function) -> Case | None:
    """The conformance case of a test in a family's suite."""
    case = item.callspec.params.get("case")
    return case if isinstance(case, Case) and hasattr(item.cls, "family") else None


def _by_case(variants: list[pytest.Function]) -> list[pytest.Function]:
    """A quarter of a family's cases on a leading target, and a different one on each other."""
    by_arch = defaultdict(list)
    for item in variants:
        if case := _case_of(item):
            by_arch[case.request.arch].append(item)
    sample = []
    for turn, (arch, items) in enumerate(by_arch.items()):
        sample += items[::4] if arch in _leading_targets() else [_spread(items)[turn % len(items)]]
    return sample
