"""Atomics of values and of tiles, against NumPy's unbuffered updates."""

import re

import ml_dtypes
import numpy as np
import pytest

import rocke
from rocke import lang
from rocke.ir import Vector, bf16, f16, f32, f64, global_ptr, i8, i32, i64, u32, u64
from rocke.lang import KernelBuilder, atomic, atomic_compare_exchange, block_id, const, load, store
from rocke.layout import Layout, Point, steps
from rocke.tile import GatheredView, TensorView, Tile, atomic_tile, coalesced, load_tile, store_tile
from rocke_arch_sm90._toolchain import find_ptxas

UFUNCS = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
TYPES = {
    i32: (np.int32, list(UFUNCS)),
    i64: (np.int64, list(UFUNCS)),
    u32: (np.uint32, ["add", "min", "max"]),
    u64: (np.uint64, ["min", "max"]),
    f32: (np.float32, ["add", "min", "max"]),
    f64: (np.float64, ["add", "min", "max"]),
    f16: (np.float16, ["add"]),
    bf16: (ml_dtypes.bfloat16, ["add"]),
}


def build(arch, body, pointers, waves=2):
    target = rocke.get_target(arch)
    with KernelBuilder("test", threads=waves * target.wave_size, target=target) as builder:
        body(*(builder.parameter(f"p{index}", global_ptr) for index in range(pointers)))
    return builder.kernel


def run(arch, body, grid, *arrays):
    kernel = rocke.compile_kernel(build(arch, body, len(arrays)), arch)
    kernel.launch(grid, *arrays)
    return kernel


def line(pointer, dtype, length, **options):
    return TensorView(pointer, dtype, {"x": length}, {"x": 1}, **options)


def test_every_operation_on_every_type(arch):
    count = 3 * 2 * rocke.get_target(arch).wave_size
    values = np.random.default_rng(0).integers(-3, 4, count).astype(np.int32)
    values[:32] *= 2
    outs = [np.full((len(names), 32), 5, dtype) for dtype, names in TYPES.values()]
    swaps, olds = np.array([-1, -1, -1], np.int64), np.zeros((2, count), np.int64)

    def body(source, swaps, olds, *outs):
        index = block_id() * (count // 3) + lang.thread_id()
        value = load(source + index * 4, i32)
        for out, (type, (_, names)) in zip(outs, TYPES.items(), strict=True):
            for row, name in enumerate(names):
                atomic(name, out + (row * 32 + index % 32) * type.bytes, value.to(type))
        store(olds + index * 8, atomic("exchange", swaps, index.to(i64)))
        atomic("exchange", swaps + 16, const(1.5, f64))
        store(olds + (count + index) * 8, atomic_compare_exchange(swaps + 8, -1, index.to(i64)))

    run(arch, body, 3, values, swaps, olds, *outs)
    for out, (_, names) in zip(outs, TYPES.values(), strict=True):
        for got, name in zip(out, names, strict=True):
            expected = np.full(32, 5, out.dtype)
            UFUNCS[name].at(expected, np.arange(count) % 32, values.astype(out.dtype))
            assert (got == expected).all(), f"{name} of {out.dtype}"
    assert swaps.view(float)[2] == 1.5
    assert sorted([*olds[0], swaps[0]]) == list(range(-1, count))
    np.testing.assert_array_equal(olds[1], np.where(np.arange(count) == swaps[1], -1, swaps[1]))


def with_copies():
    """16 elements, each twice in a thread, and in several lanes and both waves."""
    lanes = lang.current_target().wave_size.bit_length() - 1
    lane = [Point(), *steps("x", 2, 16)] + [Point()] * (lanes - 4)
    return Layout({"x": 16}, [Point(x=1), Point()], lane, [Point()])


def test_a_tile_updates_each_element_once_and_within_the_view(arch):
    keys = np.random.default_rng(1).integers(-2, 12, 256).astype(np.int32)
    sums, halves, bins = np.ones(16, np.float32), np.ones(16, np.float16), np.zeros(12, np.int32)

    def body(keys, sums, halves, bins):
        x = Tile.coordinates(with_copies(), "x")
        atomic_tile("add", line(sums, f32, 13), x.to(f32))
        atomic_tile("add", line(halves, f16, 12, width=2, near=True), x.to(f16))
        source = line(keys, i32, 256, width=4)
        key = load_tile(source, coalesced({"x": 256}, source))
        anywhere = TensorView(bins, i32, {"x": 250}, {"x": 0})
        binned = GatheredView.of(anywhere, lambda _: (key, (key >= 0) & (key < 10)))
        atomic_tile("add", binned, Tile.full(key.layout, 1, i32))

    run(arch, body, 3, keys, sums, halves, bins)
    x = np.arange(16)
    np.testing.assert_array_equal(sums, 1 + 3 * x * (x < 13))
    np.testing.assert_array_equal(halves, 1 + 3 * x * (x < 12))
    np.testing.assert_array_equal(bins, [3 * np.sum(keys[:250] == k) * (k < 10) for k in range(12)])


def test_every_holder_gets_the_old_value(arch):
    threads = 2 * rocke.get_target(arch).wave_size
    memory, seen = np.arange(2**32 - 16, 2**32, dtype=np.uint32), np.ones((threads, 4, 2), np.int64)

    def body(memory, seen):
        x = Tile.coordinates(with_copies(), "x")
        old = atomic_tile("min", line(memory, u32, 11), x.to(u32), returns=True)
        for index in range(4):
            for at, tile in enumerate((x, old)):
                place = seen + (lang.thread_id() * 8 + index * 2 + at) * 8
                store(place, tile.registers([index])[0].to(i64))

    run(arch, body, 1, memory, seen)
    x, old = seen.T
    np.testing.assert_array_equal(old, np.where(x < 11, 2**32 - 16 + x, 0))
    assert memory.tolist() == [*range(11), *range(2**32 - 5, 2**32)]


def test_only_atomics_beside_plain_accesses_get_barriers():
    def barriers(*verbs):
        def body(pointer):
            for at, verb in enumerate(verbs):
                view = line(pointer + 4 * at, i32, 128)
                tile = Tile.full(coalesced({"x": 128}, view), 1, i32)
                atomic_tile("add", view, tile) if verb == "add" else store_tile(view, tile)

        return sum(op.name == "barrier" for op in build("gfx942", body, 1).walk())

    assert [barriers("add", "add"), barriers("store", "add", "add", "store")] == [0, 2]


@pytest.mark.parametrize("arch", ["gfx950", "gfx1201"])
def test_an_unused_atomic_is_one_instruction_that_returns_nothing(arch):
    def body(out):
        for type in (f32, i32):
            atomic("add", out + lang.thread_id() * 4, const(1, type))

    listing = rocke.compile_kernel(build(arch, body, 1), arch).assembly()
    found = re.findall(r"global_atomic_\w+ .*", listing)
    assert len(found) == 2 and not re.search("cmpswap|sc0|RETURN", "".join(found))


@pytest.mark.parametrize(
    ("operation", "type", "words"),
    [("sum", i32, "no atomic operation 'sum'"), ("xor", f32, "it has add"), ("add", i8, "not i8")],
)
def test_an_atomic_that_does_not_exist_is_refused_at_its_line(operation, type, words):
    with pytest.raises(rocke.IRError, match=f"test_atomics.py.*{words}"):
        build("gfx942", lambda out: atomic(operation, out, const(1, type)), 1)


@pytest.mark.skipif(not find_ptxas(), reason="needs ptxas, from nvidia-cuda-nvcc")
def test_ptxas_takes_every_atomic():
    def body(out):
        for type, (_, names) in TYPES.items():
            for name in names:
                atomic(name, out, const(1, type))
        atomic("add", out, const(1, Vector(bf16, 2)))
        atomic_compare_exchange(out, 0, atomic("exchange", out, const(1, f32)).to(i64))

    assert rocke.compile_kernel(build("sm90", body, 1), "sm90").resources.vector_registers


@pytest.mark.parametrize(("operation", "dtype"), [("or", "f32"), ("fadd", "i32"), ("add", "i8")])
def test_the_ir_refuses_an_atomic_that_its_type_lacks(operation, dtype):
    builder = KernelBuilder("raw", threads=64, target=rocke.get_target("gfx950"))
    with pytest.raises(rocke.IRError, match="must have that atomic"), builder:
        address, value = builder.parameter("x", global_ptr), const(1, getattr(rocke.ir, dtype))
        rocke.lang.compute("atomic", address, value, operation=operation)
