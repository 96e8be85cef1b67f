"""Tests that cross distributions.

AMD launches are emulated, with the checker on. sm90's need the GPU, and skip without it.
"""

import pytest

from rocke import _registry
from rocke.testing import seed_hypothesis

WMMA = ("gfx1151", "gfx1201", "gfx1250")

seed_hypothesis()


@pytest.fixture(autouse=True)
def emulation(emulation):
    return emulation


@pytest.fixture(params=["gfx942", "gfx950", "sm90", *WMMA])
def arch(request):
    return request.param


@pytest.fixture
def own_families(monkeypatch):
    """The families that a test makes of its kernels are gone after it."""
    current = _registry.registry()
    monkeypatch.setattr(_registry, "_own", {})
    monkeypatch.setattr(_registry, "_stack", [current])
    monkeypatch.setattr(_registry, "_installed", current)


@pytest.fixture(params=WMMA)
def wmma(request):
    return request.param


@pytest.fixture(params=["gfx942", "gfx950"])
def amd(request):
    return request.param
