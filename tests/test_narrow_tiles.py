"""The 8-bit types in kernels: their conversions against ml_dtypes, and products that chain."""

import ml_dtypes
import numpy as np
import pytest

import rocke
from rocke._runtime._dlpack import read_capsule
from rocke.ir import Vector, bf16, f16, f32, global_ptr, i8
from rocke.lang import KernelBuilder, block_id, decode, encode, load, store, thread_id
from rocke.plugin import dtype_name, numpy_dtype, scalar_type
from rocke.target import SharedMmaAtom
from rocke.tile import Load, Mma, TensorView, shared_memory, store_tile, wait

FLOAT8 = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
CODES = np.arange(256, dtype=np.uint8)


def apply(arch, functions, source, length):
    """Each function's results, on vectors of `length`, or with 0 on scalars."""
    element, count = scalar_type(source.dtype), length or 1
    source, results = np.resize(source, -(-len(source) // (64 * count)) * 64 * count), []
    with KernelBuilder("apply", threads=64, target=rocke.get_target(arch)) as builder:
        at, given = (block_id() * 64 + thread_id()) * count, builder.parameter("x", global_ptr)
        value = load(given + at * element.bytes, Vector(element, length) if length else element)
        for index, function in enumerate(functions):
            result = function(value)
            store(builder.parameter(f"y{index}", global_ptr) + at * result.dtype.bytes, result)
            results.append(np.zeros(len(source), numpy_dtype(result.dtype)))
    rocke.compile_kernel(builder.kernel, arch).launch(len(source) // 64 // count, source, *results)
    return source, results


def assert_same_numbers(got, expected):
    got, expected = got.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_array_equal(got, expected)
    zeros = expected == 0
    np.testing.assert_array_equal(np.signbit(got[zeros]), np.signbit(expected[zeros]))


@pytest.mark.parametrize("length", [pytest.param(0, marks=pytest.mark.slow), 6])
def test_every_byte_decodes_exactly(arch, length):
    pairs = [(name, to) for name in (*FLOAT8, "int8") for to in (f32, f16, bf16)]
    pairs.append(("e8m0", f32))
    functions = [lambda x, pair=pair: decode(x, *pair) for pair in pairs]
    codes, results = apply(arch, functions, CODES.view(np.int8), length)
    for (name, _), result in zip(pairs, results, strict=True):
        with np.errstate(invalid="ignore"):
            assert_same_numbers(result, codes.view(numpy_dtype(name)))


@pytest.mark.parametrize("length", [pytest.param(0, marks=pytest.mark.slow), 10])
def test_encoding_clamps_and_rounds_to_nearest_even(arch, length):
    every = np.unique([CODES.view(numpy_dtype(name)).astype(np.float32) for name in FLOAT8])
    every = np.union1d(every[np.isfinite(every)], np.arange(-130, 130, 0.5, np.float32))
    near = [np.nextafter(every, np.float32(side)) for side in (-np.inf, np.inf)]
    ties = [every * np.float32(1 + 2.0**-bits) for bits in (3, 4)]
    near += [np.nextafter(tie, np.float32(side)) for tie in ties for side in (-np.inf, np.inf)]
    edges = np.float32([0, -0.0, 1e-40, -1e-30, 1e30, np.inf, -np.inf, np.nan, 2.0**-18])
    functions = [lambda x, name=name: encode(x, name) for name in (*FLOAT8, "int8")]
    numbers, results = apply(arch, functions, np.concatenate([every, *near, *ties, edges]), length)
    for name, result in zip(FLOAT8, results, strict=False):
        dtype = numpy_dtype(name)
        largest = float(ml_dtypes.finfo(dtype).max)
        assert_same_numbers(result.view(dtype), numbers.clip(-largest, largest).astype(dtype))
    known = ~np.isnan(numbers)
    np.testing.assert_array_equal(results[-1][known], np.rint(numbers[known]).clip(-128, 127))


def test_the_format_is_named_by_the_type_and_not_by_the_gpu():
    assert [dtype_name(x) for x in ("FP8", "bf8", "fp8_fnuz", np.int8, "torch.float8_e5m2")] == [
        *("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "int8", "float8_e5m2")
    ]
    for name in (*FLOAT8, "float8_e8m0fnu", "float4_e2m1fn_x2"):
        assert (dtype_name(numpy_dtype(name)), scalar_type(name)) == (name, i8)
    for other in (ml_dtypes.float8_e4m3, ml_dtypes.float4_e2m1fn, np.complex64):
        with pytest.raises(rocke.ArgumentError, match="unknown dtype"):
            dtype_name(other)


@pytest.mark.parametrize("name", [*FLOAT8, "float8_e8m0fnu", "float4_e2m1fn_x2"])
def test_a_capsule_from_torch_names_its_format(name):
    torch = pytest.importorskip("torch")
    fields = read_capsule(
        torch.zeros(3, 8, dtype=torch.uint8).view(getattr(torch, name)).__dlpack__()
    )
    assert (fields["dtype"], fields["itemsize"], fields["shape"]) == (name, 1, (3, 8))


def chained_atoms():
    for arch in ("gfx942", "gfx950", "gfx1201", "gfx1250", "sm90"):
        target = rocke.get_target(arch)
        atoms = [*target.mma_atoms, *(x for x in target.shared_mma_atoms if x.shape[1] == 128)]
        for atom in atoms:
            if atom.dtype == i8 and "e5m2" not in "".join(atom.formats):
                slow = [pytest.mark.slow] * (atom.formats[0] == "int8" or "gfx12" in arch)
                yield pytest.param(arch, atom, id=f"{arch}-{atom.name}", marks=slow)


def chain(target, atom):
    """`(q @ k.T) @ v`, with the first product's sums staying in registers as bytes."""
    extents, waves = {"q": 64, "k": 128, "d": 128}, {"q": max(2, 1 << len(atom.acc.wave))}
    scores = Mma(atom, extents, waves, over="d", along="k")
    mixed = Mma(atom, extents, waves, over="k", along="d", terms=scores.sums)

    def view(name, axes, dtype):
        shape, strides = {x: extents[x] for x in axes}, {axes[0]: 128, "d": 1}
        base = builder.parameter(name, global_ptr)
        return TensorView(base, dtype, shape, strides, width=16 // dtype.bytes, near=True)

    def fetched(name, axes, mma, free):
        source, layout = view(name, axes, i8), None
        if isinstance(atom, SharedMmaAtom):
            layout = mma.in_shared_memory(source.extents, mma.over, target.tensor_copy)
        options = {"fastest": "d", "width": 16, "reader": mma.reader(free), "layout": layout}
        direct = name == "v" and 8 in (x.bits for x in target.transpose_atoms)
        load = Load(target, source.extents, i8, route="direct" if direct else "staged", **options)
        return load.fetch(shared_memory(load.tile_bytes), source)

    with KernelBuilder("chain", threads=scores.threads, target=target) as builder:
        q, k = fetched("q", "qd", scores, "q"), fetched("k", "kd", scores, "k")
        q, k, v = wait(q, k, fetched("v", "kd", mixed, "d"))
        weights = scores.contract(q, k).in_chunks(4)
        weights = weights.map(lambda x: encode(x.to(f32), mixed.format("q"), in_range=True))
        store_tile(view("out", "qd", atom.acc_dtype), mixed.contract(weights, v))
    return rocke.compile_kernel(builder.kernel, target)


@pytest.mark.parametrize(("arch", "atom"), list(chained_atoms()))
def test_a_product_of_bytes_takes_another_products_sums_in_place(arch, atom):
    random, dtype = np.random.default_rng(0), numpy_dtype(atom.formats[0])
    q, k = (random.choice([-1, 0, 0, 0, 0, 1], (rows, 128)) for rows in (64, 128))
    v, out = random.integers(-3, 4, (128, 128)), np.zeros((64, 128), numpy_dtype(atom.acc_dtype))
    assert abs(q @ k.T).max() <= 16  # so that it is exact in e4m3
    chain(rocke.get_target(arch), atom).launch(1, *(x.astype(dtype) for x in (q, k, v)), out)
    np.testing.assert_array_equal(out, q @ k.T @ v)
