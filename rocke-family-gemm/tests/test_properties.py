"""Random problems and random specs against float64. The reference here is not the family's."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import rocke
from rocke_family_gemm import GemmRequest, matmul, validate_spec

from .helpers import BF16, amid_nan

INPUTS = st.sampled_from([np.float16, BF16])
OUTPUTS = st.sampled_from([np.float16, BF16, np.float32])
PLAIN = st.fixed_dictionaries({"transposed": st.booleans(), "pad": st.sampled_from([0, 8, 2])})
ODD = st.fixed_dictionaries(
    {
        "transposed": st.booleans(),
        "pad": st.integers(0, 9),
        "skip": st.integers(0, 3),
        "steps": st.tuples(*[st.sampled_from([1, 1, 1, 2, -1])] * 2),
    }
)


def check(batch, m, n, k, dtype, out_dtype, places, **options):
    """Small integers make every sum exact, so the result must be right to the last bit."""
    shapes = (*batch, m, k), (*batch, k, n), (*batch, m, n)
    (_, a), (_, b), (buffer, out) = (
        amid_nan(shape, type, **place)
        for shape, type, place in zip(shapes, (dtype, dtype, out_dtype), places, strict=True)
    )
    random = np.random.default_rng(m + n + k)
    a[...], b[...] = (random.integers(-9, 10, x.shape) for x in (a, b))
    assert matmul(a, b, out=out, **options) is out
    exact = a.astype(np.float64) @ b.astype(np.float64)
    np.testing.assert_array_equal(
        out.astype(np.float64), exact.astype(out_dtype).astype(np.float64)
    )
    assert np.count_nonzero(~np.isnan(buffer.astype(np.float32))) == out.size


SIZES = (
    st.sampled_from([0, 1, 8, 64, 128])
    | st.integers(1, 150)
    | st.integers(1, 40).map(lambda n: 8 * n)
)
BATCHES = st.sampled_from([(), (), (3,), (2, 2)])


@pytest.mark.slow
@settings(max_examples=50)
@given(BATCHES, SIZES, SIZES, SIZES, INPUTS, OUTPUTS, st.tuples(*[PLAIN | ODD] * 3))
def test_any_shape_strides_and_types(arch, batch, m, n, k, dtype, out_dtype, places):
    check(batch, m, n, k, dtype, out_dtype, places, arch=arch)


def atom_shapes(arch):
    atoms = rocke.get_target(arch).mma_atoms
    return st.sampled_from([atom.shape for atom in atoms if atom.dtype.bits == 16])


@st.composite
def specs(draw, arch):
    m, n, k = draw(atom_shapes(arch))
    spec = {"name": "random", "warp_tile_m": m, "warp_tile_k": k}
    for axis, atom, waves in ("m", m, [1, 2, 4]), ("n", n, [1, 2]), ("k", k, [1, 1, 2]):
        spec[f"warp_{axis}"] = draw(st.sampled_from(waves))
        spec[f"tile_{axis}"] = spec[f"warp_{axis}"] * atom * draw(st.sampled_from([1, 2, 3]))
    for flag in ("direct_to_lds", "lds_swizzle", "chiplet_swizzle", "persistent"):
        spec[flag] = draw(st.booleans())
    spec["direct_to_lds"] &= bool(rocke.get_target(arch).copy_atoms)
    spec["pipeline"] = draw(st.sampled_from(["mem", "compv3", "compv4"]))
    if spec["pipeline"] == "compv4" and spec["direct_to_lds"]:
        spec["stages"] = draw(st.integers(2, 4))
    spec["epilogue"] = draw(st.sampled_from(["default", "cshuffle"]))
    spec["split_k"] = draw(st.sampled_from([1, 1, 2, 3]))
    return spec


@pytest.mark.slow
@settings(max_examples=60)
@given(st.data(), BATCHES, st.tuples(*[st.integers(1, 140)] * 3), INPUTS, OUTPUTS)
def test_any_spec_that_is_accepted_is_right(arch, data, batch, halves, dtype, out_dtype):
    spec = data.draw(specs(arch))
    try:
        validate_spec({**spec, "dtype_c": out_dtype}, arch)
    except rocke.SpecError as error:
        assume("LDS budget" not in str(error))
        raise
    places = data.draw(st.tuples(*[PLAIN if spec["direct_to_lds"] else PLAIN | ODD] * 3))
    m, n, k = (size * 2 for size in halves)
    check(batch, m, n, k, dtype, out_dtype, places, arch=arch, spec=spec)


@st.composite
def pingpong_specs(draw, arch):
    m, n, k = draw(atom_shapes(arch))
    spec = {"name": "random", "pipeline": "pingpong", "warp_tile_m": m, "warp_tile_k": k}
    waves = draw(st.sampled_from([(2, 4, 1), (4, 2, 1), (8, 1, 1), (1, 4, 2), (2, 1, 4)]))
    for axis, atom, count in zip("mnk", (m, n, k), waves, strict=True):
        spec[f"warp_{axis}"] = count
        repeats = [n for n in (1, 1, 2, 3) if count * atom * n <= 512]
        spec[f"tile_{axis}"] = count * atom * draw(st.sampled_from(repeats))
    for flag in ("direct_to_lds", "lds_swizzle", "chiplet_swizzle", "persistent"):
        spec[flag] = draw(st.booleans())
    spec["direct_to_lds"] &= bool(rocke.get_target(arch).copy_atoms)
    if spec["direct_to_lds"]:
        spec["stages"] = draw(st.integers(3, 8))
    spec["epilogue"] = draw(st.sampled_from(["default", "cshuffle"]))
    spec["split_k"] = draw(st.sampled_from([1, 1, 3]))
    return spec


def check_a_pingpong_spec(arch, data):
    """With steps enough for no lap of the main loop, and for several with any number left."""
    spec, out_dtype = data.draw(pingpong_specs(arch)), data.draw(OUTPUTS)
    try:
        stages = validate_spec({**spec, "dtype_c": out_dtype}, arch).stages
    except rocke.SpecError as error:
        assume("LDS budget" not in str(error) and "stages span" not in str(error))
        raise
    places = data.draw(st.tuples(*[PLAIN if spec["direct_to_lds"] else PLAIN | ODD] * 3))
    m, n = (2 * data.draw(st.integers(1, 70)) for _ in "mn")
    dtype, short = data.draw(INPUTS), data.draw(st.sampled_from([0, 2, 8]))
    for steps in data.draw(st.integers(1, stages)), data.draw(st.integers(2 * stages, 4 * stages)):
        k = steps * spec["tile_k"] * spec["split_k"] - short
        check((), m, n, k, dtype, out_dtype, places, arch=arch, spec=spec)


@pytest.mark.slow
@settings(max_examples=3)
@given(st.data())
def test_any_pingpong_that_is_accepted_is_right(amd, data):
    check_a_pingpong_spec(amd, data)


@pytest.mark.slow
@settings(max_examples=40)
@given(st.data())
def test_many_more_pingpongs_are_right(amd, data):
    check_a_pingpong_spec(amd, data)


def test_the_large_kernel_is_right_for_every_number_of_steps(amd):
    request, places = GemmRequest(4096, 4096, 4096, arch=amd), [{"transposed": False, "pad": 0}] * 3
    spec = {**rocke.dispatch(request).spec.to_dict(), "layout": "RRR"}
    assert spec["pipeline"] == "pingpong"
    for steps in range(1, 3 * spec["stages"] + 2):
        k = steps * spec["tile_k"] - 8
        check((), 200, 256, k, np.float16, np.float16, places, arch=amd, spec=spec)


def test_pingpong_is_refused_where_waves_must_meet_at_one_barrier():
    spec = {"name": "x", "tile_m": 128, "tile_n": 128, "tile_k": 32, "warp_m": 2, "warp_n": 4}
    with pytest.raises(rocke.SpecError, match="waves of sm90 must all meet at the same barrier"):
        validate_spec({**spec, "pipeline": "pingpong"}, "sm90")


PRODUCERS = st.fixed_dictionaries(
    {
        "name": st.just("random"),
        "pipeline": st.just("producer"),
        **dict.fromkeys(("tile_m", "tile_n"), st.sampled_from([64, 128, 192, 256])),
        "tile_k": st.sampled_from([64, 64, 128]),
        "warp_m": st.sampled_from([1, 2, 4, 4, 8]),
        **dict.fromkeys(("warp_n", "warp_k"), st.sampled_from([1, 1, 2])),
        "stages": st.integers(2, 4),
        "epilogue": st.sampled_from(["default", "cshuffle"]),
        "split_k": st.sampled_from([1, 1, 3]),
        **dict.fromkeys(("persistent", "chiplet_swizzle"), st.booleans()),
    }
)
ALIGNED = st.fixed_dictionaries({"transposed": st.booleans(), "pad": st.sampled_from([0, 8])})


@pytest.mark.parametrize("arch", ["sm90"])
@settings(max_examples=60)
@given(
    PRODUCERS,
    BATCHES,
    st.tuples(*[st.integers(1, 90)] * 3),
    OUTPUTS,
    st.tuples(ALIGNED, ALIGNED, PLAIN),
)
def test_any_producer_that_is_accepted_is_right(arch, spec, batch, eighths, out_dtype, places):
    try:
        validate_spec({**spec, "dtype_c": "fp32"}, arch)
    except rocke.SpecError:
        assume(False)
    check(batch, *(8 * size for size in eighths), BF16, out_dtype, places, arch=arch, spec=spec)


@pytest.mark.parametrize("arch", ["sm90"])
@pytest.mark.parametrize(
    ("rows", "columns", "stages"), [(128, 320, 3), (128, 256, 4), (128, 192, 4), (256, 128, 4)]
)
@settings(max_examples=5)
@given(BATCHES, st.integers(1, 3000), st.integers(1, 400), OUTPUTS, st.booleans())
def test_the_engine_stores_nothing_past_the_edges(
    arch, rows, columns, stages, batch, m, eighths, out_dtype, transposed
):
    spec = {"name": "random", "tile_m": rows, "tile_n": columns, "tile_k": 64, "stages": stages}
    spec |= {"warp_m": 8, "warp_n": 1, "pipeline": "producer", "epilogue": "engine"}
    places = [{"transposed": each, "pad": 8} for each in (False, transposed, False)]
    options = {"arch": arch, "spec": {**spec, "persistent": True}}
    check(batch, m, 8 * eighths, 136, BF16, out_dtype, places, **options)


@pytest.mark.sample(1)
@pytest.mark.parametrize("layout", ["RC", "CR"])
def test_a_problem_that_works_for_one_m_works_for_every_m(arch, layout):
    places = [{"transposed": order == "C", "pad": 0} for order in (*layout, "R")]
    for m in (*range(19), 63, 64, 65, 129, 257):
        check((), m, 72, 136, BF16, np.float32, places, arch=arch)
