"""Seeded random programs of `rocke.dsl` agree with NumPy, and the checker finds no fault in them.

`python tools/random_kernels.py SEED` prints one that fails.
"""

import pytest

import random_kernels


def seeds(usual, every):
    slow = (pytest.param(seed, marks=pytest.mark.slow) for seed in range(usual, every))
    return [*range(usual), *slow]


@pytest.mark.parametrize("arch", ["gfx950", "gfx1201", "sm90"])
@pytest.mark.parametrize("seed", seeds(8, 40))
def test_a_random_program_agrees_with_numpy(seed, arch):
    random_kernels.program(seed).check(arch)


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["gfx942", "gfx1151", "gfx1250"])
@pytest.mark.parametrize("seed", range(40, 44))
def test_a_random_program_agrees_on_the_other_targets(seed, arch):
    random_kernels.program(seed).check(arch)
