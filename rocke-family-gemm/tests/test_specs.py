"""Specs on gfx950: how they are written, which are legal, and that those compile."""

import pytest

import rocke
from rocke.ir import parse, serialize, verify
from rocke_family_gemm import UniversalGemmSpec, build_universal_gemm, validate_spec

pytestmark = pytest.mark.no_device


def spec(tile=(64, 64, 32), warps=(2, 2), atom=(None,) * 3, **fields):
    names = ("tile_m", "tile_n", "tile_k", "warp_m", "warp_n", *(f"warp_tile_{x}" for x in "mnk"))
    return {"name": "test", **dict(zip(names, (*tile, *warps, *atom), strict=True)), **fields}


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    "fields",
    [
        spec((128, 128, 32), (2, 2), (16, 16, 16), pipeline="compv3"),
        spec((128, 256, 64), (4, 1), (16, 16, 32), pipeline="mem"),
        spec((64, 64, 64), (1, 1), (16, 16, 16), epilogue="cshuffle", chiplet_swizzle=True),
        spec((256, 128, 32), (2, 4), (32, 32, 8), pipeline="compv4", dtype_a="bf16"),
        spec(
            (256, 256, 64),
            (4, 4),
            (32, 32, 16),
            pipeline="compv4",
            direct_to_lds=True,
            batched=True,
        ),
    ],
)
def test_a_legal_spec_verifies_survives_the_text_form_and_compiles(fields):
    kernel = build_universal_gemm(UniversalGemmSpec(**fields), "gfx950")
    restored = parse(serialize(kernel))
    assert verify(restored, rocke.get_target("gfx950").op_table) == []
    lowered = [rocke.lower_kernel_to_llvm(k, arch="gfx950") for k in (kernel, restored)]
    assert lowered[0] == lowered[1]
    compiled = rocke.compile_kernel(restored, "gfx950")
    assert compiled.resources.lds_bytes == kernel.shared_bytes
    assert (
        "v_mfma_f32_{warp_tile_m}x{warp_tile_n}x{warp_tile_k}_".format(**fields)
        in compiled.assembly()
    )


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (
            spec((256, 128, 128), (4, 2), (32, 32, 16), pipeline="compv4"),
            "LDS budget 196608 > 163840 cap on gfx950",
        ),
        (
            spec((192, 192, 32), (2, 2), (32, 32, 32), pipeline="compv4", epilogue="cshuffle"),
            "unsupported fp16 warp_tile (32,32,32) on gfx950",
        ),
        (spec((256, 256, 32), epilogue="cshuffle", dtype_c="fp32"), "LDS budget 262144"),
        (spec((72, 64, 32)), "use a multiple of 32"),
        (spec((96, 64, 32), (3, 2)), "3 waves along m is not a power of two"),
        (spec((128, 128, 32), (8, 4)), "2048 threads > 1024"),
        (spec((256, 256, 32), (1, 1)), "1024 accumulators a thread > 256"),
        (spec((0, 64, 32)), "tile_m is 0; it must be 1 to 512"),
        (spec((64.0, 64, 32)), "tile_m is 64.0; pass an integer"),
        (spec(pipeline="compv5"), "choose from mem, compv3, compv4"),
        (spec(pipeline="pingpong"), "needs 8 waves, two on each SIMD, not 4"),
        (spec(pipeline="pingpong", direct_to_lds=True, stages=2), "3 or more with direct copies"),
        (spec((32, 64, 512), (2, 4), pipeline="pingpong"), "span 1024 of K > 512 cap"),
        (spec(pipeline="compv4", stages=3), "a third needs direct copies"),
        (spec(stages=2), "compv3 cannot have 2 stages"),
        (spec(persistent="no"), "pass True or False"),
        (spec(dtype_a="fp16", dtype_b="bf16"), "use one for both"),
        (spec(dtype_acc="fp16"), "dtype_acc 'fp16' is not supported"),
        (spec(dtype_c="fp32", vector_c=8), "vector_c 8 > 4"),
        (spec(wave_size=32), "gfx950 has 64"),
        (spec(block_size=128), "these warps make 256"),
        (spec(direct_to_lds=True, vector_b=1), "no direct_to_lds copy for B"),
        (spec(direct_to_lds=True, wide=True), "negative or huge strides"),
        (spec(tile_mm=4), "did you mean 'tile_m'"),
        (spec(trait={"tile_m": 32}), "tile_m is given as both 64 and 32"),
        (spec(trait=[]), "pass a mapping"),
        ({"name": "x", "tile_m": 64}, "lacks tile_n, tile_k, warp_m, warp_n"),
        ("large", "a spec is a UniversalGemmSpec or a mapping"),
    ],
)
def test_an_illegal_spec_is_refused_with_the_reason(fields, message):
    with pytest.raises(rocke.SpecError) as caught:
        validate_spec(fields, "gfx950")
    assert message in str(caught.value)


def test_nested_fields_mean_the_same_as_flat_ones():
    tile = {key: value for key, value in spec().items() if key != "name"}
    nested = UniversalGemmSpec(
        name="test", tile=tile, trait={"pipeline": "CompV4"}, data={"dtype_a": "bfloat16"}
    )
    assert nested == UniversalGemmSpec(**spec(pipeline="compv4", dtype_a="bf16"))
    assert UniversalGemmSpec.from_dict(nested.to_dict()) == nested


def test_open_fields_are_filled_in_once_and_for_all():
    filled = validate_spec(spec(), "gfx950")
    assert (filled.dtype_c, filled.warp_tile_k, filled.block_size) == ("fp16", 32, 256)
    assert validate_spec(filled, "gfx950") == filled


def test_a_name_stays_text():
    kernel = build_universal_gemm(spec(name='9 "x"() {\n}é'), "gfx950")
    assert rocke.compile_kernel(kernel, "gfx950").name.startswith("_9__x________")


PRODUCER = spec((128, 128, 64), (8, 1), pipeline="producer", stages=4)


@pytest.mark.parametrize(
    ("arch", "fields", "epilogue"),
    [
        ("sm90", PRODUCER, "engine"),
        ("sm90", PRODUCER | {"vector_c": 1}, "cshuffle"),
        ("sm90", PRODUCER | {"vector_c": 1, "stages": 7}, "default"),  # No room is left.
        ("sm90", PRODUCER | {"split_k": 2}, "default"),  # Four lanes of fp32 pairs fill a sector.
        ("sm90", PRODUCER | {"epilogue": "default"}, "default"),
        ("gfx950", spec(atom=(16, 16, 32)), "default"),
        ("gfx950", spec(atom=(32, 32, 16)), "cshuffle"),
    ],
)
def test_the_pipeline_chooses_how_c_is_stored_unless_the_spec_says(arch, fields, epilogue):
    pytest.importorskip(f"rocke_arch_{arch}")
    assert validate_spec(UniversalGemmSpec(**fields), arch).epilogue == epilogue
