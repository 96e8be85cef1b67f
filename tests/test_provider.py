"""The example provider: a C++ program that serves a bundle on the emulator's HIP library."""

import os
import shutil
import subprocess

import pytest

import rocke
import rocke_emulator
from engine_build import ROOT, build, environment, run
from rocke_backend_amdgpu._discovery import find_library
from rocke_family_attention import AttentionRequest
from rocke_family_gemm import GemmRequest

EXAMPLE = ROOT / "examples" / "provider"
ARCHIVE = os.environ.get("ROCKE_TEST_ARCHIVE")


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """ROCKE_TEST_ARCHIVE may name a `librocke_core.a` of these sources, to save building one."""
    option = f"-DROCKE_LIB={ARCHIVE}" if ARCHIVE else "-DCMAKE_UNITY_BUILD=ON"
    return build(EXAMPLE, tmp_path_factory.mktemp("provider"), option)


def bundle_for(folder, arch, **options):
    sizes = {"batch": 2, "nhead_q": 32, "nhead_k": 8, "hdim_q": 128, "seqlen_q": 1, "seqlen_k": 640}
    paged = {"page_size": 16, "inputs": "block_table,cu_seqlens_q,seqused_k", "dtype": "bf16"}
    gemm = GemmRequest(24, 200, 2048, "bf16", arch=arch)
    return rocke.build_bundle(
        folder, [gemm, AttentionRequest(**sizes, **paged, arch=arch)], **options
    )


def serve(provider, *arguments, **variables):
    """With no Python to be found."""
    variables |= {"ROCKE_HIP_LIB": str(rocke_emulator.library_path()), "ROCKE_EMULATOR_CHECK": "1"}
    result = subprocess.run([provider, *arguments], env=variables, capture_output=True, text=True)
    return result.returncode, sorted(result.stdout.splitlines()), result.stderr


def rightly(bundle):
    return 0, sorted(f"right: {name}" for name in bundle.kernel_ids), ""


@pytest.mark.slow
def test_it_runs_prebuilt_code_objects_from_a_bundle_that_was_moved(built, tmp_path):
    for device, arch in enumerate(["gfx942", "gfx950"]):
        bundle = bundle_for(tmp_path / "made", arch)
        moved = shutil.move(tmp_path / "made", tmp_path / arch)
        assert serve(built / "provider", moved, "--device", str(device)) == rightly(bundle)
    assert "it is for gfx950, not for 'gfx942" in serve(built / "provider", moved)[2]
    linked = run("ldd", built / "provider", rocke_emulator.library_path())
    assert "libpython" not in linked

    # The same, from an archive that is named.
    archive = ARCHIVE or next(built.rglob("librocke_core.a"))
    other = build(EXAMPLE, tmp_path / "other", f"-DROCKE_LIB={archive}")
    assert not list(other.rglob("*.a"))
    assert serve(other / "provider", moved, "--device", "1") == rightly(bundle)
    failure = serve(other / "provider", moved, "--device", "1", "--compile", ROCKE_COMGR_LIB="./no")
    assert "ROCKE_COMGR_LIB names a library that does not load" in failure[2]


@pytest.mark.slow
def test_it_lowers_and_compiles_through_comgr(request, tmp_path):
    try:
        find_library("amd_comgr", "ROCKE_COMGR_LIB")
    except rocke.UnsupportedError as error:
        pytest.skip(str(error))
    provider = request.getfixturevalue("built") / "provider"
    variables = {name: value for name, value in os.environ.items() if name.startswith("ROC")}
    for name, options in {"with": ["--compile"], "without": []}.items():
        bundle = bundle_for(tmp_path / name, "gfx942", binaries=name == "with")
        assert serve(provider, tmp_path / name, *options, **variables) == rightly(bundle)


def test_an_archive_that_is_missing_fails_at_once(tmp_path):
    command = ["cmake", "-S", EXAMPLE, "-B", "build", "-DROCKE_LIB=absent.a"]
    result = subprocess.run(
        command, cwd=tmp_path, env=environment(), capture_output=True, text=True
    )
    assert result.returncode
    assert "absent.a, and there is no such file" in " ".join(result.stderr.split())
