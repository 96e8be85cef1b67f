"""The first commands on a machine with an AMD card, whose driver and libraries are stand-ins."""

import json
import pathlib

import pytest

import rocke
from rocke._cli import _selftest
from rocke.testing import Outcome
from stub_rocm import run_in, stub_comgr, stub_hip
from test_commands import command

COMMAND = """
import contextlib, pathlib, sys
from click.testing import CliRunner
from rocke._cli.main import main
with contextlib.suppress(ImportError):
    from rocke_backend_amdgpu import _kfd
    _kfd._NODES, _kfd._DEVICE = pathlib.Path("nodes"), pathlib.Path("kfd")
result = CliRunner().invoke(main, sys.argv[1:], catch_exceptions=False)
print(result.exit_code, result.output)
"""
SELFTEST = ("selftest", "--only", "gemm/shape-1x1x1")
NO_DEVICE = "(int*) { return 100; }"


def show_gpus(folder, *versions):
    """As the kernel driver does: a CPU, and then the GPUs."""
    for node, version in enumerate((0, *versions)):
        (place := folder / "nodes" / str(node)).mkdir(parents=True)
        (place / "properties").write_text(
            f"cpu_cores_count {0 if version else 96}\nsimd_count {1216 if version else 0}\n"
            f"gfx_target_version {version}\nvendor_id 4098\n"
        )


@pytest.fixture(scope="module")
def closed_hip(tmp_path_factory):
    if pathlib.Path("/proc/driver/nvidia").exists():
        pytest.skip("needs a machine with no other GPU")
    return stub_hip(tmp_path_factory.mktemp("hip") / "hip.so", hipGetDeviceCount=NO_DEVICE)


def test_the_embedded_llvm_compiles_unless_comgr_is_chosen(tmp_path):
    program = """
import os, sys, rocke
from rocke._compile._compiler import find_toolchain
def compiler(arch, name=None):
    return find_toolchain(rocke.get_target(arch), name).identity.split()[0]
print(compiler("gfx950"), compiler("gfx950", "comgr"))
os.environ["ROCKE_COMGR_LIB"] = sys.argv[1]
print(compiler("gfx950"), compiler("gfx950", "llvmlite"), compiler("gfx942"))
"""
    comgr = stub_comgr(tmp_path / "lib" / "libamd_comgr.so")  # It knows only gfx950.
    output = run_in(tmp_path, program, comgr, ROCM_PATH=tmp_path)
    assert output == "llvmlite comgr\ncomgr llvmlite llvmlite\n"


@pytest.mark.slow
def test_a_comgr_that_knows_gfx1250_only_in_part_is_refused_in_python_and_in_c(tmp_path):
    program = """
import rocke
from rocke._compile._compiler import find_toolchain
from rocke_engine._engine import native
from rocke_family_gemm import GemmRequest
target = rocke.get_target("gfx1250")
print(find_toolchain(target).identity)
rocke.build_bundle("bundle", [GemmRequest(8, 8, 8, arch="gfx1250")], binaries=False)
selection = native().Bundle("bundle", "gfx1250", 2).select("gemm", {"M": 8, "N": 8, "K": 8})
arrays = {"a": 1 << 20, "b": 2 << 20, "c": 3 << 20}
for attempt in (lambda: find_toolchain(target, "comgr"), lambda: selection.launch(arrays, 0, 0)):
    try:
        attempt()
    except Exception as error:
        print(error)
"""
    isa_name = '(word, const char** name) { *name = "amdgcn-amd-amdhsa--gfx1250"; return 0; }'
    arch_name = '(char* properties) { strcpy(properties + 1160, "gfx1250"); return 0; }'
    comgr = stub_comgr(tmp_path / "comgr.so", get_isa_name=isa_name)
    hip = stub_hip(tmp_path / "hip.so", hipGetDevicePropertiesR0600=arch_name)
    output = run_in(tmp_path, program, ROCKE_COMGR_LIB=comgr, ROCKE_HIP_LIB=hip)
    assert output.startswith("llvmlite")
    assert output.count("has LLVM 22, and gfx1250 needs AMD's 23; install a newer ROCm") == 2


@pytest.mark.slow
def test_selftest_fails_and_says_why_if_the_driver_shows_a_gpu_that_does_not_open(
    tmp_path, closed_hip
):
    show_gpus(tmp_path, 90402, 90402, 90010)
    output = run_in(tmp_path, COMMAND, *SELFTEST, ROCKE_HIP_LIB=closed_hip)
    assert output.startswith("1 ") and "passed" not in output
    assert "shows gfx942 (no access to kfd), gfx90a (no access to kfd), but hip opens" in output
    assert f"{closed_hip} finds no AMD GPU" in output
    (tmp_path / "kfd").touch()
    assert "shows gfx942, gfx90a, but" in run_in(
        tmp_path, COMMAND, "doctor", ROCKE_HIP_LIB=closed_hip
    )
    output = run_in(tmp_path, COMMAND, *SELFTEST, "--emulate", ROCKE_HIP_LIB=closed_hip)
    assert output.startswith("0 ") and "1 passed" in output


@pytest.mark.slow
def test_selftest_emulates_if_the_driver_shows_only_a_cpu(tmp_path, closed_hip):
    show_gpus(tmp_path)
    assert run_in(tmp_path, COMMAND, *SELFTEST, ROCKE_HIP_LIB=closed_hip).startswith("0 ")
    assert json.loads((tmp_path / "rocke-selftest.json").read_text())["emulated"]


@pytest.mark.usefixtures("closed_hip")
def test_selftest_fails_on_a_gpu_that_no_arch_runs(tmp_path):
    arch_name = '(char* properties) { strcpy(properties + 1160, "gfx90a:xnack-"); return 0; }'
    hip = stub_hip(tmp_path / "hip.so", hipGetDevicePropertiesR0600=arch_name)
    output = run_in(tmp_path, COMMAND, *SELFTEST, ROCKE_HIP_LIB=hip)
    assert output.startswith("1 ") and "no installed arch runs  (gfx90a:xnack-)" in output


@pytest.mark.sample(1)
@pytest.mark.parametrize("line", ["bench gemm", "tune shapes.csv", "tune shapes.csv --arch gfx950"])
def test_timing_imports_its_tensor_library_before_it_starts_hip(tmp_path, line):
    starting = '(int* count) { save("started", "", 0); *count = 1; return 0; }'
    hip = stub_hip(tmp_path / "hip.so", hipGetDeviceCount=starting)
    (tmp_path / "shapes.csv").write_text("family,M,N,K\ngemm,8,8,8\n")
    (tmp_path / "torch.py").write_text(
        "import os; print('late' if os.path.exists('started') else 'first', file=open(1, 'w'))\n"
        "os._exit(0)"
    )
    assert run_in(tmp_path, COMMAND, *line.split(), ROCKE_HIP_LIB=hip) == "first\n"


def test_on_a_gpu_selftest_times_every_family(monkeypatch, tmp_path):
    def one_millisecond(case, *, compiler, repeats):
        choice = rocke.dispatch(case.request)
        seconds = (1e-3,) * repeats
        return Outcome(choice=choice, error=0, scale=1, worst=0, seconds=seconds, failure=None)

    monkeypatch.setattr(_selftest, "matching_gpu", lambda target: "a GPU")
    monkeypatch.setattr(_selftest, "run_case", one_millisecond)
    for arch in ("gfx950", "gfx1151"):
        command("selftest", "--arch", arch, "--only", "*/timing-*", "-o", tmp_path / arch)
        report = json.loads((tmp_path / arch).read_text())
        timed = {case["name"].split("/")[0] for case in report["cases"] if case["tflops"] > 0.1}
        assert timed == {"gemm", "grouped_gemm", "attention", "attention_backward"}


TRACED = """
import cProfile, rocke
with cProfile.Profile() as profile:
    for family in rocke.families().values():
        rocke.dispatch(family.conformance.example.replace(arch="gfx950")).compile()
print(any("store_tile" in str(entry.code) for entry in profile.getstats()))
"""


@pytest.mark.slow
def test_a_second_process_traces_none_of_our_families(tmp_path):
    assert [run_in(tmp_path, TRACED) for _ in range(2)] == ["True\n", "False\n"]
