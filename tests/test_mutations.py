"""The checker notices when a wait or a barrier of our own kernels is weakened."""

import re

import attrs
import numpy as np
import pytest

import rocke
from machine_code import main_loop
from rocke.ir import f32, global_ptr, i32
from rocke.lang import KernelBuilder, loop, schedule_fence
from rocke.tile import TensorView, Tile, coalesced, dense, shared_memory, store_tile, wait
from rocke_emulator import KernelFault
from rocke_family_gemm import GemmRequest

NOP = 0xBF800000


def waitcnt(vm=63, lgkm=15):
    return 0xBF8C0070 | vm & 15 | vm >> 4 << 14 | lgkm << 8


def patched(kernel, instruction, word):
    at = instruction.offset
    binary = kernel.binary[:at] + word.to_bytes(4, "little") + kernel.binary[at + 4 :]
    return attrs.evolve(kernel, binary=binary)


def mutants(code):
    """Each barrier removed, and each count of each wait raised by one."""
    for instruction in code:
        if instruction.mnemonic == "s_barrier":
            yield instruction, "barrier", NOP
        for counter, count in instruction.counts.items():
            yield instruction, counter, waitcnt(**{**instruction.counts, counter: count + 1})


def has_nothing_to_wait_for(code, wait, counter):
    """Whether earlier waits already leave no more operations than this one allows.

    Every barrier of ours waits for LDS, whether or not the compiler has just done so.
    """
    prefixes = {"vm": ("buffer_", "global_"), "lgkm": ("ds_", "s_load")}[counter]
    at, left = code.index(wait), 99
    for instruction in code[at + 1 :] + code[:at]:
        left += instruction.mnemonic.startswith(prefixes)
        left = min(left, instruction.counts.get(counter, left))
    return left <= wait.counts[counter]


def is_stricter_than_needed(code, wait, counter):
    """LLVM writes no count above 14, even for a read that 15 or more others have followed."""
    reads = [i for i in code[: code.index(wait)] if i.mnemonic.startswith("ds_read")]
    return counter == "lgkm" and wait.counts[counter] == 14 and len(reads) > 15


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    ("candidate", "spec"),
    [
        *((candidate, None) for candidate in ("large", "medium", "skinny", "general")),
        ("general", {"pipeline": "mem"}),
        ("general", {"pipeline": "compv4"}),
        ("general", {"direct_to_lds": True}),
        ("general", {"pipeline": "compv4", "direct_to_lds": True, "stages": 3}),
    ],
    ids=str,
)
def test_each_mutant_is_reported_or_provably_harmless(amd, candidate, spec):
    request = GemmRequest(64, 256, 640, arch=amd)
    plan = rocke.dispatch(request, candidate=candidate, spec=spec).compile()
    # Every tile is full and no two values are alike, so a race cannot hide behind equal data.
    a, b = np.random.default_rng(0).standard_normal((2, 256, 640)).astype(np.float16)
    plan(a, b.T)

    (kernel,), reported = plan.kernels, set()
    code = main_loop(kernel.binary)
    for instruction, what, word in mutants(code):
        mutant = attrs.evolve(plan, kernels=(patched(kernel, instruction, word),))
        try:
            mutant(a, b.T)
        except KernelFault as fault:
            assert fault.kind in ("missing_wait", "lds_race")
            assert len(re.findall(r"rocke_family_gemm/_kernels/\w+\.py:", str(fault))) == 2
            reported.add(what)
        else:
            assert what != "barrier", instruction
            reasons = (has_nothing_to_wait_for, is_stricter_than_needed)
            assert any(reason(code, instruction, what) for reason in reasons), instruction
    assert reported == {"barrier", "vm", "lgkm"}


def prefetching_kernel(arch, order):
    """Sums tiles of K and of V, each prefetched in the given order. K is needed first."""
    target, shape = rocke.get_target(arch), {"row": 4, "col": 64}
    with KernelBuilder("prefetch", threads=64, target=target) as builder:
        views = {
            name: TensorView(
                builder.parameter(name, global_ptr),
                f32,
                extents={"row": None, "col": 64},
                strides={"row": 64, "col": 1},
                near=True,
            )
            for name in ("k", "v", "out")
        }
        held = coalesced(shape, views["out"])

        def fetch(slots, step):
            stored = dense(shape, "col")
            return {name: slots[name].copy(views[name].at(row=step * 4), stored) for name in order}

        def add(step, state):
            total, pending = state
            slots = {}
            for name in "kv":
                (tile,) = wait(pending[name])
                total = total * 2 + tile.read(held)
                schedule_fence()
                slots[name] = tile.release()
            return total, fetch(slots, step + 1)

        first = fetch({name: shared_memory(1024) for name in "kv"}, 0)
        start = Tile.full(held, 0, f32), first
        total, pending = loop(builder.parameter("steps", i32), add, start)
        wait(*pending.values())
        store_tile(views["out"], total)
    return rocke.compile_kernel(builder.kernel, arch)


def test_a_count_written_for_another_order_of_prefetch_is_caught(amd):
    k, v = np.random.default_rng(0).integers(0, 99, (2, 4, 4, 64)).astype(np.float32)
    expected = sum(4 ** (2 - step) * (2 * k[step] + v[step]) for step in range(3))

    def first_wait(kernel):
        return next(i for i in main_loop(kernel.binary, holding="ds_read") if "vm" in i.counts)

    def run(kernel):
        out = np.zeros((4, 64), np.float32)
        kernel.launch(1, k, v, out, 3)
        np.testing.assert_array_equal(out, expected)

    k_first, v_first = (prefetching_kernel(amd, order) for order in ("kv", "vk"))
    assert [first_wait(kernel).counts["vm"] for kernel in (k_first, v_first)] == [4, 0]
    run(k_first)
    run(v_first)
    stale = waitcnt(**{**first_wait(v_first).counts, "vm": 4})
    with pytest.raises(KernelFault, match=r"(?s)no vmcnt wait.*buffer_load.*ds_read") as caught:
        run(patched(v_first, first_wait(v_first), stale))
    assert caught.value.kind == "missing_wait"
