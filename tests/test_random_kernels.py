"""Seeded random programs of `rocke.dsl` agree with NumPy, and the checker finds no fault in them.

`python tools/random_kernels.py SEED` prints one that fails.
"""

import pytest

import random_kernels
import random_programs
from rocke_arch_sm90._toolchain import find_ptxas


def seeds(usual, every):
    slow = (pytest.param(seed, marks=pytest.mark.slow) for seed in range(usual, every))
    return [*range(usual), *slow]


@pytest.mark.parametrize("seed", seeds(5, 28))
def test_a_random_program_agrees_with_numpy_on_wave64_and_wave32(seed):
    program = random_programs.program(seed)
    random_kernels.check(program, "gfx950")
    random_kernels.check(program, "gfx1201")


@pytest.mark.parametrize("arch", ["sm90"])
@pytest.mark.parametrize("seed", seeds(5, 28))
def test_a_random_program_agrees_with_numpy_on_hopper(seed, arch):
    random_kernels.check(random_programs.program(seed), arch)


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["gfx942", "gfx1151", "gfx1250"])
@pytest.mark.parametrize("seed", range(40, 43))
def test_a_random_program_agrees_on_the_other_targets(seed, arch):
    random_kernels.check(random_programs.program(seed), arch)


@pytest.mark.skipif(not find_ptxas(), reason="needs ptxas, from nvidia-cuda-nvcc")
@pytest.mark.parametrize("seed", seeds(1, 5))
def test_a_random_program_assembles_for_hopper(seed):
    assert random_kernels.build(random_programs.program(3 * seed), "sm90").vector_registers
