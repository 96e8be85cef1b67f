"""The C runtime against Python: the same choices, the same refusals, and right results."""

import contextlib
import itertools
import random
from pathlib import Path

import attrs
import numpy as np
import pytest

import rocke
import rocke_emulator
from rocke._runtime._devices import device_for
from rocke.expr import evaluate
from rocke.testing import cases
from rocke_engine._engine import native
from rocke_family_attention import (
    AttentionBackwardRequest,
    AttentionRequest,
    flash_attn_with_kvcache,
)
from rocke_family_gemm import GemmRequest

VERSION_1 = Path(__file__).parents[1] / "cpp" / "tests" / "bundle-v1"
ARGUMENT_ERROR = 1


def fields_of(request):
    fields = attrs.asdict(request).items()
    return {k: v for k, v in fields if v is not None and k != "arch" and not k.startswith("_")}


def in_python(request):
    choice = rocke.dispatch(request)
    facts, program = {**request.facts(), **choice.target.facts}, choice._program
    grids = ((*(evaluate(n, facts) for n in launch.grid), 1, 1)[:3] for launch in program.launches)
    threads = THREADS.get(choice.kernel_id) or [kernel.threads for kernel in choice.build()]
    THREADS[choice.kernel_id] = threads
    return {
        "kernel_id": choice.kernel_id,
        "candidate": choice.candidate,
        "workspace_bytes": evaluate(program.workspace_bytes, facts),
        "kernels": list(zip((x.name for x in program.launches), grids, threads, strict=True)),
    }


THREADS = {}


def gemm_grid(arch):
    rows = (0, 1, 16, 17, 33, 64, 65, 129, 1000, 4096, 9999)
    columns, depths = (8, 64, 136, 1001, 2048, 8192, 28672), (0, 8, 133, 512, 1024, 4096, 16384)
    for m, n, k, layout in itertools.product(rows, columns, depths, ("RCR", "RRR")):
        yield GemmRequest(m, n, k, "bf16", layout=layout, arch=arch)


def attention_grid(arch):
    storages = {}, {"page_size": 16, "inputs": "seqused_k, block_table", "window_left": 2000}
    sizes = (1, 3, 40, 300), (1, 4, 9, 100, 5000), (0, 77, 600, 3000, 9000, 70000)
    for batch, queries, keys, features, storage in itertools.product(
        *sizes, (56, 64, 128, 256, 264), storages
    ):
        lengths = {"batch": batch, "seqlen_q": queries, "seqlen_k": keys}
        yield AttentionRequest(
            **lengths, **storage, nhead_q=8, nhead_k=2, hdim_q=features, arch=arch
        )


@pytest.mark.slow
@pytest.mark.parametrize(("family", "grid"), [("gemm", gemm_grid), ("attention", attention_grid)])
def test_both_select_the_same_kernels_and_geometry(amd, family, grid, tmp_path):
    """The bundle is made from one problem for each kernel, and has never seen the others."""
    requests = list(grid(amd))
    assert len(requests) >= 1000
    few = {rocke.dispatch(request).kernel_id: request for request in requests}
    assert 20 < len(few) < len(requests) / 5
    rocke.build_bundle(tmp_path, few.values(), binaries=False)
    bundle = native().Bundle(str(tmp_path), amd, 0)
    for request in requests:
        in_c = bundle.select(family, fields_of(request)).describe()
        assert in_c.pop("is_exact") or request not in few.values()
        assert in_c == in_python(request), request


@pytest.mark.slow
def test_both_refuse_the_same_problems():
    in_c, bundle = native().Bundle(str(VERSION_1), "gfx942", 0), rocke.open_bundle(VERSION_1)
    choose, outcomes = random.Random(0), []
    for _ in range(300):
        names = choose.sample(["batch", "ldc", "incc", "batch_stride_c", "align_c", "lda"], 3)
        fields = {name: choose.choice([-4, 0, 1, 2, 3, 4, 12]) for name in names}
        fields |= {size: choose.choice([0, 1, 3, 4]) for size in "MNK"}
        try:
            bundle.plan(GemmRequest(**fields, arch="gfx942"))
            ours = "served"
        except (rocke.ArgumentError, rocke.UnsupportedError) as error:
            ours = "malformed" if isinstance(error, rocke.ArgumentError) else "unsupported"
        try:
            theirs = in_c.select("gemm", fields) and "served"
        except RuntimeError as error:
            theirs = "malformed" if error.args[0] == ARGUMENT_ERROR else "unsupported"
        assert ours == theirs, fields
        outcomes.append(ours)
    assert len(set(outcomes)) == 3


def launch(selection, arrays, target):
    workspace = np.empty(selection.describe()["workspace_bytes"] + 16, np.uint8)
    with device_for(target) as (device, _), contextlib.ExitStack() as stack:
        addresses = {
            name: stack.enter_context(device.register(x.ctypes.data, x.nbytes, writable=True))
            for name, x in (arrays | {"workspace": workspace}).items()
        }
        scratch = addresses.pop("workspace")
        selection.launch(addresses, scratch, workspace.size)


NAMES = ["band-d192-v128", "masked-d40", "odd-head", "packed", "paged-decode", "everything-tiled"]
NAMES += ["dropout", "sparse-mask", "fp8-products", "int8-products"]


@pytest.mark.slow
def test_a_bundle_for_a_wmma_target_is_selected_from_and_launched(wmma, tmp_path, monkeypatch):
    monkeypatch.setenv("ROCKE_HIP_LIB", str(rocke_emulator.library_path()))
    product = GemmRequest(70, 72, 80, out_dtype="fp32", layout="RRR", arch=wmma)
    attention = AttentionRequest(**SMALL, arch=wmma)
    rocke.build_bundle(tmp_path, [product, attention])
    a, b, q, v = normal(70, 80), normal(80, 72), normal(2, 4, 3, 16), normal(2, 2, 20, 16)
    c, out = np.empty((70, 72), np.float32), np.empty_like(q)
    bundle = native().Bundle(str(tmp_path), wmma, 0)
    for family, request, arrays in (
        ("gemm", product, {"a": a, "b": b, "c": c}),
        ("attention", attention, {"q": q * 0, "k": v, "v": v, "out": out}),
    ):
        selection = bundle.select(family, fields_of(request))
        assert selection.describe() == {**in_python(request), "is_exact": True}
        launch(selection, arrays, rocke.get_target(wmma))
    assert np.allclose(c, np.float64(a) @ b, rtol=0, atol=1e-4)
    assert np.allclose(out, np.float64(v).mean(2, keepdims=True).repeat(2, 1), rtol=0, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_dense_tensors_need_no_strides_and_give_right_results(name, tmp_path, monkeypatch):
    (request,) = (case.request for case in cases("attention", "gfx950") if case.name == name)
    conformance = rocke.families()["attention"].conformance
    inputs = conformance.inputs(request, np.random.default_rng(0))
    expected = conformance.expect(request, inputs)
    arrays = {k: np.ascontiguousarray(v) for k, v in inputs.items() if isinstance(v, np.ndarray)}
    fields = fields_of(request)
    if "lse" in request.inputs:
        arrays["lse"] = np.empty(expected[1].values.shape, np.float32)
    if "cu_seqlens_q" in arrays:
        fields["q_size_q"] = len(arrays["q"])
    if "mask" in arrays:
        fields |= {"mask_size_h": 1, "mask_stride_h": 0}

    rocke.build_bundle(tmp_path, [request])
    monkeypatch.setenv("ROCKE_HIP_LIB", str(rocke_emulator.library_path()))
    selection = native().Bundle(str(tmp_path), "gfx950", 0).select("attention", fields)
    with pytest.raises(RuntimeError, match="opened for gfx950, but device 0 is gfx942"):
        launch(selection, arrays, rocke.get_target("gfx942"))
    launch(selection, arrays, rocke.get_target("gfx950"))
    for result, right in zip((arrays["out"], arrays.get("lse")), expected, strict=False):
        is_near = np.isclose(result.astype(float), right.values, rtol=0, atol=right.tolerance)
        assert is_near.all()


SMALL = {"batch": 2, "nhead_q": 4, "nhead_k": 2, "seqlen_q": 3, "seqlen_k": 20, "hdim_q": 16}
NEW = {"layout": "BSHD", "inputs": "k_new:fp16,v_new:fp16"}
ROTARY = NEW | {"inputs": f"{NEW['inputs']},seqused_k,rotary_cos,rotary_sin,q_unrotated:fp16"}


@pytest.fixture(scope="module")
def scalar_attention(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle")
    request = AttentionRequest(**SMALL, dtype="fp32", arch="gfx942")
    rocke.build_bundle(folder, [request], binaries=False)
    return native().Bundle(str(folder), "gfx942", 0)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"k_size_k": 19}, "k_size_k is 19, too few"),
        ({"k_size_b": 1, "k_stride_b": 0}, "k_size_b is 1, too few"),
        ({"out_size_h": 2}, "out_size_h is 2, too few"),
        ({"inputs": "mask", "mask_size_h": 1}, "to broadcast, make mask_stride_h 0"),
        ({"inputs": "block_table", "page_size": 16, "block_table_size_k": 1}, "too few"),
        ({"out_stride_q": 32}, "out overlaps itself"),
        ({"inputs": "lse", "lse_stride_h": 0}, "lse overlaps itself"),
        (NEW | {"layout": "BHSD"}, "in the layout BSHD"),
        (NEW | {"inputs": f"{NEW['inputs']},cu_seqlens_q"}, "unpacked tensors"),
        (NEW | {"inputs": f"{NEW['inputs']},v_descale"}, "no descales"),
        (NEW | {"inputs": "k_new,v_new"}, "list it as k_new:fp16"),
        (NEW | {"appended": 21}, "appended is 21"),
        (ROTARY | {"rotary_cos_size_d": 9}, "more pairs than a head"),
        (ROTARY | {"rotary_cos_size_k": 19}, "rotary_cos_size_k is 19, too few"),
    ],
)
def test_tensors_that_do_not_fit_their_attention_are_refused(scalar_attention, fields, message):
    with pytest.raises(RuntimeError, match=message) as refusal:
        scalar_attention.select("attention", SMALL | fields)
    assert refusal.value.args[0] == ARGUMENT_ERROR


def run_attention(fields, arrays, folder):
    named = {k: v for k, v in fields.items() if k in attrs.fields_dict(AttentionRequest)}
    rocke.build_bundle(folder, [AttentionRequest(**named, arch="gfx942")])
    selection = native().Bundle(str(folder), "gfx942", 0).select("attention", fields)
    launch(selection, arrays, rocke.get_target("gfx942"))


def normal(*shape, dtype=np.float16):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(dtype)


def test_a_mask_has_a_column_for_each_key_however_large_the_cache_is(tmp_path, monkeypatch):
    monkeypatch.setenv("ROCKE_HIP_LIB", str(rocke_emulator.library_path()))
    q, k, mask = normal(2, 4, 3, 16), normal(2, 2, 32, 16), normal(2, 4, 3, 20) > -1
    arrays = {"q": q * 0, "k": k, "v": k, "mask": mask, "out": np.empty_like(q)}
    run_attention(SMALL | {"inputs": "mask", "k_size_k": 32}, arrays, tmp_path)
    means = mask / mask.sum(-1, keepdims=True) @ k[:, :, :20].repeat(2, axis=1)
    assert np.allclose(arrays["out"], means, rtol=0, atol=2e-3)


@pytest.mark.parametrize(
    ("fields", "entries"),
    [
        ({"inputs": "block_table", "page_size": 20}, [[7], [3]]),
        ({"inputs": "cache_batch_idx", "layout": "BSHD"}, [7, 3]),
    ],
)
def test_a_cache_may_hold_more_than_this_batch(fields, entries, tmp_path, monkeypatch):
    monkeypatch.setenv("ROCKE_HIP_LIB", str(rocke_emulator.library_path()))
    q, cache = np.zeros((2, 3, 4, 16), np.float16), np.ones((8, 20, 2, 16), np.float16).cumsum(0)
    arrays = {"q": q, "k": cache, "v": cache, "out": np.empty_like(q)}
    run_attention(SMALL | fields, arrays | {fields["inputs"]: np.int32(entries)}, tmp_path)
    assert [set(each.flat) for each in arrays["out"]] == [{8}, {4}]


def test_new_keys_are_rotated_in_part_as_python_does_it(tmp_path, monkeypatch):
    monkeypatch.setenv("ROCKE_HIP_LIB", str(rocke_emulator.library_path()))
    q, cache, new = normal(2, 3, 4, 16), normal(2, 20, 2, 16), normal(2, 3, 2, 16)
    cos, sin = normal(2, 20, 4, dtype=np.float32)
    lengths = np.array([17, 5], np.int32)
    k, v = cache.copy(), cache.copy()
    expected = flash_attn_with_kvcache(q, k, v, new, new, cos, sin, lengths, arch="gfx942")
    arrays = {"q_unrotated": q, "q": np.empty_like(q), "out": np.empty_like(q)}
    arrays |= {"k": cache.copy(), "v": cache.copy(), "k_new": new, "v_new": new}
    arrays |= {"rotary_cos": cos, "rotary_sin": sin, "seqused_k": lengths}
    run_attention(SMALL | ROTARY | {"appended": 3, "rotary_cos_size_d": 4}, arrays, tmp_path)
    for name, right in ("out", expected), ("k", k), ("v", v):
        assert (arrays[name] == right).all()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["plain", "packed"])
def test_a_bundle_gives_the_gradients_to_c(kind, tmp_path, monkeypatch):
    sizes = {"batch": 3, "seqlen_q": 40, "seqlen_k": 50, "causal": "bottom_right"}
    heads = {"nhead_q": 4, "nhead_k": 2, "hdim_q": 32}
    inputs = "cu_seqlens_q,cu_seqlens_k" if kind == "packed" else ""
    request = AttentionBackwardRequest(**sizes, **heads, inputs=inputs, arch="gfx950")
    conformance = rocke.families()["attention_backward"].conformance
    made = conformance.inputs(request, np.random.default_rng(0))
    arrays = {k: np.ascontiguousarray(v) for k, v in made.items() if isinstance(v, np.ndarray)}
    fields = fields_of(request) | ({"q_size_q": len(made["q"])} if kind == "packed" else {})

    rocke.build_bundle(tmp_path, [request])
    monkeypatch.setenv("ROCKE_HIP_LIB", str(rocke_emulator.library_path()))
    bundle = native().Bundle(str(tmp_path), "gfx950", 0)
    launch(bundle.select("attention_backward", fields), arrays, rocke.get_target("gfx950"))
    for name, right in zip(("dq", "dk", "dv"), conformance.expect(request, made), strict=True):
        np.testing.assert_allclose(arrays[name], right.values, rtol=0, atol=right.tolerance)
    for changes, message in (
        ({"dk_stride_k": 0}, "dk overlaps itself"),
        ({"lse_size_q": 39}, "lse_size_q is 39, too few"),
        ({"out_dtype": "fp32"}, "use one type"),
    ):
        with pytest.raises(RuntimeError, match=message):
            bundle.select("attention_backward", fields | changes)
