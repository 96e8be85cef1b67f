"""In C, nothing that the device's arrays hold takes an access outside a tensor's stated size.

Python takes a problem's lengths from its arrays. A caller in C states both, so here they differ.
"""

import contextlib
import itertools
import os
from unittest import mock

import numpy as np
import pytest

import rocke
import rocke_emulator
from rocke._runtime._devices import device_for
from rocke.testing.guards import guarded
from rocke_engine._engine import native
from rocke_family_attention import AttentionBackwardRequest, AttentionRequest
from rocke_family_gemm import GroupedGemmRequest
from stub_rocm import run_in, stub_hip

ARCH = "gfx950"
COUNT = 25
WILD = [-1, -17, -(2**31), 2**31 - 1, 2**31 - 17, 2**30, 2**27, 2**16]


@pytest.fixture(autouse=True)
def _emulated_hip(monkeypatch):
    monkeypatch.setenv("ROCKE_HIP_LIB", str(rocke_emulator.library_path()))


def bundle_of(request, folder):
    rocke.build_bundle(folder, [request])
    return native().Bundle(str(folder), ARCH, 0)


def wild(random, shape, limit):
    """Most are about as large as is valid, so that the others meet sequences that are at work."""
    usual = random.integers(0, max(limit, 0) + 3, shape)
    return np.int32(np.where(random.random(shape) < 0.2, random.choice(WILD, shape), usual))


def may_share_rows(arrays):
    """Offsets that fall can give two sequences one row, which they then race to write."""
    offsets = (x for name, x in arrays.items() if name.startswith("cu_seqlens"))
    return any((x[1:] < x[:-1]).any() for x in offsets)


def launch(selection, arrays, written):
    """Gives the arrays afterwards. Any access outside them or the workspace is a fault."""
    size = selection.describe()["workspace_bytes"]
    with guarded(ARCH) as guards, device_for(rocke.get_target(ARCH)) as (device, _):
        placed = {name: guards.put(array) for name, array in arrays.items()}
        workspace = guards.poisoned((size,), np.uint8)
        with contextlib.ExitStack() as stack:
            if may_share_rows(arrays):
                stack.enter_context(
                    mock.patch.dict(os.environ, ROCKE_EMULATOR_WORKGROUPS_MAY_RACE="1")
                )
            for name, x in (placed | {"workspace": workspace}).items():
                if x.size:
                    is_written = name in (*written, "workspace")
                    stack.enter_context(
                        device.register(x.ctypes.data, x.nbytes, writable=is_written)
                    )
            addresses = {name: x.ctypes.data if x.size else 0 for name, x in placed.items()}
            selection.launch(addresses, workspace.ctypes.data, size)
    return placed


def test_group_sizes_stop_at_the_stated_total(tmp_path):
    fields = {"total": 50, "N": 33, "K": 9, "groups": 4}
    bundle = bundle_of(GroupedGemmRequest(**fields, arch=ARCH), tmp_path)
    random = np.random.default_rng(0)
    a, b = (np.float16(random.integers(-3, 4, shape)) for shape in ((50, 9), (4, 33, 9)))
    for zeroes in (0, 1) * 10:
        sizes = wild(random, 4, 20)
        selection = bundle.select("grouped_gemm", fields | {"zero_ungrouped": zeroes})
        arrays = {"a": a, "b": b, "c": np.ones((50, 33), np.float16), "group_sizes": sizes}
        c = launch(selection, arrays, "c")["c"]
        group = np.repeat(np.arange(4), sizes.clip(0, 50))[:50]
        rows = len(group)
        np.testing.assert_array_equal(c[:rows], np.einsum("mk,mnk->mn", a[:rows], b[group]))
        assert (c[rows:] == 1 - zeroes).all()


BATCH, HEADS, FEATURES, PAGE, BLOCK = 3, 2, 32, 16, 16
COMMON = {"batch": BATCH, "nhead_q": HEADS, "nhead_k": 1, "hdim_q": FEATURES, "layout": "BSHD"}
NEW = "seqused_k,cache_batch_idx,k_new:fp16,v_new:fp16,rotary_cos,rotary_sin,q_unrotated:fp16"
PACKED = "cu_seqlens_q,cu_seqlens_k"
BLOCKS = {"block_q": BLOCK, "block_k": BLOCK}
FORWARD = {
    "paged": {"inputs": "block_table,cu_seqlens_q,seqused_k,lse", "page_size": PAGE},
    "packed": {"inputs": f"{PACKED},seqused_k,lse"},
    "new-keys": {"inputs": f"{NEW},cache_leftpad"},
    "new-pages": {"inputs": f"{NEW},block_table", "page_size": PAGE},
    "masked": {"inputs": "seqused_k,mask,qq_bias"},
    "listed-blocks": {"inputs": f"{PACKED},block_indices,block_counts", **BLOCKS},
    "masked-blocks": {"inputs": f"{PACKED},block_mask", **BLOCKS},
    "int8": {"inputs": PACKED, "products": "int8"},
    "scalar": {"inputs": f"{PACKED},lse", "dtype": "fp32"},
}


def attention_arrays(random, fields):
    """By name, each with its axes. Their sizes are drawn apart from the problem's lengths."""
    inputs = [item.partition(":")[0] for item in fields["inputs"].split(",")]
    dtype = np.float32 if fields.get("dtype") == "fp32" else np.float16
    queries, keys, is_paged = fields["seqlen_q"], fields["seqlen_k"], "block_table" in inputs
    rows, held, entries, pages, more = map(int, random.integers(1, [60, 90, 6, 5, 3]))
    rows, held, entries, pages = (n * (random.random() > 0.1) for n in (rows, held, entries, pages))
    like_q = (1, rows) if "cu_seqlens_q" in inputs else (BATCH, queries)
    like_k = (entries if "cache_batch_idx" in inputs else BATCH, held)
    like_k = (pages + 2, PAGE) if is_paged else (1, held) if "cu_seqlens_k" in inputs else like_k
    tables = BATCH, HEADS, -(-queries // BLOCK) + more - 1

    def floats(*shape, dtype=dtype):
        return random.standard_normal(shape).astype(dtype)

    def offsets(limit):
        values = wild(random, BATCH + 1, limit)
        return np.sort(values) if random.random() < 0.7 else values

    every = {
        **dict.fromkeys(("q", "out", "q_unrotated"), ("bqhd", floats(*like_q, HEADS, FEATURES))),
        **dict.fromkeys("kv", ("bkgd", floats(*like_k, 1, FEATURES))),
        **dict.fromkeys(("k_new", "v_new"), ("bkgd", floats(BATCH, 2, 1, FEATURES))),
        **dict.fromkeys(("rotary_cos", "rotary_sin"), ("kd", floats(keys, 8, dtype="f4"))),
        "lse": ("hq", floats(HEADS, rows, dtype="f4")),
        "cu_seqlens_q": ("b", offsets(rows)),
        "cu_seqlens_k": ("b", offsets(held)),
        "seqused_k": ("b", wild(random, BATCH, 90)),
        "cache_batch_idx": ("b", wild(random, BATCH, entries - 2)),
        "cache_leftpad": ("b", wild(random, BATCH, 20)),
        "block_table": (
            "bk",
            wild(random, (entries if "k_new" in inputs else BATCH, pages), pages),
        ),
        "mask": ("bhqk", floats(BATCH, HEADS, queries, keys) > 0),
        "qq_bias": ("qk", floats(more, pages, dtype="f4")),
        "block_mask": ("bhqk", floats(*tables, -(-keys // BLOCK)) > 0),
        "block_indices": ("bhqk", wild(random, (*tables, pages), held // BLOCK)),
        "block_counts": ("bhq", wild(random, tables, pages)),
    }
    return {name: every[name] for name in (*"qkv", "out", *inputs)}


def attention_problems(form, count):
    """The fields of each, with every size stated, and its arrays."""
    random = np.random.default_rng(0)
    for _ in range(count):
        lengths = random.choice([1, 5, 20, 70]), random.choice([2, 30, 100])
        fields = COMMON | form | dict(zip(("seqlen_q", "seqlen_k"), map(int, lengths), strict=True))
        arrays = attention_arrays(random, fields)
        for name, (axes, array) in arrays.items():
            fields |= {f"{name}_size_{x}": n for x, n in zip(axes, array.shape, strict=True)}
        yield fields, {name: array for name, (_, array) in arrays.items()}


@pytest.mark.sample(1)
@pytest.mark.parametrize("keys", [64, pytest.param(4096, marks=pytest.mark.slow)])
@pytest.mark.parametrize("form", FORWARD.values(), ids=FORWARD)
def test_attention_stays_inside_the_stated_sizes(form, keys, tmp_path):
    """The kernels for many keys split them."""
    request = AttentionRequest(**COMMON | form, seqlen_q=5, seqlen_k=keys, arch=ARCH)
    bundle = bundle_of(request, tmp_path)
    appends = "k_new" in form["inputs"]
    for fields, arrays in attention_problems(form, COUNT):
        fields |= {"appended": 2} if appends else {}
        written = ("out", "lse", *("qkv" if appends else ""))
        after = launch(bundle.select("attention", fields), arrays, written)
        assert np.isfinite(after["out"]).all()  # all that lies outside is NaN


OPEN = {
    "paged": ("q_size_q", "k_size_b"),
    "packed": ("q_size_q", "k_size_k"),
    "new-keys": ("k_size_b",),
    "new-pages": ("k_size_b", "block_table_size_b"),
    "int8": ("q_size_q", "k_size_k"),
}
"""By form, the sizes whose defaults are only upper bounds."""


@pytest.mark.sample(1)
@pytest.mark.parametrize("form", OPEN)
def test_an_array_whose_size_is_not_stated_ends_with_its_allocation(form, tmp_path):
    """The results are those of the same call with every size stated."""
    own = FORWARD[form] | {"inputs": FORWARD[form]["inputs"].removesuffix(",lse")}
    bundle = bundle_of(
        AttentionRequest(**COMMON | own, seqlen_q=5, seqlen_k=64, arch=ARCH), tmp_path
    )
    appends, followers = "k_new" in own["inputs"], {"out": "q", "v": "k"}
    written, compared = ("out", *("qkv" if appends else "")), 0
    for fields, arrays in attention_problems(own, COUNT):
        fields |= {"appended": 2} if appends else {}
        bounds = {f"{x}_size_{x}": BATCH * fields[f"seqlen_{x}"] for x in "qk"}
        if any(fields[x] > bounds.get(x, 2**29) for x in OPEN[form]):
            continue
        unstated = {*OPEN[form]} | {
            size.replace(source, name, 1)
            for name, source in followers.items()
            for size in OPEN[form]
        }
        loose = bundle.select("attention", {x: n for x, n in fields.items() if x not in unstated})
        expected = launch(bundle.select("attention", fields), arrays, written)
        after, compared = launch(loose, arrays, written), compared + 1
        for name in written:
            np.testing.assert_array_equal(after[name], expected[name])
    assert compared > 3


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    """A bundle of both passes over packed sequences."""
    folder, fields = tmp_path_factory.mktemp("bundle"), COMMON | {"seqlen_q": 20, "seqlen_k": 30}
    forward = AttentionRequest(**fields, inputs=f"{PACKED},lse", arch=ARCH)
    backward = AttentionBackwardRequest(**fields, inputs=PACKED, arch=ARCH)
    rocke.build_bundle(folder, [forward, backward])
    return folder


@pytest.mark.slow
def test_its_backward_pass_does_too(packed):
    bundle = native().Bundle(str(packed), ARCH, 0)
    for fields, arrays in attention_problems({"inputs": PACKED}, COUNT):
        totals = {"total_q": fields["q_size_q"], "total_k": fields["k_size_k"]}
        gradients = {f"d{x}": np.full_like(arrays[x], np.nan) for x in "qkv"}
        lse = np.full((HEADS, totals["total_q"]), 9, np.float32)
        arrays |= {"dout": arrays["out"], "lse": lse, **gradients}
        after = launch(bundle.select("attention_backward", fields | totals), arrays, gradients)
        assert all(np.isfinite(after[name]).all() for name in gradients)


def averaging(starts, rows=40):
    """Arrays in which every score is 0, and the result and the lse that each sequence then has."""
    v = np.float16(np.random.default_rng(0).integers(-3, 4, (rows, 1, FEATURES)))
    q, starts = np.zeros((rows, HEADS, FEATURES), np.float16), np.int32(starts)
    out, lse = np.full(q.shape, np.nan), np.full((HEADS, rows), np.nan)
    for first, end in itertools.pairwise(starts.clip(max=rows)):
        if first < end:
            out[first:end], lse[:, first:end] = (
                np.float64(v[first:end]).mean(0),
                np.log(end - first),
            )
    arrays = {"q": q, "k": v, "v": v, "out": q + 7, "lse": np.full(lse.shape, 7, np.float32)}
    return arrays | dict.fromkeys(PACKED.split(","), starts), out, lse


SIZED = {"q_size_q": 40, "k_size_k": 40}


@pytest.mark.parametrize(
    ("stated", "in_out", "in_lse"),
    [
        (SIZED, 7, 7),
        (SIZED | {"total_q": 40}, 0, 0),
        (SIZED | {"total_q": 40, "keeps_out": 1}, 7, 0),
        (SIZED | {"total_q": 40, "seqlen_q": 2, "seqlen_k": 2}, 0, 0),
    ],
    ids=["sizes", "total", "keeps-out", "lengths-too-small"],
)
def test_rows_in_no_sequence_are_cleared_only_if_the_total_is_stated(
    packed, stated, in_out, in_lse
):
    arrays, out, lse = averaging([3, 9, 9, 33])
    fields = COMMON | {"seqlen_q": 24, "seqlen_k": 24, "inputs": f"{PACKED},lse"} | stated
    selection = native().Bundle(str(packed), ARCH, 0).select("attention", fields)
    after = launch(selection, arrays, ("out", "lse"))
    np.testing.assert_allclose(after["out"], np.nan_to_num(out, nan=in_out), rtol=0, atol=1e-3)
    np.testing.assert_allclose(after["lse"], np.nan_to_num(lse, nan=in_lse), rtol=0, atol=1e-5)


def test_a_total_is_a_stated_size_too(packed):
    """The default sizes are 90 rows, and the last sequence claims 20 more than there are."""
    bundle, (arrays, out, lse) = native().Bundle(str(packed), ARCH, 0), averaging([0, 9, 30, 60])
    fields = COMMON | {"seqlen_q": 30, "seqlen_k": 30, "total_q": 40}
    forward = bundle.select("attention", fields | {"k_size_k": 40, "inputs": f"{PACKED},lse"})
    arrays = launch(forward, arrays, ("out", "lse"))
    np.testing.assert_allclose(arrays["out"], out, rtol=0, atol=1e-3)
    np.testing.assert_allclose(arrays["lse"], lse, rtol=0, atol=1e-5)

    fields |= {"total_k": 40, "inputs": PACKED}
    with pytest.raises(RuntimeError, match="keeps_out is for the forward pass"):
        bundle.select("attention_backward", fields | {"keeps_out": 1})
    backward = bundle.select("attention_backward", fields)
    gradients = {f"d{x}": np.full_like(arrays[x], np.nan) for x in "qkv"}
    after = launch(backward, arrays | gradients | {"dout": np.ones_like(arrays["q"])}, gradients)
    np.testing.assert_allclose(after["dv"], HEADS, rtol=0, atol=4e-3)  # the weights sum to 1


def test_a_default_stride_keeps_to_the_default_size_when_the_allocation_is_smaller(packed):
    """There may be 90 rows, so lse has 90 for each head. The last sequence claims 20 too many."""
    arrays, out, lse = averaging([0, 9, 30, 60])
    fields = COMMON | {"seqlen_q": 30, "seqlen_k": 30, "inputs": f"{PACKED},lse"}
    selection = native().Bundle(str(packed), ARCH, 0).select("attention", fields)
    after = launch(selection, arrays | {"lse": np.zeros((HEADS, 90), np.float32)}, ("out", "lse"))
    np.testing.assert_allclose(after["out"], out, rtol=0, atol=1e-3)
    np.testing.assert_allclose(after["lse"][:, :40], lse, rtol=0, atol=1e-5)
    with pytest.raises(RuntimeError, match="lse is written, but passes the end of its allocation"):
        launch(selection, arrays, ("out", "lse"))


def test_an_array_is_null_only_with_those_that_share_its_size(packed):
    arrays, _, _ = averaging([0, 9, 30, 40])
    fields = COMMON | {"seqlen_q": 30, "seqlen_k": 30, "total_q": 40, "inputs": f"{PACKED},lse"}
    selection = native().Bundle(str(packed), ARCH, 0).select("attention", fields)
    empty = arrays["v"][:0]
    with pytest.raises(RuntimeError, match="where v ends, and it is NULL; set k_size_k"):
        launch(selection, arrays | {"v": empty}, ("out", "lse"))
    assert not launch(selection, arrays | {"k": empty, "v": empty}, ("out", "lse"))["out"].any()


def test_the_backward_pass_ends_with_the_allocations_too(packed):
    arrays, out, lse = averaging([0, 9, 30, 60])
    arrays |= {"out": np.float16(out), "dout": np.ones_like(arrays["q"])}
    arrays["lse"] = np.pad(np.float32(lse), ((0, 0), (0, 50)))
    gradients = {f"d{x}": np.full_like(arrays[x], np.nan) for x in "qkv"}
    fields = COMMON | {"seqlen_q": 30, "seqlen_k": 30, "inputs": PACKED}
    selection = native().Bundle(str(packed), ARCH, 0).select("attention_backward", fields)
    after = launch(selection, arrays | gradients, gradients)
    np.testing.assert_allclose(after["dv"], HEADS, rtol=0, atol=4e-3)


MAPPED = """
import sys
from rocke_engine._engine import native
selection = native().Bundle(sys.argv[1], "gfx950", 0).select("attention", eval(sys.argv[2]))
names = "q", "k", "v", "out", "lse", "cu_seqlens_q", "cu_seqlens_k"
try:
    selection.launch({name: at << 21 for at, name in enumerate(names, 1)}, 1 << 30, 1 << 20)
except RuntimeError as error:
    print(error)
"""


@pytest.mark.parametrize("is_mapped", [False, True])
def test_a_piece_that_hipmemmap_maps_is_not_taken_for_an_allocation(packed, tmp_path, is_mapped):
    hip = stub_hip(
        tmp_path / "libamdhip64.so",
        hipMemGetAddressRange="(word* at, word* size, word x) { *at = x; *size = 999; return 0; }",
        hipMemGetAccess=f"() {{ return {int(not is_mapped)}; }}",
    )
    fields = COMMON | {"seqlen_q": 30, "seqlen_k": 30, "inputs": f"{PACKED},lse"}
    refusal = run_in(tmp_path, MAPPED, packed, fields, ROCKE_HIP_LIB=hip)
    assert ("set q_size_q or total_q" in refusal) if is_mapped else not refusal


def test_a_default_that_would_reach_the_next_sequence_is_refused(tmp_path):
    fields = COMMON | {"seqlen_q": 5, "seqlen_k": 64, "inputs": "seqused_k,cache_batch_idx"}
    bundle = bundle_of(AttentionRequest(**fields, arch=ARCH), tmp_path)
    q, k = np.zeros((BATCH, 5, HEADS, FEATURES), "f2"), np.ones((4, 50, 1, FEATURES), "f2")
    arrays = {"q": q, "k": k, "v": k, "out": q, "seqused_k": np.int32([50, 50, 64])}
    arrays["cache_batch_idx"] = np.int32([3, 0, 3])
    with pytest.raises(RuntimeError, match="k overlaps itself, .* set all its strides"):
        bundle.select("attention", fields | {"k_stride_k": 2 * FEATURES})
    for axis, stride in zip("bkgd", k.strides, strict=True):
        fields |= {f"{x}_stride_{axis}": stride // 2 for x in "kv"}
    with pytest.raises(RuntimeError, match="k overlaps itself, .* set k_size_k"):
        bundle.select("attention", fields)
    for size in {"seqlen_k": 50}, {"k_size_k": 50}:
        after = launch(bundle.select("attention", fields | size), arrays, ("out",))
        assert (after["out"] == 1).all()


def test_an_inner_size_is_never_cut_to_fit(tmp_path):
    """That would hide the other sequences' keys, for the sake of the last one's."""
    fields = COMMON | {"seqlen_q": 5, "seqlen_k": 64, "inputs": "seqused_k"}
    bundle = bundle_of(AttentionRequest(**fields, arch=ARCH), tmp_path)
    q, k = np.zeros((BATCH, 5, HEADS, FEATURES), "f2"), np.ones((138, FEATURES), "f2")
    arrays = {"q": q, "k": k, "v": k, "out": q, "seqused_k": np.int32([64, 64, 10])}
    selection = bundle.select("attention", fields | {"k_stride_b": 64 * FEATURES})
    with pytest.raises(RuntimeError, match="too small for the default; set k_size_k"):
        launch(selection, arrays, ("out",))


CLOSED = """
import sys
from rocke_engine._engine import native
native().Bundle(sys.argv[1], "gfx950", 0).select("attention", eval(sys.argv[2])).launch(
    {name: at << 21 for at, name in enumerate(sys.argv[3:], 1)}, 1 << 30, 1 << 20
)
"""


def test_a_bundle_waits_for_its_kernels_before_it_unloads_them(packed, tmp_path):
    hip = stub_hip(
        tmp_path / "libamdhip64.so",
        hipDeviceSynchronize='() { puts("waited"); return 0; }',
        hipModuleUnload='() { puts("unloaded"); return 0; }',
    )
    fields = COMMON | SIZED | {"seqlen_q": 30, "seqlen_k": 30, "inputs": f"{PACKED},lse"}
    names = "q", "k", "v", "out", "lse", *PACKED.split(",")
    first, *rest = run_in(tmp_path, CLOSED, packed, fields, *names, ROCKE_HIP_LIB=hip).split()
    assert (first, {*rest}) == ("waited", {"unloaded"})
