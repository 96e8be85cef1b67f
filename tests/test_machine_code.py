"""What the final code objects look like. LLVM can undo a prefetch or a partial wait unnoticed."""

import itertools
import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import rocke
from machine_code import conflicts_per_mflop, instructions, main_loop, others_per_mflop, vm_waits
from rocke._compile._compiler import find_toolchain
from rocke.ir import f16, f32, global_ptr, i8, i32
from rocke.lang import KernelBuilder
from rocke.plugin import Case
from rocke.testing import cases, run_case
from rocke.tile import Load, Mma, Pipeline, TensorView
from rocke_family_gemm import GemmRequest


def dispatched(arch, shape=(4096, 4096, 4096), dtype="bf16", **options):
    request = GemmRequest(*shape, dtype, layout=options.pop("layout", "RCR"), arch=arch)
    return rocke.dispatch(request, **options).compile().kernels[0]


def is_fetch(instruction):
    return instruction.mnemonic.startswith("buffer_load")


def is_copy_to_lds(instruction):
    return is_fetch(instruction) and instruction.word >> 16 & 1


def is_llvm20(arch):
    return find_toolchain(rocke.get_target(arch)).flavor == "llvm20"


def test_the_large_kernels_main_loop_is_lean(amd):
    loop = main_loop(dispatched(amd).binary)
    assert others_per_mflop(loop) <= (110 if is_llvm20(amd) else {"gfx942": 80, "gfx950": 65}[amd])
    assert all(i.flops for i in loop if i.mnemonic.startswith("v_"))


@pytest.mark.parametrize("layout", ["RCR", "CRR"])
def test_in_pingpong_each_barrier_parts_the_math_from_the_moves(amd, layout):
    choice = rocke.dispatch(GemmRequest(4096, 4096, 4096, "bf16", layout=layout, arch=amd))
    (kernel,) = choice.compile().kernels
    kinds = {"v_mfma": "x", "ds_": "m", "buffer_": "m", "s_barrier": "|"}
    loop = main_loop(kernel.binary)
    order = "".join(kinds[start] for i in loop for start in kinds if i.mnemonic.startswith(start))
    assert re.sub(r"([mx])\1+", r"\1", order) == "m|x|" * choice.spec.stages


@pytest.mark.parametrize("layout", ["RCR", "CRR"])
@pytest.mark.parametrize("candidate", ["large", "medium", "skinny"])
def test_on_gfx950_every_wait_leaves_a_whole_step_in_flight(candidate, layout):
    if is_llvm20("gfx950"):
        pytest.skip("LLVM 20 waits for every copy to LDS before it reads LDS")
    loop = main_loop(dispatched("gfx950", candidate=candidate, layout=layout).binary)
    waits = vm_waits(loop)
    assert min(waits) >= sum(map(is_copy_to_lds, loop)) / len(waits) > 0


@pytest.mark.parametrize("candidate", ["large", "medium", "skinny", "general"])
def test_prefetch_stays_in_flight_across_the_matrix_instructions(amd, candidate):
    loop = main_loop(dispatched(amd, candidate=candidate).binary)
    if is_llvm20(amd) and any(map(is_copy_to_lds, loop)):
        pytest.skip("LLVM 20 waits for every copy to LDS before it reads LDS")
    steps = max(1, sum(i.mnemonic == "s_barrier" for i in loop) // 2)
    fetches, in_flight, overlapped = sum(map(is_fetch, loop)) // steps, 0, []
    for instruction in loop * 2:
        in_flight = min(in_flight + is_fetch(instruction), instruction.counts.get("vm", 99))
        if instruction.flops:
            overlapped.append(in_flight >= fetches)
    assert fetches
    assert all(overlapped[len(overlapped) // 2 :])


@pytest.mark.sample(3)
@pytest.mark.parametrize("layout", ["RCR", "RRR", "CCC", "CRR"])
@pytest.mark.parametrize(
    "shape", [(4096, 4096, 4096), (1024, 1028, 1028), (64, 8192, 8196), (1023, 1023, 1023)]
)
def test_dispatched_kernels_do_not_spill(amd, shape, layout):
    resources = dispatched(amd, shape, layout=layout).resources
    assert (resources.spills, resources.scratch_bytes) == (0, 0)


def require_no_spill_and_no_conflict(arch, candidate, rows, **fields):
    def request(*shape):
        return GemmRequest(*shape, **{"dtype": "bf16", **fields}, arch=arch)

    choice = rocke.dispatch(request(rows, 32768, 256), candidate=candidate)
    spec, (kernel,), counters = choice.spec, choice.compile().kernels, []
    assert (kernel.resources.spills, kernel.resources.scratch_bytes) == (0, 0), kernel.name
    for steps in (8, 12):
        problem = request(spec.tile_m, spec.tile_n, steps * spec.tile_k)
        with rocke.emulate(check=True) as emulation:
            assert run_case(Case(name="one tile", request=problem, spec=spec)).failure is None
        counters.append(emulation.counters)
    assert conflicts_per_mflop(main_loop(kernel.binary), *counters) == 0, kernel.name


@pytest.mark.sample(2)
@pytest.mark.parametrize("layout", ["RCR", "CRR"])
@pytest.mark.parametrize("candidate", ["large", "medium", "skinny", "general"])
def test_a_dispatched_main_loop_has_no_bank_conflict(amd, candidate, layout):
    require_no_spill_and_no_conflict(amd, candidate, 4096, layout=layout)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["".join(x) for x in itertools.product("RC", repeat=3)])
@pytest.mark.parametrize(
    ("candidate", "rows", "aligns"),
    [
        ("large", 4096, (16,)),
        ("medium", 4096, (16, 8)),
        *(("skinny", rows, (16, 8)) for rows in (16, 32, 64)),
        ("general", 4096, (16, 8, 4, 2)),
    ],
)
def test_no_dispatched_kernel_spills_or_has_a_conflict(amd, candidate, rows, aligns, layout):
    """Every pair of alignments of A and B. The rest bears on no main loop, and takes turns."""
    outputs = [
        {"dtype": dtype, "out_dtype": out_dtype, "align_c": align, "batch": batch}
        for (dtype, batch), out_dtype, align in itertools.product(
            [("bf16", 1), ("fp16", 2)], ["fp32", None], [4, 16]
        )
    ]
    pairs = [{"align_a": a, "align_b": b} for a, b in itertools.product(aligns, repeat=2)]
    # Only the large kernel is short of registers, so it meets every output.
    turns = itertools.islice(itertools.cycle(outputs), rows // 16 + layout.count("C"), None)
    for pair, output in zip(pairs * (8 if candidate == "large" else 1), turns, strict=False):
        require_no_spill_and_no_conflict(amd, candidate, rows, layout=layout, **pair, **output)


def test_a_derived_partial_wait_survives_llvm_22_and_is_tightened_by_20(amd):
    spec = {"pipeline": "compv4", "direct_to_lds": True, "stages": 3}
    loop = main_loop(dispatched(amd, candidate="general", spec=spec).binary)
    expected = [sum(map(is_fetch, loop))] + [0] * is_llvm20(amd)
    assert vm_waits(loop) == expected


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("dtype", "inputs"),
    [
        ("fp8", "scale_a:fp32_1x128,scale_b:fp32_128x128"),
        ("fp4", "scale_a:e8m0_1x32,scale_b:e8m0_32x1"),
    ],
)
def test_on_gfx950_block_scales_neither_spill_nor_drain_the_copies(dtype, inputs):
    if is_llvm20("gfx950"):
        pytest.skip("LLVM 20 waits for every copy to LDS before it reads LDS")
    request = GemmRequest(4096, 4096, 4096, dtype, inputs=inputs, arch="gfx950")
    (kernel,) = rocke.dispatch(request).compile().kernels
    assert kernel.resources.spills == 0
    assert min(vm_waits(main_loop(kernel.binary))) > 0


@pytest.mark.parametrize(("swizzle", "conflicts"), [(True, False), (False, True)])
def test_the_swizzle_removes_bank_conflicts(amd, emulation, swizzle, conflicts):
    request, spec = GemmRequest(256, 256, 128, arch=amd), {"lds_swizzle": swizzle}
    case = Case(name="one tile", request=request, candidate="large", spec=spec)
    assert run_case(case).failure is None
    assert bool(emulation.counters["lds_bank_conflicts"]) == conflicts


def forms(binary):
    """Its matrix instructions, transposing reads, lane exchanges and copies to LDS."""
    for instruction in instructions(binary):
        if re.search(r"mfma|_tr_|permute|permlane|swizzle|_lds", instruction.mnemonic):
            yield instruction.mnemonic
        elif is_copy_to_lds(instruction):
            yield f"{instruction.mnemonic} lds"


@pytest.mark.slow
@pytest.mark.matrix
def test_every_form_that_we_emit_is_also_in_a_kernel_of_tritons(amd):
    pytest.importorskip("triton", reason="the independent kernels are compiled by Triton")
    path = Path(__file__).parents[1] / "rocke-emulator" / "tests" / "triton_kernels.py"
    corpus = runpy.run_path(str(path))["corpus"](amd)
    theirs = {form for kernel in corpus.values() for form in forms(kernel.binary)}

    ours = set()
    for case in cases("gemm", amd) + cases("attention", amd):
        choice = rocke.dispatch(case.request, candidate=case.candidate, spec=case.spec)
        ours.update(form for kernel in choice.compile().kernels for form in forms(kernel.binary))
    target = rocke.get_target(amd)
    products = [atom for atom in target.mma_atoms if atom.dtype.bits == 16]
    assert len(ours) >= 1 + len([*products, *target.copy_atoms, *target.transpose_atoms])
    assert ours - theirs == set()


@pytest.mark.parametrize("stages", [1, 2])
def test_narrow_weights_and_their_scales_stream_with_no_full_wait(stages):
    target, depth = rocke.get_target("gfx950"), 7 * 64
    if is_llvm20("gfx950"):
        pytest.skip("LLVM 20 waits for every copy before a read")
    atom = next(x for x in target.mma_atoms if x.dtype == f16 and x.shape[0] == 16)
    mma = Mma(atom, dict.fromkeys("mnk", 64), {"m": 2, "n": 2}, over="k", along="n")
    held = mma.operand("n")
    with KernelBuilder("weights", threads=mma.threads, target=target) as builder:
        a, w, s, c = (builder.parameter(name, global_ptr) for name in "awsc")
        k = builder.parameter("k", i32)
        a = TensorView(a, f16, {"m": 64, "k": k}, {"m": k, "k": 1}, width=8, near=True)
        w = TensorView(w, i8, {"n": 64, "k": k}, {"n": k, "k": 1}, width=16, near=True)
        s = TensorView(s, f32, {"k": k // 64, "n": 64}, {"k": 64, "n": 1}, near=True)
        loads = {
            "a": Load.of(a, {"m": 64, "k": 64}, mma.reader("m"), stages=3),
            "w": Load.of(w, {"n": 64, "k": 64}, held, stages=3),
            "s": Load.of(s, {"n": 64}, held.onto("n"), stages=stages),
        }

        def step(_, tiles, sums):
            return mma.contract(
                tiles["a"], tiles["w"].read(held).to(f16) * tiles["s"].to(f16), sums
            )

        def multiply(pipe):
            with pipe.open({"a": a, "w": w, "s": lambda at: s.select(k=at)}, over="k") as k_loop:
                sums = k_loop.each(step, mma.zeros())
            pipe.store(TensorView(c, f32, {"m": 64, "n": 64}, {"m": 64, "n": 1}, near=True), sums)

        Pipeline(target, mma.threads, loads).run(multiply)
    kernel, random = rocke.compile_kernel(builder.kernel, target), np.random.default_rng(0)
    assert min(vm_waits(main_loop(kernel.binary))) > 0
    x, weights = (random.integers(-8, 8, (64, depth)).astype(dtype) for dtype in ("f2", "i1"))
    scales = random.integers(1, 3, (7, 64)).astype("f4")
    kernel.launch(1, x, weights, scales, out := np.zeros((64, 64), "f4"), depth)
    np.testing.assert_array_equal(out, x.astype("f4") @ (weights * scales.T.repeat(64, 1)).T)
