"""Tests that launch need rocke-emulator and the archs' plugins.

AMD launches are emulated, with the checker on. sm90's need the GPU, and skip without it.
"""

import pytest

from rocke.testing import seed_hypothesis

seed_hypothesis()


@pytest.fixture(autouse=True)
def emulation(emulation):
    return emulation


@pytest.fixture(params=("gfx942", "gfx950", "sm90", "gfx1151", "gfx1201", "gfx1250"))
def arch(request):
    return request.param
