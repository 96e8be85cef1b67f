"""General compute code from clang gives the answers of the host's processor, or of NumPy."""

import ctypes
import itertools

import numpy as np
import pytest

import rocke_emulator
from rocke_emulator import TARGETS

from .toolchain import compile_for_gpu, compile_for_host

ARITHMETIC_TYPES = {
    **{f"{sign}{8 * size}": (f"{sign}{size}", 1) for sign in "ui" for size in (1, 2, 4, 8)},
    **{f"f{8 * size}": (f"f{size}", 1) for size in (2, 4, 8)},
    "u8x4": ("u1", 4),
    "u16x2": ("u2", 2),
    "i16x2": ("i2", 2),
    "f16x2": ("f2", 2),
    "f32x2": ("f4", 2),
}
CASES, MOST_RESULTS = 2048, 96


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    path = tmp_path_factory.mktemp("host") / "arithmetic.so"
    path.write_bytes(compile_for_host("arithmetic.cpp"))
    return ctypes.CDLL(str(path))


def operands(dtype, count, rng):
    """Three rows: every triple of some edge values, then random bits, then ordinary numbers."""
    values = np.frombuffer(rng.bytes(3 * count * dtype.itemsize), dtype).reshape(3, count).copy()
    if dtype.kind == "f":
        info = np.finfo(dtype)
        values[np.isnan(values)] = np.nan  # C++ does not say what a signalling NaN does.
        edges = [0, -0.0, 1, -2.5, np.inf, np.nan, info.max, info.tiny, -info.smallest_subnormal]
        values[:, -300:] = rng.normal(0, 20, (3, 300))
    else:
        info = np.iinfo(dtype)
        edges = [0, 1, 2, 100, info.max, info.max - 1, info.max // 2 + 1, info.min, ~dtype.type(0)]
        values[:, -300:] >>= rng.integers(0, info.bits, (3, 300)).astype(dtype)
    triples = np.array(list(itertools.product(np.array(edges, dtype), repeat=3))).T
    values[:, : triples.shape[1]] = triples
    return values


@pytest.mark.sample(2)
@pytest.mark.parametrize("name", ARITHMETIC_TYPES)
@pytest.mark.parametrize("arch", TARGETS)
@pytest.mark.parametrize(("form", "lanes"), [("lanes", 64), ("uniform", 1)])
def test_arithmetic_has_the_bits_of_the_hosts(arch, name, form, lanes, host, rng):
    assert_as_on_the_host((arch, "-O2"), name, form, lanes, host, rng)


@pytest.mark.slow
@pytest.mark.parametrize("name", ARITHMETIC_TYPES)
@pytest.mark.parametrize(
    ("arch", "level", "halves"),
    [
        ("gfx1151", "-O2", "-real-true16"),
        ("gfx1201", "-O2", "+real-true16"),
        ("gfx1250", "-O2", "+real-true16"),
        ("gfx1151", "-O0", "+real-true16"),
        ("gfx1250", "-O0", "-real-true16"),
    ],
)
def test_arithmetic_agrees_with_and_without_register_halves(arch, level, halves, name, host, rng):
    build = (arch, level, "-Xclang", "-target-feature", "-Xclang", halves)
    assert_as_on_the_host(build, name, "lanes", 64, host, rng)


def assert_as_on_the_host(build, name, form, lanes, host, rng):
    code, width = ARITHMETIC_TYPES[name]
    inputs = operands(np.dtype(code), CASES * width, rng)
    expected, got = np.zeros((2, MOST_RESULTS, CASES * width), code)
    pointers = (ctypes.c_void_p(array.ctypes.data) for array in (inputs, expected))
    getattr(host, f"host_{name}")(*pointers, CASES)
    binary = compile_for_gpu("arithmetic.cpp", *build)
    arguments = [inputs, got, np.uint32(CASES)]
    # clang 22 emits the encoding of packed f32 that gfx950 miscomputes and the checker reports.
    check = (build[0], name) != ("gfx950", "f32x2")
    kernel = f"{form}_{name}"
    rocke_emulator.run(binary, (CASES // lanes,), (lanes,), arguments, kernel, check=check)

    bits = f"u{got.itemsize}"
    wrong = (got.view(bits) != expected.view(bits)) & ~(np.isnan(got) & np.isnan(expected))
    first_of_each = {row: wrong[row].argmax() for row in np.flatnonzero(wrong.any(1))}
    assert expected.any()
    assert not [
        f"result {row} of {inputs[:, at]} is {got[row, at]}, not {expected[row, at]}"
        for row, at in first_of_each.items()
    ]


BUILDS = {
    "gfx942": ("gfx942", "-O2"),
    "gfx950": ("gfx950", "-O2", "-mllvm", "-amdgpu-atomic-optimizer-strategy=DPP"),
    "unoptimised": ("gfx942", "-O0"),
    "preloaded": ("gfx950", "-O2", "-mllvm", "-amdgpu-kernarg-preload-count=8"),
    "version-4": ("gfx942", "-O2", "-mcode-object-version=4"),
    "gfx1151": ("gfx1151", "-O2", "-mllvm", "-amdgpu-atomic-optimizer-strategy=DPP"),
    "gfx1201": ("gfx1201", "-O2"),
    "gfx1250": ("gfx1250", "-O2", "-mllvm", "-amdgpu-kernarg-preload-count=8"),
    "gfx1151-unoptimised": ("gfx1151", "-O0"),
    "gfx1250-unoptimised": ("gfx1250", "-O0"),
}


@pytest.fixture(params=BUILDS)
def launch(request):
    binary = compile_for_gpu("programs.cpp", *BUILDS[request.param])
    return lambda name, grid, block, *args: rocke_emulator.run(binary, grid, block, args, name)


@pytest.mark.sample(1)
def test_lanes_leave_a_loop_at_different_times(launch):
    def steps(n):
        return 0 if n == 1 else 1 + steps(3 * n + 1 if n % 2 else n // 2)

    starts, counts = np.arange(1, 201, dtype=np.uint32), np.zeros(200, np.uint32)
    launch("collatz", (2,), (100,), starts, counts)
    assert counts.tolist() == [steps(n) for n in range(1, 201)]


@pytest.mark.sample(1)
def test_functions_recurse_on_the_stack(launch):
    values = np.arange(10, dtype=np.int32)
    launch("recurse", (1,), (10,), values)
    assert values.tolist() == [0, 1, 1, 2, 3, 5, 8, 13, 21, 34]


def test_each_lane_has_its_own_private_array(launch, rng):
    rows = rng.integers(-999, 999, (70, 40), np.int16)
    expected = np.sort(rows)
    launch("sort_rows", (1,), (70,), rows)
    np.testing.assert_array_equal(rows, expected)


def test_registers_can_be_indexed(launch, rng):
    rows, out = rng.random((2, 32, 64), np.float32)
    launch("index_registers", (1,), (64,), rows, out, np.int32(21))
    rows[21] = 2 * rows[22]
    np.testing.assert_array_equal(out, rows)


def test_constants_are_loaded_and_relocated(launch):
    out = np.zeros(16, np.int32)
    launch("look_up", (1,), (16,), out)
    assert out.tolist() == [2, 3, 5, 7, 11, 13, 17, 19, *(n * n for n in range(8))]


def test_work_items_know_their_place_on_three_axes(launch):
    out = np.zeros((2 * 7, 3 * 3, 2 * 5), np.uint32)
    launch("coordinates", (2, 3, 2), (5, 3, 7), out)
    z, y, x = np.indices(out.shape)
    np.testing.assert_array_equal(out, z << 16 | y << 8 | x)


def test_atomics_of_all_workgroups_add_up(launch, rng):
    data = rng.integers(0, 200, 40 * 256, np.uint8)
    counts, highest, total = np.zeros(256, np.uint32), np.int64([-5000]), np.zeros(1)
    launch("histogram", (40,), (256,), data, counts, highest, total)
    np.testing.assert_array_equal(counts, np.bincount(data, minlength=256))
    assert (highest[0], total[0]) == (int(data.max()) - 1000, data.sum())


def test_a_compare_and_swap_loop_in_the_lds_is_no_race(launch, rng):
    data, counts = rng.integers(0, 20, 256, np.uint8), np.zeros(256, np.uint16)
    launch("count_in_halves", (1,), (256,), data, counts)
    np.testing.assert_array_equal(counts, np.bincount(data, minlength=256))


def test_scalar_registers_can_be_indexed(launch):
    values, out = np.arange(32, dtype=np.uint32), np.zeros(32, np.uint32)
    launch("index_scalars", (1,), (1,), values, out, np.int32(21))
    assert out.tolist() == [67 if n == 21 else 3 * n for n in range(32)]


def test_a_flat_address_reaches_every_kind_of_memory(launch):
    values = np.arange(64, dtype=np.int32)
    launch("generic_pointers", (1,), (64,), values)
    assert values.tolist() == [lane + 1 + (1000, 2000, 0)[lane % 3] for lane in range(64)]


def test_waves_share_neighbouring_halves_of_an_lds_dword(launch, rng):
    tile, out = rng.integers(0, 60000, (2, 32, 32), np.uint16)
    launch("transpose", (1,), (256,), tile, out)
    np.testing.assert_array_equal(out, tile.T)


def test_a_workgroup_can_wait_for_a_later_one(launch):
    flags = np.uint32([0] * 9 + [1])
    launch("relay", (9,), (1,), flags)
    assert flags.tolist() == list(range(10, 0, -1))


def test_a_scan_across_the_wave_gives_each_lane_its_own_range(launch, rng):
    sizes = rng.integers(1, 99, 64, np.uint32)
    starts, end = np.zeros(64, np.uint32), np.zeros(1, np.uint32)
    launch("reserve", (1,), (64,), sizes, starts, end)
    active = np.arange(64) % 5 != 0
    assert [*starts[active], end[0]] == [0, *sizes[active].cumsum()]
