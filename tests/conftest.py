"""Tests that cross distributions.

AMD launches are emulated, with the checker on. sm90's need the GPU, and skip without it.
"""

import functools
import gc
import os

import pytest
from hypothesis import HealthCheck, Phase, settings

import rocke
from rocke.testing import cases

WMMA = ("gfx1151", "gfx1201", "gfx1250")

settings.register_profile(
    "seeded",
    derandomize=True,
    phases=[Phase.generate],  # shrinking would compile kernels for minutes
    deadline=None,
    database=None,
    suppress_health_check=[
        HealthCheck.function_scoped_fixture,
        HealthCheck.too_slow,
        HealthCheck.filter_too_much,
    ],
)
settings.load_profile("seeded")


def pytest_configure():
    """These only save time. The variables reach the processes started later, as xdist's workers."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads spin on others' cores
    os.environ.setdefault("MALLOC_TOP_PAD_", str(64 << 20))  # or each compile faults its heap in
    gc.set_threshold(50_000)  # a kernel's IR is many objects, which all survive


def arch_of(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    case = parameters.get("case") if item.path.name.endswith("_suite.py") else None
    return case.request.arch if case else parameters.get("arch", parameters.get("amd"))


def is_sampled(item):
    """Each target has a few of a family's conformance cases in the default run."""
    case = item.callspec.params.get("case") if item.path.name.endswith("_suite.py") else None
    return case and case.name in sample_of(item.cls.family, case.request.arch)


def is_slow(item):
    """By default, gfx950 stands for AMD in the broad tests."""
    if item.path.name.endswith(("_properties.py", "_schedules.py", "_masks.py")):
        return arch_of(item) in ("gfx942", *WMMA)
    is_broad = item.path.name.endswith(("_suite.py", "_cases.py"))
    return is_broad and arch_of(item) in WMMA and not is_sampled(item)


@functools.cache
def sample_of(family, arch):
    names = [case.name for case in cases(family, arch)]
    return names[:2] + names[2::4] * (arch == "gfx950")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in filter(is_slow, items):
        item.add_marker("slow")
    on_gfx950 = {item.function for item in items if arch_of(item) == "gfx950"}
    for item in items:
        has_twin = arch_of(item) == "gfx942" and item.function in on_gfx950
        is_case = item.path.name.endswith("_suite.py") and arch_of(item)
        if (has_twin or is_case) and not (is_sampled(item) or item.get_closest_marker("slow")):
            item.add_marker("slow")
            item.add_marker("matrix")


@pytest.fixture(scope="session", autouse=True)
def _checked(rocke_cache):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROCKE_EMULATOR_CHECK", "1")
        yield


@pytest.fixture(autouse=True)
def emulation(request):
    if "arch" in request.fixturenames and request.getfixturevalue("arch") == "sm90":
        if rocke.get_device_arch() != "sm90":
            pytest.skip("needs an sm90 GPU")
        yield None
    else:
        with rocke.emulate(check=True) as emulation:
            yield emulation


@pytest.fixture(params=["gfx942", "gfx950", "sm90", *WMMA])
def arch(request):
    return request.param


@pytest.fixture(params=WMMA)
def wmma(request):
    return request.param


@pytest.fixture(params=["gfx942", "gfx950"])
def amd(request):
    return request.param
