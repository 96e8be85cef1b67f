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


def is_slow(item):
    """By default, gfx950 stands for AMD in the broad tests, and a WMMA target has a few cases."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    if item.path.name.endswith("_suite.py") and (case := parameters.get("case")):
        arch = case.request.arch
        return arch in WMMA and case.name not in first_cases(item.cls.family, arch)
    if item.path.name.endswith(("_properties.py", "_schedules.py", "_masks.py")):
        return parameters.get("arch") in ("gfx942", *WMMA)
    return item.path.name.endswith("_cases.py") and parameters.get("arch") in WMMA


@functools.cache
def first_cases(family, arch):
    return [case.name for case in cases(family, arch)[:2]]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in filter(is_slow, items):
        item.add_marker("slow")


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
