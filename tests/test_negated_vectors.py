"""LLVM negates only the last word of a vector whose words a `select` chose. No compiler may."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import rocke
from rocke.ir import Vector, bf16, f16, f32, global_ptr, i32
from rocke.lang import KernelBuilder, load, store, thread_id, where
from rocke_backend_amdgpu._negation import with_scalar_negations
from rocke_family_gemm import GemmRequest
from stub_rocm import run_in
from test_errata import IN_C, IN_PYTHON, program, stubs  # noqa: F401

THREADS, WORDS = 64, 4
ELEMENTS = {f32: np.float32, f16: np.float16, bf16: ml_dtypes.bfloat16}
NEGATIONS = (
    lambda x, y: -x,
    lambda x, y: -x * y,
    lambda x, y: x * -1 * y,
    lambda x, y: -(x * y),
    lambda x, y: y - x * y,
)
SELECTIONS = (
    lambda words, kept: where(kept > 0, words, 0),
    lambda words, kept: words & where(kept > 0, kept * 0 - 1, 0),
    lambda words, kept: where(kept > 0, words.bitcast(Vector(f32, WORDS)) + 0.0, 0),
)


@pytest.mark.parametrize("element", ELEMENTS, ids=str)
@pytest.mark.parametrize("arch", ["gfx942", "gfx1201"])
def test_every_element_changes_its_sign(arch, element):
    vector, words = Vector(element, 4 * WORDS // element.bytes), Vector(i32, WORDS)
    pairs = list(itertools.product(SELECTIONS, NEGATIONS))
    with KernelBuilder("negated", threads=THREADS) as builder:
        arrays = [builder.parameter(name, global_ptr) for name in ("x", "kept", "y", "out")]
        for number, (select, negate) in enumerate(pairs):
            x, kept, y, out = (at + (number * THREADS + thread_id()) * 4 * WORDS for at in arrays)
            chosen = select(load(x, words), load(kept, words)).bitcast(vector)
            store(out, negate(chosen, load(y, vector)))

    random, shape = np.random.default_rng(0), (len(pairs), THREADS, WORDS, 4 // element.bytes)
    x, y = random.integers(1, 9, (2, *shape)).astype(ELEMENTS[element])
    kept = random.integers(0, 2, shape[:-1], np.int32)
    rocke.compile_kernel(builder.kernel, arch).launch(1, x, kept, y, out := np.zeros_like(x))
    chosen = x.astype(float) * kept[..., None]
    expected = [negate(chosen[n], y[n].astype(float)) for n, (_, negate) in enumerate(pairs)]
    assert np.array_equal(out.astype(float), expected)


@pytest.mark.parametrize("caller", [IN_PYTHON, IN_C], ids=["python", "c"])
def test_what_comgr_has_optimised_is_repaired(caller, stubs, tmp_path):  # noqa: F811
    optimized = "  %7 = fneg nsz <2 x half> %a.b, !dbg !9\n  %8 = fneg float %6\n}\n"
    (tmp_path / "optimized").write_text(optimized)
    (tmp_path / "made").write_bytes(program(is_repaired=True, lines=False))
    rocke.build_bundle(tmp_path / "bundle", [GemmRequest(8, 8, 8, arch="gfx950")], binaries=False)
    run_in(tmp_path, caller, tmp_path / "bundle", **stubs)
    given = (tmp_path / "given.ll").read_text()
    assert given == with_scalar_negations(optimized) and given.count("fneg half") == 2
