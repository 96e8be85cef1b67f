"""LLVM would negate only every other float of a vector that is made of selected words."""

import numpy as np
import pytest

import rocke
from rocke.dsl import In, Out, f32, grid, i32, where


@rocke.kernel
def negated(x: In["n", i32], factor: In["n", f32], y: Out["n", f32]):
    n = grid(n=2048)
    words = x[n]
    y[n] = -where(words % 3 == 0, words, 0).bitcast(f32) * factor[n]


@pytest.mark.parametrize("arch", ["gfx950", "gfx1201"])
def test_every_element_changes_its_sign(emulation, arch):
    x = np.arange(1, 2049, dtype=np.float32)
    words = x.view(np.int32)
    assert (negated(words, x, arch=arch) == -np.where(words % 3 == 0, x, 0) * x).all()
