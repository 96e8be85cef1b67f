"""The pytest plugin: fixtures for tests that launch kernels, and the sample that runs by default.

Nothing here touches a test that asks for none of these fixtures and is in no conformance suite.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

import pytest

import rocke
from rocke._registry import registry
from rocke._runtime._devices import Emulation, matching_gpu
from rocke.plugin import Case
from rocke.testing._cases import cases, is_emulated

_MARKERS = (
    "slow: takes long, so `-m 'not slow'` leaves it out",
    "matrix: slow only because it is outside the sample of targets and conformance cases",
    "every_arch: is in the sample on each of its targets",
    "no_device: the fixture `emulation` neither emulates it nor skips it",
)


def pytest_configure(config: pytest.Config) -> None:
    for marker in _MARKERS:
        config.addinivalue_line("markers", marker)


@pytest.fixture(scope="session")
def rocke_cache(
    pytestconfig: pytest.Config, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[None]:
    """A compile cache of this run's own, in place of the user's. xdist's workers share it."""
    own = tmp_path_factory.getbasetemp()
    folder = own.parent if hasattr(pytestconfig, "workerinput") else own
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROCKE_CACHE_DIR", str(folder / "rocke-cache"))
        yield


@pytest.fixture(scope="session")
def _rocke_checker() -> Iterator[None]:
    """Turns the emulator's checker on for other threads and processes too."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROCKE_EMULATOR_CHECK", "1")
        yield


@pytest.fixture
def emulation(
    request: pytest.FixtureRequest, rocke_cache: None, _rocke_checker: None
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
    """Marks what lies outside the sample as `slow` and `matrix`.

    A test that is repeated over targets is in the sample on the default target, and on a local
    GPU's. A family's conformance cases are sampled on each target.
    """
    ours = [
        item
        for item in items
        if isinstance(item, pytest.Function)
        and "rocke_cache" in item.fixturenames
        and hasattr(item, "callspec")
    ]
    if not ours:
        return
    targets = rocke.targets()
    leading = {name for name, target in targets.items() if target.is_default}
    with contextlib.suppress(rocke.ArgumentError):
        leading.add(rocke.get_target().name)
    archs = {
        item: {x for x in item.callspec.params.values() if isinstance(x, str) and x in targets}
        for item in ours
    }
    has_lead = {(item.parent, item.originalname) for item in ours if archs[item] & leading}

    @functools.cache
    def sample(family: str, arch: str) -> list[str]:
        names = [case.name for case in cases(family, arch)]
        return names[:2] + names[2::4] * (arch in leading)

    for item in ours:
        case, family = item.callspec.params.get("case"), getattr(item.cls, "family", None)
        if isinstance(case, Case) and family:
            is_sampled = case.name in sample(family, case.request.arch)
        else:
            is_repeat = archs[item] and (item.parent, item.originalname) in has_lead
            is_sampled = not is_repeat or bool(archs[item] & leading)
        if not (is_sampled or any(map(item.get_closest_marker, ("slow", "every_arch")))):
            item.add_marker("slow")
            item.add_marker("matrix")
