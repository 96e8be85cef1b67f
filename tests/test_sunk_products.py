"""LLVM may sink a matrix instruction into a branch that only some lanes take. None gets there."""

import re

import pytest

import rocke
from rocke.ir import global_ptr, i32
from rocke.ir._types import parse_type
from rocke.lang import KernelBuilder, compute, const, load, loop, store, thread_id, when


def product_for_some_lanes(target, atom, steps):
    with KernelBuilder("some_lanes", threads=target.wave_size, target=target) as builder:
        memory = builder.parameter("memory", global_ptr) + thread_id() * 512
        types = target.op_table[atom.op].operands.values()
        a, b, acc, *scales = (load(memory + 128 * n, parse_type(x)) for n, x in enumerate(types))

        def step(_, sums):
            return compute(atom.op, a, b, sums, *scales, **atom.attributes)

        sums = loop(const(steps, i32), step, acc) if steps else step(0, acc)
        when(thread_id() < 5, lambda: store(memory, sums + sums))
    return builder.kernel


@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize("arch", ["gfx950", "gfx1151", "gfx1201", "gfx1250"])
def test_a_product_that_only_some_lanes_store_is_made_by_all(arch, steps):
    target = rocke.get_target(arch)
    atom = (target.scaled_mma_atoms or target.mma_atoms)[0]
    code = rocke.compile_kernel(product_for_some_lanes(target, atom, steps), arch).assembly()
    *_, last = re.finditer(atom.listing, code)
    assert last.start() < re.search("saveexec|v_cmpx", code).start()
