"""Random epilogues, on random problems and specs, against float64."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import rocke
from rocke_family_gemm import matmul

from .helpers import ACTIVATIONS, BF16, amid_nan, assert_fused, eighths

TYPES = st.sampled_from([np.float16, BF16, np.float32])
ALIGNED = st.fixed_dictionaries({"transposed": st.booleans(), "pad": st.sampled_from([0, 8])})
ANYWHERE = ALIGNED | st.fixed_dictionaries(
    {
        "transposed": st.booleans(),
        "pad": st.integers(0, 9),
        "skip": st.integers(0, 3),
        "steps": st.tuples(*[st.sampled_from([1, 1, 1, 2, -1])] * 2),
    }
)
BATCHES = st.sampled_from([(), (), (3,), (2, 2)])
SIZES = st.integers(1, 20).map(lambda n: 8 * n) | st.integers(0, 150)


def check(draw, m, columns, k, operands, others, **options):
    activation = draw(st.sampled_from(["gated_silu", *ACTIVATIONS, "gated_silu"]))
    batch, n = draw(BATCHES), columns * (2 if activation == "gated_silu" else 1)
    random = np.random.default_rng(m + n + k)

    def array(shape, dtype, places):
        view = amid_nan(shape, dtype, **draw(places))[1]
        view[...] = eighths(random, shape)
        return view

    def broadcast(shape):
        kept = [draw(st.sampled_from([size, size, 1])) for size in shape]
        return array(kept, draw(TYPES), others)

    a, b = array((*batch, m, k), BF16, operands), array((*batch, k, n), BF16, operands)
    buffer, out = amid_nan((*batch, m, columns), draw(TYPES), **draw(others))
    out[...] = eighths(random, out.shape)
    ways = {
        "bias": [array((1, n), draw(TYPES), others)[0], broadcast((*batch, m, n))],
        "residual": [out, broadcast(out.shape)],
        "output_scale": [-0.75, broadcast(out.shape)],
    }
    fused = {name: ways[name][at] for name in ways if (at := draw(st.integers(0, 2))) < 2}
    before = {name: np.array(value) for name, value in fused.items()}
    assert matmul(a, b, out=out, activation=activation, **fused, **options) is out
    assert_fused(out, a.astype(float) @ b.astype(float), activation=activation, **before)
    assert np.count_nonzero(~np.isnan(buffer.astype(np.float32))) == out.size


@pytest.mark.slow
@settings(max_examples=12)
@given(st.data(), SIZES, SIZES, SIZES | st.just(2048))
def test_any_epilogue_on_any_shape_and_strides(arch, data, m, columns, k):
    check(data.draw, m, columns, k, ANYWHERE, ANYWHERE, arch=arch)


@st.composite
def specs(draw, arch):
    target = rocke.get_target(arch)
    pipelines = ["mem", "compv3", "compv4", "producer" if target.tensor_copy else "pingpong"]
    pipeline = draw(st.sampled_from(pipelines[::-1]))
    waves = draw(st.sampled_from([(2, 4, 1), (2, 2, 2)]))
    spec = {"name": "random", "pipeline": pipeline, "tile_m": 32, "tile_n": 128, "tile_k": 64}
    spec |= dict(zip(("warp_m", "warp_n", "warp_k"), waves, strict=True))
    spec["tile_m"] *= 1 + (pipeline == "producer")
    spec["direct_to_lds"] = pipeline != "producer" and draw(st.booleans())
    spec["epilogue"] = draw(st.sampled_from(["default", "cshuffle"]))
    return spec | {"split_k": draw(st.sampled_from([1, 1, 3])), "persistent": draw(st.booleans())}


def check_a_spec(data, spec, arch, most, others):
    m, columns, k = (8 * data.draw(st.integers(1, most)) for _ in "mnk")
    try:
        check(data.draw, m, columns, k, ALIGNED, others, arch=arch, spec=spec)
    except rocke.SpecError as error:
        assume(not any(x in str(error) for x in ("LDS", "direct_to_lds", "no wave holds")))
        raise


@pytest.mark.slow
@settings(max_examples=10)
@given(st.data())
def test_any_epilogue_with_any_pipeline_and_store(arch, data):
    check_a_spec(data, data.draw(specs(arch)), arch, 20, ALIGNED)


@pytest.mark.parametrize("arch", ["sm90"])
@pytest.mark.parametrize(("rows", "columns"), [(128, 256), (128, 128), (64, 256)])
@settings(max_examples=5)
@given(st.data())
def test_any_epilogue_through_the_copy_engine(arch, rows, columns, data):
    spec = {"name": "random", "tile_m": rows, "tile_n": columns, "tile_k": 64, "stages": 3}
    spec |= {"warp_m": rows // 16, "warp_n": 1, "pipeline": "producer", "epilogue": "engine"}
    by_rows = st.just({"transposed": False, "pad": 8})
    check_a_spec(data, {**spec, "persistent": True}, arch, 100, by_rows)
