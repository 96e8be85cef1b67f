"""Split-K, stream-K and clusters on seeded random shapes, with garbage in the workspace."""

import math

import numpy as np
import pytest

import rocke
from rocke.dsl import In, Out, grid, i32, reduce_cluster, reduce_grid, tiles, zeros
from rocke.testing.guards import guarded

ROWS, PART, STEP = 2, 32, 16


def end_to_end(a, b):
    """Joins two runs' (Σ x, Σ x·position, length). Any other order gives another result."""
    return a[0] + b[0], a[1] + b[1] + a[2] * b[0], a[2] + b[2]


@rocke.kernel
def moments(
    x: In["b r k", i32], first: Out["b r", i32], rest: Out["b r", i32],
    *, persistent=False, stream_k=False,
):  # fmt: skip
    b, r, part = grid("b", r=ROWS, k=PART, persistent=persistent, stream_k=stream_k)
    total, moment = zeros(r, dtype=i32), zeros(r, dtype=i32)
    for k in tiles(k=STEP, start=part.start, stop=part.stop):
        total += x[b, r, k].sum(k)
        moment += (x[b, r, k] * (k - part.start)).sum(k)
    whole, is_last = reduce_grid((total, moment, part.stop - part.start), "k", end_to_end)
    if is_last:
        first[b, r] = whole[1]
    (more, extra), is_last = reduce_grid((total + moment, moment), "k")
    if is_last:
        rest[b, r] = more - extra


@rocke.kernel
def cluster_moments(x: In["b r k", i32], first: Out["b r", i32], rest: Out["b r", i32], *, block):
    b, r, k = grid("b", r=ROWS, k=block, cluster=4, persistent=True)
    total, moment = x[b, r, k].sum(k), (x[b, r, k] * (k - k.start)).sum(k)
    first[b, r] = reduce_cluster((total, moment, k.stop - k.start), end_to_end)[1]
    rest[b, r] = reduce_cluster((total, moment))[0]


def check(kernel, arch, longest, **constants):
    """Runs one plan on the edge cases, and then on random shapes."""
    rng, workgroups = np.random.default_rng(longest), rocke.get_target(arch).compute_units
    shapes = [(0, 3, 40), (2, 0, 40), (2, 3, 0), (1, 1, STEP - 3), (3, 5, PART), (1, 2, longest)]
    shapes.append((workgroups + 3, 1, 2 * PART + 1))
    shapes += np.exp(rng.random((30, 3)) * np.log([workgroups, 9, longest])).astype(int).tolist()
    # A plan for reversed arrays assumes nothing of strides, and so serves every shape.
    x, first, rest = (np.flip(np.zeros([2] * rank, np.int32)) for rank in (3, 2, 2))
    plan = kernel.plan(x, first, rest, **constants, arch=arch)
    garbage = rng.integers(-1, 4, 1 << 17, np.int32)  # Much of it looks like counts.
    for shape in (shape for shape in shapes if math.prod(shape) < 1 << 15):
        x = rng.integers(-99, 99, shape, np.int32)
        with guarded(arch) as guards:
            first, total = guards.call(plan, x, workspace=garbage)
        np.testing.assert_array_equal(first, x @ np.arange(x.shape[-1]), f"of {shape}")
        np.testing.assert_array_equal(total, x.sum(-1), f"of {shape}")


@pytest.mark.parametrize("how", ["split", "persistent", "stream_k"])
@pytest.mark.parametrize(
    "arch", ["gfx942", pytest.param("gfx1201", marks=pytest.mark.slow), "sm90"]
)
def test_the_grid_folds_its_parts_in_order_on_any_shape(arch, how):
    check(moments, arch, 40 * PART, persistent=how == "persistent", stream_k=how == "stream_k")


@pytest.mark.parametrize("arch", ["gfx950", "sm90"])
def test_a_cluster_folds_its_ranks_in_order_on_any_shape(arch):
    check(cluster_moments, arch, 256, block=256 // min(rocke.get_target(arch).max_cluster, 4))
