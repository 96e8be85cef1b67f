"""The library is a HIP runtime to programs that know nothing of Python."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import rocke_emulator

from .toolchain import KERNELS, assemble, tool

DOUBLE = """
    global_load_dword v1, v255, s[4:5]
    s_waitcnt vmcnt(0)
    v_add_f32 v1, v1, v1
    global_store_dword v255, v1, s[6:7]
"""


@pytest.mark.sample(0)
def test_a_client_built_with_hips_own_headers_gets_what_it_expects(tmp_path):
    triton, compiler = importlib.util.find_spec("triton"), shutil.which("c++")
    if triton is None or compiler is None:
        pytest.skip("this needs a C++ compiler, and the HIP headers that come with Triton")
    library, client, binary = rocke_emulator.library_path(), tmp_path / "client", tmp_path / "co"
    binary.write_bytes(assemble(DOUBLE))
    headers = [Path(triton.origin).parent / "backends/amd/include", library.parents[1] / "include"]
    flags = ["-std=c++20", "-D__HIP_PLATFORM_AMD__", *(f"-I{folder}" for folder in headers)]
    link = [library, f"-Wl,-rpath,{library.parent}"]
    subprocess.run([compiler, *flags, KERNELS / "hip_client.cpp", *link, "-o", client], check=True)

    done = subprocess.run([client, binary], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")


def test_only_the_c_interface_is_exported():
    command = [tool("llvm-nm"), "--dynamic", "--defined-only", "-j", rocke_emulator.library_path()]
    names = subprocess.check_output(command, text=True).split()
    assert "hipModuleLaunchKernel" in names
    assert [name for name in names if not name.startswith(("hip", "rocke_emulator_"))] == []


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("settings", "printed"),
    [
        ({"ROCKE_EMULATOR_CHECK": "0", "ROCKE_EMULATOR_INSTRUCTION_LIMIT": ""}, f"False {2**25}"),
        ({"ROCKE_EMULATOR_CHECK": "true", "ROCKE_EMULATOR_INSTRUCTION_LIMIT": "9"}, "True 9"),
        ({"ROCKE_EMULATOR_CHECK": "1", "ROCKE_EMULATOR_INSTRUCTION_LIMIT": "99"}, "True 99"),
    ],
)
def test_the_environment_gives_each_thread_its_defaults(settings, printed):
    script = "from rocke_emulator._driver import Driver; d = Driver();"
    script += "print(d.set_checking(True), d.set_instruction_limit(1), end='')"
    environment = os.environ | settings
    assert (
        subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
        == printed
    )
