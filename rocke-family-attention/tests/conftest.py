"""Attention's tests. Those that launch need rocke-emulator and the archs' plugins.

AMD launches are emulated, with the checker on. sm90's need the GPU, and skip without it.
"""

import pytest

import rocke
from rocke.testing import seed_hypothesis

WMMA = ("gfx1151", "gfx1201", "gfx1250")
ARCHS = ("gfx942", "gfx950", "sm90", *WMMA)

seed_hypothesis()


@pytest.fixture(autouse=True)
def emulation(emulation):
    if emulation and (missing := sorted({*ARCHS} - {*rocke.targets()})):
        pytest.skip(f"needs the plugins for {', '.join(missing)}")
    return emulation


@pytest.fixture(params=ARCHS)
def arch(request):
    return request.param


@pytest.fixture(params=WMMA)
def wmma(request):
    return request.param


@pytest.fixture(params=["gfx942", "gfx950"])
def amd(request):
    return request.param
