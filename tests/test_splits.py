"""A count of splits is a run-time argument: all counts above 1 share their kernels."""

import attrs
import numpy as np
import pytest

import rocke
import rocke_emulator
from rocke_engine._engine import native
from rocke_family_attention import AttentionRequest, flash_attn_with_kvcache
from rocke_family_gemm import GemmRequest, matmul
from test_c_runtime import fields_of, in_python, launch

DECODE = AttentionRequest(
    batch=1, nhead_q=2, nhead_k=1, seqlen_q=1, seqlen_k=600, hdim_q=40, layout="BSHD", arch="gfx942"
)


def decode_inputs(keys):
    rng = np.random.default_rng(keys)
    q, k, v = (rng.normal(size=(1, n, h, 40)) for n, h in ((1, 2), (keys, 1), (keys, 1)))
    q, k, v = (x.astype(np.float16) for x in (3 * q, k, v))
    weights = np.exp(np.float64(q[0, 0]) @ k[0, :, 0].T / 40**0.5)
    return (q, k, v), weights @ v[0, :, 0] / weights.sum(1, keepdims=True)


def integers(m, n, k):
    rng = np.random.default_rng(k)
    a, b = (rng.integers(-2, 3, (rows, k)).astype(np.float16) for rows in (m, n))
    return a, b.T


@pytest.mark.sample(1)
@pytest.mark.no_device
@pytest.mark.parametrize("arch", ["gfx950", "sm90"])
@pytest.mark.parametrize(
    ("problem", "candidate", "name"),
    [(DECODE, "split", "splits"), (GemmRequest(8, 64, 4096), "skinny", "split_k")],
)
def test_every_count_above_one_has_the_same_ir_and_binaries(problem, candidate, name, arch):
    request = attrs.evolve(problem, arch=arch)
    whole, few, many = (
        rocke.dispatch(request, candidate=candidate, spec={name: count}) for count in (1, 3, 64)
    )
    assert getattr(many.spec, name) == 64
    assert whole.kernel_id != few.kernel_id == many.kernel_id
    for ours, theirs in zip(few.build(), many.build(), strict=True):
        assert rocke.lower_kernel_to_llvm(ours, arch) == rocke.lower_kernel_to_llvm(theirs, arch)
    assert few.compile().kernels is many.compile().kernels
    assert few.compile().workspace_bytes * 64 == many.compile().workspace_bytes * 3


@pytest.mark.sample(1)
@pytest.mark.parametrize("arch", ["gfx942", "gfx1201", "sm90"])
def test_attention_is_right_for_every_way_that_lanes_share_the_parts(arch):
    arrays, expected = decode_inputs(2100)
    for count in (2, 7, 8, 9, 16, 17, 33, 65, 127, 128):
        out = flash_attn_with_kvcache(*arrays, num_splits=count, arch=arch)
        assert np.allclose(out[0, 0], expected, rtol=0, atol=2e-3), count


@pytest.mark.parametrize("arch", ["gfx942", "gfx1201", "sm90"])
def test_gemm_is_right_for_counts_below_and_above_what_is_loaded_at_once(arch):
    a, b = (np.stack([x, -x[::-1]]) for x in integers(5, 24, 1048))
    tile = {"name": "g", "tile_m": 16, "tile_n": 32, "tile_k": 16, "warp_m": 1, "warp_n": 1}
    for count in (2, 3, 8, 9, 16, 17, 33, 64):
        c = matmul(a, b, out_dtype="fp32", spec={**tile, "split_k": count}, arch=arch)
        assert (c == np.float64(a) @ b).all(), count


@pytest.mark.slow
def test_a_bundle_for_one_count_serves_the_others_exactly(tmp_path, monkeypatch):
    monkeypatch.setenv("ROCKE_HIP_LIB", str(rocke_emulator.library_path()))
    product = GemmRequest(8, 64, 1024, out_dtype="fp32", arch="gfx942")
    bundle = rocke.build_bundle(tmp_path, [DECODE, product])
    in_c = native().Bundle(str(tmp_path), "gfx942", 0)
    assert len(bundle.kernel_ids) == 2

    (q, k, v), attended = decode_inputs(2100)
    a, b = integers(8, 64, 4096)
    out, c = np.empty_like(q), np.empty((8, 64), np.float32)
    longer, deeper = attrs.evolve(DECODE, seqlen_k=2100), attrs.evolve(product, K=4096)
    assert [rocke.dispatch(x).spec.splits for x in (DECODE, longer)] == [2, 8]
    assert [rocke.dispatch(x).spec.split_k for x in (product, deeper)] == [2, 8]
    for family, request, arrays in (
        ("attention", longer, {"q": q, "k": k, "v": v, "out": out}),
        ("gemm", deeper, {"a": a, "b": b, "c": c}),
    ):
        selection = in_c.select(family, fields_of(request))
        assert selection.describe() == {**in_python(request), "is_exact": True}
        assert bundle.plan(request).spec == rocke.dispatch(request).spec
        assert bundle.plan(request).workspace_bytes == in_python(request)["workspace_bytes"]
        launch(selection, arrays, rocke.get_target("gfx942"))
    assert np.allclose(out[0, 0], attended, rtol=0, atol=2e-3)
    assert (c == np.float64(a) @ b).all()

    with rocke.serve(bundle, compile=False):
        out = flash_attn_with_kvcache(q, k, v, num_splits=37, arch="gfx942")
    assert np.allclose(out[0, 0], attended, rtol=0, atol=2e-3)
    given = in_c.select("attention", {**fields_of(longer), "splits": 37}).describe()
    assert given["kernels"][0][1] == (37, 1, 1)
    with pytest.raises(RuntimeError, match="splits is 129; it must be 1 to 128"):
        in_c.select("attention", {**fields_of(longer), "splits": 129})
