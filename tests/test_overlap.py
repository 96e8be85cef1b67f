"""Where what is written shares memory with anything else, a call is right or refused."""

import contextlib
import itertools
import random
import types

import attrs
import numpy as np
import pytest

import rocke
import rocke_emulator
import stranger
from rocke._runtime._devices import device_for
from rocke._runtime._interop import convert
from rocke.expr import ceil_div, evaluate, field
from rocke.ir import f32, global_ptr, i32
from rocke.lang import KernelBuilder, block_id, load, store, thread_id, when
from rocke.plugin import Call, Candidate, Launch, Program, hookimpl
from rocke.testing import cases, use_plugins
from rocke_engine._engine import native
from rocke_family_attention import (
    AttentionBackwardRequest,
    AttentionRequest,
    flash_attn_with_kvcache,
)
from rocke_family_gemm import GemmRequest, GroupedGemmRequest, matmul
from test_c_runtime import ARGUMENT_ERROR, normal

ARCH = "gfx942"
HEADS = {"batch": 2, "nhead_q": 2, "nhead_k": 2, "hdim_q": 16, "dtype": "fp32", "layout": "BSHD"}
DENSE = HEADS | {"seqlen_q": 5, "seqlen_k": 5}
APPENDING = HEADS | {"seqlen_q": 1, "seqlen_k": 8, "page_size": 4}
APPENDING |= {"inputs": "block_table,seqused_k,k_new,v_new"}
PACKED = HEADS | {"seqlen_q": 100, "seqlen_k": 100, "inputs": "cu_seqlens_q,cu_seqlens_k"}
SPLIT = {"M": 8, "N": 64, "K": 4096}
RESIDUAL = {"M": 33, "N": 33, "K": 33, "inputs": "residual:fp16"}
GROUPED = {"total": 9, "N": 33, "K": 33, "groups": 2}


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    requests = [
        *(GemmRequest(**x, arch=ARCH) for x in (dict.fromkeys("MNK", 33), SPLIT, RESIDUAL)),
        GroupedGemmRequest(**GROUPED, arch=ARCH),
        *(AttentionRequest(**x, arch=ARCH) for x in (DENSE, APPENDING, PACKED)),
        *(AttentionBackwardRequest(**x, arch=ARCH) for x in (DENSE, PACKED)),
    ]
    rocke.build_bundle(folder := tmp_path_factory.mktemp("bundle"), requests)
    return native().Bundle(str(folder), ARCH, 0)


@pytest.fixture(autouse=True)
def _emulated_hip(monkeypatch):
    monkeypatch.setenv("ROCKE_HIP_LIB", str(rocke_emulator.library_path()))


def launch(selection, workspace=None, **arrays):
    """The arrays may be views with any strides. Views of one array are in one allocation."""
    size = selection.describe()["workspace_bytes"]
    arrays["workspace"] = np.empty(size + 16, np.uint8) if workspace is None else workspace
    with device_for(rocke.get_target(ARCH)) as (device, _), contextlib.ExitStack() as stack:
        owners = (array if array.base is None else array.base for array in arrays.values())
        for low, high in map(np.lib.array_utils.byte_bounds, owners):
            stack.enter_context(device.register(low, high - low, writable=True))
        addresses = {name: array.ctypes.data for name, array in arrays.items()}
        scratch = addresses.pop("workspace")
        selection.launch(addresses, scratch, size)


@contextlib.contextmanager
def refused(message):
    with pytest.raises(RuntimeError, match=message) as refusal:
        yield
    assert refusal.value.args[0] == ARGUMENT_ERROR


def integers(*shape):
    return np.random.default_rng(sum(shape)).integers(-3, 4, shape).astype(np.float16)


def bytes_of(array):
    """The address of each byte of each element."""
    steps = (range(0, n * s, s) if s else [0] * n for n, s in zip(array.shape, array.strides))  # noqa: B905
    starts = map(sum, itertools.product(*steps))
    return [array.ctypes.data + start + i for start in starts for i in range(array.itemsize)]


def test_tensors_overlap_just_where_they_share_a_byte():
    choose, memory, outcomes = random.Random(0), np.zeros(2000, np.uint8), set()

    def view():
        shape = [choose.randint(0, 5) for _ in range(choose.randint(0, 3))]
        strides = [choose.randint(-40, 40) for _ in shape]
        dtype = choose.choice(["u1", "f2", "f4"])
        return np.ndarray(shape, dtype, memory, choose.randint(970, 1030), strides)

    for _ in range(1000):
        arrays = {"x": view(), "y": view()}
        x, y = convert(arrays, None)[0].values()
        own, theirs = map(bytes_of, arrays.values())
        outcomes.add(meet := not set(own).isdisjoint(theirs))
        assert x.may_overlap(y) == meet
        assert x.may_overlap_itself() == (len(set(own)) < len(own))
    assert len(outcomes) == 2


@pytest.mark.slow
def test_c_refuses_a_product_just_where_c_shares_a_byte_with_an_operand(bundle):
    choose, outcomes = random.Random(0), []
    for _ in range(120):
        memory, fields, arrays = integers(600), {size: choose.randint(1, 5) for size in "MNK"}, {}
        for name, sizes in ("a", "MK"), ("b", "NK"), ("c", "MN"):
            lead, step = choose.choice([12, 24, 31]), choose.choice([1, 1, 2])
            shape, start = [fields[size] for size in sizes], 2 * choose.randrange(40)
            arrays[name] = np.ndarray(shape, memory.dtype, memory, start, (2 * lead, 2 * step))
            fields |= {f"ld{name}": lead, f"inc{name}": step, f"align_{name}": 2}
        a, b, c = arrays.values()
        expected, before = np.float64(a) @ b.T, memory.copy()
        outcomes.append(meet := not set(bytes_of(c)).isdisjoint(bytes_of(a) + bytes_of(b)))
        with refused("c is written, but overlaps [ab]") if meet else contextlib.nullcontext():
            launch(bundle.select("gemm", fields), **arrays)
        np.testing.assert_array_equal(*((memory, before) if meet else (c, expected)))
    assert 30 < sum(outcomes) < 90


@pytest.mark.parametrize("name", "abc")
def test_c_refuses_a_workspace_that_meets_an_array_by_one_element(bundle, name):
    selection = bundle.select("gemm", SPLIT)
    size = selection.describe()["workspace_bytes"] // 2
    arrays = {"a": integers(8, 4096), "b": integers(64, 4096), "c": integers(8, 64)}
    own = arrays[name].ravel()
    memory = np.concatenate([np.zeros(size, own.dtype), own, np.zeros(size, own.dtype)])
    arrays[name] = memory[size:-size].reshape(arrays[name].shape)
    for workspace in memory[8:], memory[-size - 8 :]:
        with refused(f"workspace is written, but overlaps {name}"):
            launch(selection, workspace, **arrays)
    for workspace in memory[:size], memory[-size:]:
        launch(selection, workspace, **arrays)
        np.testing.assert_array_equal(arrays["c"], np.float64(arrays["a"]) @ arrays["b"].T)


def test_in_c_a_residual_may_be_the_result_but_not_lie_beside_it(bundle):
    a, memory = integers(33, 33), integers(41, 33)
    c = memory[:33]
    expected = np.float64(a) @ a.T + c
    launch(bundle.select("gemm", RESIDUAL), a=a, b=a, c=c, residual=c)
    np.testing.assert_array_equal(c, expected)
    for more, residual in ({}, memory[8:]), ({"ld_residual": 0}, c), ({"ld_residual": 34}, c):
        with refused("overlaps residual; .* or the same address and strides"):
            launch(bundle.select("gemm", RESIDUAL | more), a=a, b=a, c=c, residual=residual)


def test_c_refuses_a_grouped_result_over_the_last_group_or_the_sizes(bundle):
    selection, memory = bundle.select("grouped_gemm", GROUPED), integers(80, 33)
    arrays = {"a": integers(9, 33), "b": memory[:66], "group_sizes": np.int32([4, 5])}
    with refused("c is written, but overlaps b"):
        launch(selection, **arrays, c=memory[64:])
    c = integers(9, 33)
    with refused("c is written, but overlaps group_sizes"):
        launch(selection, **arrays | {"group_sizes": c[8]}, c=c)


def placed(axes, **arrays):
    """The fields that give their strides."""
    return {
        f"{name}_stride_{axis}": stride // array.itemsize
        for name, array in arrays.items()
        for axis, stride in zip(axes, array.strides, strict=True)
    }


def attended(q, k, v):
    weights = np.exp(np.einsum("...qhd,...khd->...hqk", np.float64(q), k) / 4)
    return np.einsum("...hqk,...khd->...qhd", weights / weights.sum(-1, keepdims=True), v)


def test_attentions_tensors_may_be_slices_of_one(bundle):
    q, k, v, out = np.moveaxis(normal(2, 5, 4, 2, 16, dtype=np.float32), 2, 0)
    fields = DENSE | placed("bqhd", q=q, out=out) | placed("bkgd", k=k, v=v)
    selection, expected = bundle.select("attention", fields), attended(q, k, v)
    for name, array in {"q": q, "k": k, "v": v}.items():
        with refused(f"out is written, but overlaps {name}"):
            launch(selection, q=q, k=k, v=v, out=array)
    launch(selection, q=q, k=k, v=v, out=out)
    np.testing.assert_allclose(out, expected, rtol=0, atol=1e-5)
    out[...] = 0
    rocke.run("attention", q, k, v, out, layout="BSHD", arch=ARCH)
    np.testing.assert_allclose(out, expected, rtol=0, atol=1e-5)


def test_the_gradients_may_be_slices_of_one_tensor_but_not_the_same_slice(bundle):
    q, k, v, dout = normal(4, 2, 5, 2, 16, dtype=np.float32)
    out, lse = rocke.run("attention", q, k, v, layout="BSHD", return_lse=True, arch=ARCH)
    arrays = {"dout": dout, "q": q, "k": k, "v": v, "out": out, "lse": lse}
    apart = rocke.run("attention_backward", *arrays.values(), layout="BSHD", arch=ARCH)
    packed = np.zeros((2, 5, 3, 2, 16), np.float32)
    slices = dict(zip(("dq", "dk", "dv"), np.moveaxis(packed, 2, 0), strict=True))
    fields = placed("bqhd", dq=slices["dq"]) | placed("bkgd", dk=slices["dk"], dv=slices["dv"])
    selection = bundle.select("attention_backward", DENSE | fields)

    def from_python(**results):
        rocke.run("attention_backward", *arrays.values(), layout="BSHD", arch=ARCH, **results)

    for run in from_python, lambda **results: launch(selection, **arrays, **results):
        packed[...] = 0
        run(**slices)
        np.testing.assert_array_equal(packed, np.stack(apart, 2))
        with pytest.raises((RuntimeError, rocke.ArgumentError), match="d[kv] .*overlaps d[kv]"):
            run(**slices | {"dv": slices["dk"]})


def appending(k, v):
    """The fields, the arrays and the result of a call that adds a key to caches of four pages."""
    q, k_new, v_new = normal(3, 2, 1, 2, 16, dtype=np.float32)
    table, lengths = np.int32([[3, 0], [1, 2]]), np.int32([7, 7])
    whole = [x[table].reshape(2, 8, 2, 16) for x in (k, v)]
    whole[0][:, 7:], whole[1][:, 7:] = k_new, v_new
    arrays = {"q": q, "k": k, "v": v, "k_new": k_new, "v_new": v_new, "out": np.empty_like(q)}
    arrays |= {"block_table": table, "seqused_k": lengths}
    return APPENDING | placed("bkgd", k=k, v=v) | {"appended": 1}, arrays, attended(q, *whole)


def test_new_keys_go_to_interleaved_caches_but_not_to_one_that_is_anything_else(bundle):
    k, v = np.moveaxis(normal(4, 2, 4, 2, 16, dtype=np.float32), 1, 0)
    fields, arrays, expected = appending(k, v)
    launch(bundle.select("attention", fields), **arrays)
    np.testing.assert_allclose(arrays["out"], expected, rtol=0, atol=1e-5)
    with refused("[kv] is written, but overlaps [kv]"):
        launch(bundle.select("attention", fields), **arrays | {"v": k})
    with refused("v is written, but overlaps q"):
        launch(bundle.select("attention", fields | {"k_size_b": 4}), **arrays | {"q": v[3]})
    for stride in {"k_stride_g": 0}, {"k_stride_b": 0}, {"k_stride_b": 64}:
        with refused("k is written, but overlaps itself"):
            bundle.select("attention", fields | stride)


def test_caches_that_follow_each_other_in_one_allocation_must_state_their_pages(bundle):
    k, v = normal(2, 4, 4, 2, 16, dtype=np.float32)
    fields, arrays, expected = appending(k, v)
    with refused("may overlap [kv]: they are in one allocation, .* k ends; set k_size_b'"):
        launch(bundle.select("attention", fields), **arrays)
    for more, caches in ({}, {"k": k.copy(), "v": v.copy()}), ({"k_size_b": 4}, {}):
        arrays["out"][...] = 0
        launch(bundle.select("attention", fields | more), **arrays | caches)
        np.testing.assert_allclose(arrays["out"], expected, rtol=0, atol=1e-5)


def test_nothing_is_written_over_a_later_page_of_a_cache(bundle):
    fields, arrays, _ = appending(*(normal(4, 4, 2, 16, dtype=np.float32) for _ in "kv"))
    with refused("may overlap .* v ends; set k_size_b'"):
        launch(bundle.select("attention", fields), **arrays | {"out": arrays["v"][2]})
    with refused("k is written, and may overlap q: .* set k_size_b'"):
        launch(bundle.select("attention", fields), **arrays | {"q": arrays["k"][2]})


def test_python_refuses_caches_for_new_keys_that_share_memory():
    (k, v), (q, new) = normal(2, 2, 8, 2, 16), normal(2, 2, 3, 2, 16)
    repeated = np.lib.stride_tricks.as_strided(k, strides=(0, *k.strides[1:]))
    for caches in (k, k), (repeated, v):
        with pytest.raises(rocke.ArgumentError, match="overlaps|repeat"):
            flash_attn_with_kvcache(q, *caches, new, new, cache_seqlens=np.int32([1, 2]), arch=ARCH)


STARTS = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), np.int32([0, 3, 7]))
"""Of 7 packed rows. By default there may be 200."""


def packed_result(q, k, v):
    return np.concatenate([attended(q[at], k[at], v[at]) for at in (slice(3), slice(3, 7))])


def test_packed_tensors_need_no_sizes_if_their_allocations_or_strides_part_them(bundle):
    arena = normal(4, 7, 2, 16, dtype=np.float32)
    slices = np.moveaxis(normal(7, 4, 2, 16, dtype=np.float32), 1, 0)
    for q, k, v, out in map(np.copy, arena), (*arena[:3], arena[3].copy()), slices:
        fields = PACKED | placed("qhd", q=q, out=out) | placed("kgd", k=k, v=v)
        launch(bundle.select("attention", fields), q=q, k=k, v=v, out=out, **STARTS)
        np.testing.assert_allclose(out, packed_result(q, k, v), rtol=0, atol=1e-5)


def test_a_packed_result_over_the_middle_of_an_input_is_refused(bundle):
    q, v, memory = (normal(rows, 2, 16, dtype=np.float32) for rows in (7, 7, 10))
    selection, before = bundle.select("attention", PACKED), memory.copy()
    with refused("out is written, and may overlap k: .* k ends; set k_size_k or total_k'"):
        launch(selection, q=q, k=memory[:7], v=v, out=memory[3:], **STARTS)
    with refused("may overlap k: .* out ends; set q_size_q or total_q'"):
        launch(selection, q=q, k=memory[3:], v=v, out=memory[:7], **STARTS)
    with refused("out is written, but overlaps q"):
        launch(selection, q=q, k=v, v=v, out=q, **STARTS)
    np.testing.assert_array_equal(memory, before)


@pytest.mark.parametrize("rows", ["q_size_q", "total_q"])
def test_packed_tensors_in_an_arena_are_checked_exactly_once_their_sizes_are_stated(bundle, rows):
    q, k, v, out = normal(4, 7, 2, 16, dtype=np.float32)
    arrays = {"q": q, "k": k, "v": v, **STARTS}
    for stated, missing in ({"k_size_k": 7}, rows), ({rows: 7}, "k_size_k"):
        with refused(f"out is written, and may overlap .* one allocation.* set .*{missing}"):
            launch(bundle.select("attention", PACKED | stated), **arrays, out=out)
    selection = bundle.select("attention", PACKED | {rows: 7, "k_size_k": 7})
    launch(selection, **arrays, out=out)
    np.testing.assert_allclose(out, packed_result(q, k, v), rtol=0, atol=1e-5)
    with refused("out is written, but overlaps v"):
        launch(selection, **arrays, out=v[6:])
    with refused("out is written, but overlaps q"):
        launch(selection, **arrays | {"q": out[6:]}, out=out)


def test_neither_a_gradient_nor_the_workspace_may_lie_over_later_packed_rows(bundle):
    selection = bundle.select("attention_backward", PACKED)
    names = "dout", "q", "k", "v", "out", "dq", "dk", "dv"
    arrays = {name: np.zeros((7, 2, 16), np.float32) for name in names}
    arrays |= {"lse": np.zeros((2, 200), np.float32), **STARTS}
    launch(selection, **arrays)
    with refused("may overlap d[kv]: .* dk ends; set k_size_k or total_k'"):
        launch(selection, **arrays | {"dv": arrays["dk"][3:]})
    rows = 7 + selection.describe()["workspace_bytes"] // arrays["q"][0].nbytes
    room = np.zeros((rows, 2, 16), np.float32)  # All of the workspace must lie in it.
    with refused("workspace is written, and may overlap q: .* set q_size_q or total_q'"):
        launch(selection, room[3:], **arrays | {"q": room[:7]})


def test_memory_that_hip_does_not_know_must_state_its_sizes(bundle):
    """No address here is mapped, so a launch that passes the checks faults."""
    addresses = {name: 2**20 * at for at, name in enumerate(("out", "q", "k", "v", *STARTS), 1)}
    with pytest.raises(RuntimeError, match="illegal memory access"):
        bundle.select("attention", PACKED | {"q_size_q": 7, "k_size_k": 7}).launch(addresses, 0, 0)
    with refused("where out ends, and HIP does not know its allocation; set q_size_q or total_q"):
        bundle.select("attention", PACKED).launch(addresses, 0, 0)
    with refused("may overlap k: HIP does not know their allocations, .* set k_size_k"):
        bundle.select("attention", PACKED).launch(addresses | {"out": addresses["k"] + 4096}, 0, 0)


@pytest.mark.parametrize("stride", [2**60, -(2**60)])
def test_a_bound_may_span_more_than_the_address_space(bundle, stride):
    fields, arrays, _ = appending(*normal(2, 4, 4, 2, 16, dtype=np.float32))
    selection = bundle.select("attention", fields | {"k_stride_b": stride})
    addresses = {name: 2**20 * at for at, name in enumerate(arrays, 1)}
    with refused("may overlap .* k ends; set k_size_b"):
        selection.launch(addresses | {"k": 2**63, "v": 2**48, "out": 2**63 + 4 * stride}, 0, 0)


def test_the_rows_of_an_operand_may_be_sliding_windows(bundle):
    a = np.lib.stride_tricks.sliding_window_view(memory := integers(385), 33)[::11]
    b, c = integers(33, 33), np.zeros((33, 33), np.float16)
    launch(bundle.select("gemm", {**dict.fromkeys("MNK", 33), "lda": 11}), a=memory, b=b, c=c)
    np.testing.assert_array_equal(c, np.float64(a) @ b.T)


def test_c_refuses_arrays_that_no_memory_could_hold(bundle):
    with refused(r"k has 2 elements .* spans over 2\^63 bytes"):
        bundle.select("attention", DENSE | {"k_stride_b": 2**62})
    addresses = {"q": 2**20, "k": 2**21, "v": 2**22, "out": 2**23}
    with refused("k would reach past an end of the address space"):
        bundle.select("attention", DENSE | {"k_stride_b": -(2**30)}).launch(addresses, 0, 0)
    with refused("v is NULL, but the problem gives it elements"):
        bundle.select("attention", DENSE).launch(addresses | {"v": 0}, 0, 0)


def test_a_product_is_written_beside_its_operand_with_no_copy():
    matrix, b = integers(40, 96), integers(64, 32)
    a, out = matrix[:, :64], matrix[:, 64:]
    expected = np.float64(a) @ b
    tensors = convert({"a": a, "b": b, "out": out}, None)[0]
    assert not next(iter(rocke.families()["gemm"].bind(None, ARCH, **tensors))).after
    np.testing.assert_array_equal(matmul(a, b, out=out, arch=ARCH), expected)


@pytest.mark.parametrize("name", ["gemm", "grouped_gemm", "attention", "attention_backward"])
def test_a_family_declares_just_the_bytes_that_python_binds(name):
    def form(itemsize, axes):
        axes = list(axes)
        steps = sorted((n, stride) for n, stride in axes if n > 1 and stride)
        return all(n for n, _ in axes) and (itemsize, steps)

    family = rocke.families()[name]
    for case in cases(name, "gfx950"):
        rng = np.random.default_rng(0)
        inputs = case.inputs(rng) if case.inputs else family.conformance.inputs(case.request, rng)
        call = next(iter(family.bind(case.request, "gfx950", **convert(inputs, None)[0])))
        facts = call.request.facts()
        for array, tensor in call.tensors.items():
            extent = family.extents[array]
            size = evaluate(extent.itemsize, facts)
            axes = (
                (evaluate(x.size, facts), evaluate(x.stride, facts) * size) for x in extent.axes
            )
            bound = form(tensor.itemsize, zip(tensor.shape, tensor.strides, strict=True))
            assert form(size, axes) == bound, (case.name, array)
            assert bool(evaluate(extent.is_written, facts)) == (array in call.outputs)


def mirror(threads, target):
    """out[i] = x[i] + y[size - 1 - i], so out may be x, but not y."""

    def build():
        with KernelBuilder("mirror", threads=threads, target=target) as builder:
            x, y, out = (builder.parameter(name, global_ptr) for name in ("x", "y", "out"))
            size, at = builder.parameter("size", i32), block_id() * threads + thread_id()
            total = lambda: load(x + at * 4, f32) + load(y + (size - 1 - at) * 4, f32)  # noqa: E731
            when(at < size, lambda: store(out + at * 4, total()))
        return builder.kernel

    arguments = {"x": "x", "y": "y", "out": "out", "size": field("size")}
    grid = (ceil_div(field("size"), threads),)
    return Program(launches=(Launch(name="mirror", build=build, grid=grid, arguments=arguments),))


def bind_mirror(planned, arch, x, y, out=None):
    if (out := out or x.empty(x.shape, x.dtype)).may_overlap(y):
        raise rocke.ArgumentError("out overlaps y")
    request, tensors = stranger.Request(x.size, arch=arch), {"x": x, "y": y, "out": out}
    yield Call(request=request, tensors=tensors, outputs=frozenset({"out"}), result=out)


def test_a_family_with_no_extents_is_refused_what_its_bind_refuses(tmp_path):
    conformance = attrs.evolve(
        stranger.FAMILY.conformance,
        inputs=lambda request, rng: {name: rng.random(request.size, np.float32) for name in "xy"},
    )
    family = attrs.evolve(
        stranger.FAMILY, program=mirror, bind=bind_mirror, conformance=conformance
    )
    only = Candidate(name="only", family="scale", description="", spec={"threads": 64}, rank=0)
    hooks = {"rocke_families": lambda: [family], "rocke_candidates": lambda: [only]}
    plugin = types.SimpleNamespace(**{name: hookimpl(hook) for name, hook in hooks.items()})
    x, y = map(np.copy, np.arange(400, dtype=np.float32).reshape(2, 200))
    with use_plugins({"mirror": plugin}):
        rocke.build_bundle(tmp_path, [stranger.Request(200, arch=ARCH)])
        with pytest.raises(rocke.ArgumentError, match="out is written, but overlaps x"):
            rocke.run("scale", x[1:], y[1:], x[:-1], arch=ARCH)
    selection = native().Bundle(str(tmp_path), ARCH, 0).select("scale", {"size": 200})
    with refused("out is written, but overlaps y"):
        launch(selection, x=x, y=y, out=y)
    longer = np.zeros(203, np.float32)
    with refused("out is written, and may overlap y: they are in one allocation.*`extents`"):
        launch(selection, x=x, y=longer[:200], out=longer[3:])
    launch(selection, x=x, y=y, out=x)
    assert (x == 399).all()
