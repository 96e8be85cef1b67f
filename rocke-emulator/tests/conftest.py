"""Fixtures of the emulator's tests."""

import numpy as np
import pytest

from rocke_emulator._driver import Driver


@pytest.fixture
def rng():
    return np.random.default_rng(2025)


@pytest.fixture
def driver():
    return Driver()


@pytest.fixture
def low_instruction_limit(driver):
    previous = driver.set_instruction_limit(200_000)
    yield
    driver.set_instruction_limit(previous)


@pytest.fixture(scope="session", autouse=True)
def _cached(rocke_cache):
    """What LLVM's tools make is kept there too."""
