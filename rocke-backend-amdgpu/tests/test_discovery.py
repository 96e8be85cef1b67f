"""Which of several ROCm libraries is loaded. Each case is a process of its own, on mock HIPs."""

import os
import shutil
import subprocess
import sys

import pytest

from rocke_backend_amdgpu._hip import SIGNATURES

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="ROCm is for Linux")

PROLOGUE = """
import ctypes, pathlib, re
import rocke_backend_amdgpu._discovery as discovery
discovery._OPT = pathlib.Path("opt").resolve()
def mapped():
    maps = pathlib.Path("/proc/self/maps").read_text()
    return sorted(set(re.findall(re.escape(str(pathlib.Path.cwd())) + r"/(.*)/libamdhip64", maps)))
"""


@pytest.fixture
def run(tmp_path):
    """Puts a HIP that finds no device in each of some folders, and runs a program."""
    compiler = shutil.which("c++") or pytest.skip("needs a C++ compiler")
    source = "".join(f'extern "C" int {name}() {{ return 100; }}' for name in SIGNATURES)
    build = [compiler, "-shared", "-fPIC", "-xc++", "-", "-o", tmp_path / "mock.so"]
    subprocess.run(build, input=source, text=True, check=True)
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch" / "__init__.py").write_text(
        "import ctypes; ctypes.CDLL(__path__[0] + '/lib/libamdhip64.so')"
    )

    def run_program(folders, code, **variables):
        for folder in folders:
            (tmp_path / folder).mkdir(parents=True, exist_ok=True)
            shutil.copy(tmp_path / "mock.so", tmp_path / folder / "libamdhip64.so")
        kept = {k: v for k, v in os.environ.items() if not k.startswith(("ROCM", "ROCKE", "LD_"))}
        paths = {name: str(tmp_path / path) for name, path in variables.items()}
        command = [sys.executable, "-c", PROLOGUE + code]
        result = subprocess.run(
            command, cwd=tmp_path, env=kept | paths, capture_output=True, text=True, check=False
        )
        return result.stdout + result.stderr

    return run_program


ASK = "import rocke; assert rocke.get_device_arch() is None; print(*mapped())"
SDK = "_rocm_sdk_core/lib"
OPT = ["opt/rocm-6.4/lib", "opt/rocm-6.10/lib"]


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("folders", "variables", "expected"),
    [
        (["path"], {"LD_LIBRARY_PATH": "path"}, "path"),
        (["path", *OPT], {"LD_LIBRARY_PATH": "path"}, "opt/rocm-6.10/lib"),
        ([*OPT, "opt/rocm-6.10/core-7.9/lib"], {}, "opt/rocm-6.10/core-7.9/lib"),
        (["opt/rocm/core-7.9/lib", *OPT], {}, "opt/rocm/core-7.9/lib"),
        (["home/lib", *OPT], {"ROCM_HOME": "home"}, "home/lib"),
        (["home/lib", "root/lib"], {"ROCM_HOME": "home", "ROCM_PATH": "root"}, "root/lib"),
        (["one", "root/lib"], {"ROCKE_HIP_LIB": "one/libamdhip64.so", "ROCM_PATH": "root"}, "one"),
        (["torch/lib", SDK, "root/lib", *OPT], {"ROCM_PATH": "root"}, "torch/lib"),
        ([SDK, "root/lib", *OPT], {"ROCM_PATH": "root"}, SDK),
        (["one", "torch/lib", SDK], {"ROCKE_HIP_LIB": "one/libamdhip64.so"}, "one"),
    ],
)
def test_the_order_of_discovery(run, folders, variables, expected):
    assert run(folders, ASK, **variables) == f"{expected}\n"


@pytest.mark.sample(1)
@pytest.mark.parametrize("imports", ["torch, rocke", "rocke, torch"])
def test_with_torch_imported_only_its_runtime_is_mapped(run, imports):
    variables = {"ROCM_PATH": "root", "LD_LIBRARY_PATH": "root/lib"}
    assert run(["torch/lib", "root/lib"], f"import {imports}; {ASK}", **variables) == "torch/lib\n"


def test_torchs_runtime_is_found_without_importing_it_and_serves_a_later_import(run):
    code = f"{ASK}; import sys; assert 'torch' not in sys.modules; import torch; {ASK}"
    assert run(["torch/lib", *OPT], code) == "torch/lib\n" * 2


def test_a_runtime_that_the_host_has_loaded_is_used(run):
    code = f"ctypes.CDLL('./host/libamdhip64.so'); {ASK}"
    assert run(["host", "torch/lib", "root/lib"], code, ROCM_PATH="root") == "host\n"


def test_importing_and_listing_plugins_loads_nothing(run):
    code = "import rocke._registry; rocke._registry.registry(); print(mapped())"
    assert run(["root/lib"], code, ROCM_PATH="root") == "[]\n"


def test_a_chosen_library_that_does_not_load_is_an_error(run):
    output = run(["root/lib"], ASK, ROCM_PATH="root", ROCKE_HIP_LIB="absent.so")
    assert "ArgumentError: ROCKE_HIP_LIB names a library that does not load" in output
