"""Embedding and permutations give NumPy's bits, whatever the type, the strides and the shape."""

import mmap

import numpy as np
import pytest

import rocke
from rocke_family_elementwise import embedding, permute, transpose
from rocke_family_elementwise._moving._permute import PermuteRequest

ARCH, BOXES = "gfx950", {"method": "boxes", "rank": 3}


def bits(random, shape, dtype):
    """Any bit patterns, and so NaNs with payloads."""
    count = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer(random.bytes(count), dtype).reshape(shape).copy()


def scattered(random, shape, dtype):
    """A view with gaps, with its axes in any order, and with some reversed; and its owner."""
    order, steps = random.permutation(len(shape)), random.choice([1, 1, 1, 2, -1], len(shape))
    owner = bits(random, [shape[n] * abs(steps[n]) + (n % 3 == 0) for n in order], dtype)
    view = owner.transpose(np.argsort(order))[(..., *(slice(None, None, x) for x in steps))]
    return view[(..., *map(slice, shape))], owner


def assert_same(result, expected):
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    assert result.tobytes() == expected.tobytes()


@pytest.mark.sample(3)
@pytest.mark.parametrize(
    ("shape", "dims", "dtype"),
    [
        ((2, 72, 136), (0, 2, 1), "f2"),
        ((2, 9, 5, 64), (0, 2, 1, 3), "f2"),
        ((2, 3, 40, 40), (0, 2, 3, 1), "f2"),
        ((3, 2, 5, 2, 7, 3, 4, 6), (7, 2, 0, 5, 3, 6, 1, 4), "f4"),
        ((131, 67), (1, 0), "c8"),
    ],
)
def test_a_permutation_is_a_dense_copy(arch, shape, dims, dtype):
    x = bits(np.random.default_rng(0), shape, dtype)
    result = permute(x, dims, arch=arch)
    assert result.flags.c_contiguous
    assert_same(result, x.transpose(dims))


@pytest.mark.sample(3)
@pytest.mark.parametrize("seed", range(12))
def test_any_strides_are_read_and_written_and_nothing_beside_them(seed):
    random = np.random.default_rng(seed)
    rank, dtype = seed % 8 + 1, ("u1", "f2", "f4", "f8")[seed % 4]
    shape = random.integers(1, 2 + int(40_000 ** (1 / rank)), rank)
    x, dims = scattered(random, shape, dtype)[0], random.permutation(rank)
    x = np.broadcast_to(x[:1], shape) if seed % 5 == 4 else x
    (out, owner), (wanted, expected) = (
        scattered(np.random.default_rng(seed), shape[dims], dtype) for _ in range(2)
    )
    wanted[...] = x.transpose(dims)
    assert permute(x, [*(dims - rank)], out=out, arch=ARCH) is out
    assert_same(owner, expected)


@pytest.mark.parametrize("spec", [BOXES | {"depth": 8}, {"method": "tiles"}])
def test_a_spec_changes_no_bit(spec):
    x = bits(np.random.default_rng(0), (7, 1000, 3), "f2")
    result = rocke.run("permute", x, dims=(0, 2, 1), spec=spec, arch=ARCH)
    assert_same(result, x.transpose(0, 2, 1))


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        ({"method": "boxes", "reads": 2}, "input has aligned runs of 1"),
        ({"rank": 3}, "it has 4 axes, not 3"),
    ],
)
def test_a_spec_that_assumes_too_much_is_refused(spec, reason):
    with pytest.raises(rocke.RockeError, match=reason):
        rocke.dispatch(PermuteRequest(d4=3, d5=5, d6=7, d7=3, order=1237654, arch=ARCH), spec=spec)


def test_a_transpose_moves_16_bytes_at_once_with_no_bank_conflict(arch, emulation):
    emulator = pytest.importorskip("rocke_emulator")
    if arch not in emulator.TARGETS:
        pytest.skip("it is not emulated")
    x, out = np.zeros((2, 72, 136), np.float16), np.zeros((2, 136, 72), np.float16)
    with rocke.emulate(check=True) as own, emulator.traffic(x, out) as (read, written):
        transpose(x, out=out, arch=arch)
    assert (read.reads, written.writes) == (x.nbytes // 16, x.nbytes // 16)
    assert own.counters["lds_bank_conflicts"] == 0


def test_a_transpose_may_overwrite_its_input():
    x = bits(np.random.default_rng(0), (9, 9), "f2")
    expected = x.T.copy()
    assert_same(transpose(x, 0, -1, out=x, arch=ARCH), expected)


def test_arrays_with_no_elements_or_no_axes():
    assert permute(np.zeros((3, 0, 5), bool), (2, 0, 1), arch=ARCH).shape == (5, 3, 0)
    assert_same(transpose(np.array(-0.0), 0, -1, arch=ARCH), np.array(-0.0))
    weight, none = np.ones((5, 3), np.float16), np.zeros((2, 0), np.int64)
    assert embedding(none, weight, arch=ARCH).shape == (2, 0, 3)
    assert embedding(np.array(1), weight[:, :0], arch=ARCH).shape == (0,)
    assert embedding(np.arange(2), weight[:0], arch=ARCH).tolist() == [[0] * 3] * 2


@pytest.mark.sample(1)
@pytest.mark.parametrize(("rows", "width"), [(3, 80), (72, 72)])
def test_offsets_beyond_4_gib(rows, width):
    memory = np.frombuffer(mmap.mmap(-1, 5 * 2**30), np.int16)  # Only touched pages are real.
    step = len(memory) // rows // 8 * 8 + 2**27 * (rows == 3)
    far = np.lib.stride_tricks.as_strided(memory, (rows, width), (2 * step, 2))
    values, indices = bits(np.random.default_rng(0), (width, rows), "i2"), np.arange(rows)[::-1]
    transpose(values, out=far, arch=ARCH)
    assert_same(far, values.T)
    assert_same(transpose(far, arch=ARCH), values)
    assert_same(embedding(indices.astype(np.int32), far, arch=ARCH), values.T[::-1])


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    ("shape", "width", "dtype", "index_dtype"),
    [((3, 7), 776, "f2", "i8"), ((500,), 1, "f8", "i4"), ((2, 2, 3), 1031, "u1", "i8")],
)
def test_an_embedding_has_zeros_for_an_index_outside_the_table(
    arch, shape, width, dtype, index_dtype
):
    random, limits = np.random.default_rng(0), np.iinfo(index_dtype)
    weight, indices = bits(random, (9, width), dtype), random.integers(0, 9, shape, index_dtype)
    expected, out = weight[indices], bits(random, (*shape, width), dtype)
    indices.flat[:5] = -1, 9, limits.min, limits.max, limits.max // 2 + 2
    expected.reshape(-1, width)[:5] = 0
    assert_same(embedding(indices, weight, padding_idx=-1, out=out, arch=arch), expected)


def test_an_embedding_takes_any_strides():
    random = np.random.default_rng(0)
    weight, indices = bits(random, (20, 9), "f4").T[::-1], random.integers(0, 9, (4, 6)).T[::2]
    assert_same(embedding(indices, weight, arch=ARCH), weight[indices])


X, INDICES = np.zeros((2, 3), np.float16), np.zeros(4, np.int64)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda **k: permute(X, (0, 0), **k), r"dims is \(0, 0\), but must name each"),
        (lambda **k: permute(X, (0,), **k), "each of input's 2 axes once"),
        (lambda **k: permute(X, (0, 2), **k), "an axis in dims is 2; it must be -2 to 1"),
        (lambda **k: permute(X, 1, **k), "dims is 1; pass a sequence"),
        (lambda **k: permute(np.zeros((1,) * 9), range(9), **k), "input has 9 axes"),
        (lambda **k: transpose(X, 0, 1.0, **k), "dim1 is 1.0; pass an integer"),
        (lambda **k: transpose([[1]], **k), "input is a list"),
        (lambda **k: transpose(X.astype(complex), **k), "input is complex128, of 16 bytes"),
        (lambda **k: transpose(X, out=X, **k), r"out has the shape \(2, 3\), but needs \(3, 2\)"),
        (lambda **k: transpose(X, out=X.T.astype("i2"), **k), "input is fp16 and out is int16"),
        (lambda **k: transpose(X, out=np.broadcast_to(X.T, (3, 2)), **k), "out is read-only"),
        (lambda **k: embedding(X, X, **k), "input's dtype 'fp16' is not supported"),
        (lambda **k: embedding(INDICES, X[0], **k), r"weight has the shape \(3,\)"),
        (lambda **k: embedding(INDICES, X, 2, **k), "padding_idx is 2; it must be -2 to 1"),
        (lambda **k: embedding(INDICES, X, max_norm=1.0, **k), "no max_norm"),
        (lambda **k: embedding(INDICES, X, sparse=True, **k), "no sparse gradient"),
    ],
)
def test_bad_arguments_are_refused_by_name(call, message):
    with pytest.raises((rocke.ArgumentError, rocke.UnsupportedError), match=message):
        call(arch=ARCH)


def test_a_box_fits_its_room_and_its_vectors_are_whole():
    """The rules alone, for many more shapes than could be compiled."""
    random = np.random.default_rng(0)
    for _ in range(150):
        sizes = random.choice([1, 1, 2, 3, 4, 7, 8, 10, 48, 224], 8)
        places, dtype = random.permutation(8), random.choice(["int8", "int16", "int32", "int64"])
        fields = {f"d{n}": int(size) for n, size in enumerate(sizes)}
        order = int("".join(map(str, places)))
        facts = PermuteRequest(**fields, order=order, dtype=str(dtype)).facts()
        box = np.array([facts[f"box_d{n}"] for n in range(8)])
        assert ((box >= 1) & (box <= sizes)).all()
        assert box.prod() <= min(4096, 16384 // np.dtype(dtype).itemsize)
        for name, slowest_first in ("input", np.argsort(places)), ("out", np.arange(8)):
            lengths, extents = sizes[slowest_first], box[slowest_first]
            strides, run = np.cumprod([1, *lengths[:0:-1]])[::-1], facts[f"{name}_run"]
            indices = np.indices(extents).reshape(8, -1).T + (lengths - 1) // extents * extents
            vectors = (indices @ strides).reshape(-1, run)
            assert (vectors == vectors[:, :1] // run * run + np.arange(run)).all()
            is_inside = (indices < lengths).all(1).reshape(-1, run)
            assert (is_inside == is_inside[:, :1]).all()
