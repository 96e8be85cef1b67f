"""What the expansion must get right about a kernel's own stores, and the memory that it reuses."""

import re
import types

import numpy as np
import pytest

import rocke
from rocke import family
from rocke.dsl import In, Out, dot, f16, f32, grid, pipelined, reduce_grid, tiles, whole, zeros
from rocke.testing import use_plugins
from rocke.testing.guards import guarded

A, B = np.ones((128, 64), np.float16), np.ones((64, 64), np.float16)


def test_an_output_is_cleared_if_the_last_workgroup_writes_only_its_own_tile(arch):
    @rocke.kernel
    def total(x: In["n", f32], y: Out["n", f32]):
        n = grid(n=64)
        everything, is_last = reduce_grid(x[n].sum(), "n")
        if is_last:
            y[n] = everything

    y = total(np.ones(256, np.float32), np.full(256, 5, np.float32), arch=arch)
    assert sorted(y) == [0] * 192 + [256] * 64


def test_a_scalar_cannot_take_the_name_of_the_count_of_tiles():
    @rocke.kernel
    def fill(y: Out["n", f32], work_tiles: int):
        y[grid("n")] = work_tiles

    with pytest.raises(rocke.IRError, match="has its own 'work_tiles'; use another name"):
        fill.plan(np.ones(2, np.float32), 7, arch="gfx950")


def test_a_variable_is_not_written_to_shared_memory_while_a_product_may_read_it():
    @rocke.kernel
    def doubling(a: In["m k", f16], b: In["k n", f16], c: Out["m n", f32], steps: int):
        k, n = whole("k", "n")
        state, sums = b[k, n], zeros(m=128, n=64)
        for _ in range(steps):
            for m in tiles(m=128):
                sums += dot(a[m, k], state)
            state *= 2
        c[whole(m=128), n] = sums

    code = doubling.plan(A, B, steps=2, arch="sm90").kernels[-1].llvm_ir
    after = code[code.rindex("wgmma.mma_async") :]
    assert "bar.sync" in after[: re.search(r"store .* addrspace\(3\)", after).start()]


@pytest.mark.parametrize(("is_repeated", "shift"), [(False, 0), (True, 0), (True, 64)])
def test_stores_to_one_place_do_not_go_by_tma_which_keeps_no_order(is_repeated, shift):
    @rocke.kernel
    def products(a: In["m k", f16], b: In["k n", f16], c: Out["m n", f16], steps: int):
        n = grid(n=64)
        for step in range(steps if is_repeated else 1):
            for m in tiles(m=128, start=step * shift):
                sums = zeros(m, n)
                for k in pipelined(k=64):
                    sums += dot(a[m, k], b[k, n])
                c[m, n] = sums + step

    assert ("c is stored by TMA" in products.explain(A, B, steps=2, arch="sm90")) != is_repeated


def test_in_place_a_store_waits_for_a_load_of_another_shape(arch):
    class Shift(family.Signature):
        x = family.In("n", dtype="fp32")
        y = family.Out("n", dtype="fp32", in_place=("x",))

    shift = family.family("shift", Shift)
    shift.candidate(lambda problem, target: family.Config())

    @shift.kernel
    def kernel(x, y):
        n = whole(n=2048)
        y[n] = x[n] - x[0]

    shift.reference(sizes={"n": (5,)})(lambda x: x - x[0])

    x = np.arange(5, 2053, dtype=np.float32)
    families, candidates = family.hooks(shift)
    plugin = types.SimpleNamespace(rocke_families=families, rocke_candidates=candidates)
    with use_plugins({"shift": plugin}), guarded(arch) as guards:
        guards.call(shift, x, y=x, arch=arch)
    np.testing.assert_array_equal(x, np.arange(2048))
