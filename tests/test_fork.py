"""A child that is forked while another thread holds one of rocKE's locks can still compile."""

import pytest

import rocke
from rocke_family_gemm import GemmRequest
from stub_rocm import run_in, stub_comgr, stub_hip
from test_errata import program

# `pause` holds the first thread that calls it, with its locks, until a fork is well under way.
FORK = """
import faulthandler, os, sys, threading, time, warnings
warnings.simplefilter("ignore", DeprecationWarning)
paused = threading.Event()
def pause():
    if not paused.is_set():
        paused.set()
        time.sleep(0.3)
def pause_in(owner, name):
    function = getattr(owner, name)
    setattr(owner, name, lambda *a, **k: (pause(), function(*a, **k))[1])

import numpy as np, rocke
from rocke_family_gemm import matmul
def work(size):
    with rocke.emulate():
        assert (matmul(*np.ones((2, size, size), np.float16), arch="gfx950") == size).all()
{}
thread = threading.Thread(target=work, args=[8])
thread.start()
assert paused.wait(60)
if not (child := os.fork()):
    faulthandler.dump_traceback_later(40, exit=True)
    work(9)
    os._exit(0)
thread.join()
work(8)
assert os.waitpid(child, 0)[1] == 0
print(0)
"""

WHILE = {
    "in LLVM": """
from llvmlite.binding import ffi
ffi.register_lock_callback(pause, lambda: None)
""",
    "loading plugins": "pause_in(rocke._registry, 'installed_sources')",
    "importing a kernel": """
sys.addaudithook(lambda event, arguments: event == "exec" and
    getattr(arguments[0], "co_filename", "").endswith("_kernels/_gemm.py") and pause())
""",
    "loading a kernel": "from rocke_backend_amdgpu import _hip; pause_in(_hip, 'require_whole')",
    "opening HIP": "from rocke_backend_amdgpu import _hip; pause_in(_hip, '_library')",
}


@pytest.mark.slow
@pytest.mark.parametrize("where", WHILE)
def test_a_child_works_though_another_thread_was_busy(tmp_path, where):
    assert run_in(tmp_path, FORK.format(WHILE[where])) == "0\n"


def test_a_child_compiles_though_another_thread_was_in_comgr(tmp_path):
    in_comgr = """
from rocke_backend_amdgpu import _comgr
pause_in(_comgr._Library, "_contents")
def work(size):
    with rocke.lang.KernelBuilder("k", threads=size) as builder: pass
    rocke.compile_kernel(builder.kernel, "gfx950")
"""
    (tmp_path / "made").write_bytes(program(is_repaired=True, lines=False))
    comgr = stub_comgr(tmp_path / "comgr.so")
    script = FORK.format("import rocke.lang" + in_comgr)
    assert run_in(tmp_path, script, ROCKE_COMGR_LIB=comgr) == "0\n"


def test_a_child_of_the_c_runtime_compiles_though_another_thread_was_in_comgr(tmp_path):
    script = """
import faulthandler, os, threading, time
from rocke_engine._engine import native
selection = native().Bundle("bundle", "gfx950", 2).select("gemm", {"M": 8, "N": 8, "K": 8})
def work():
    selection.launch({"a": 1 << 20, "b": 2 << 20, "c": 3 << 20}, 0, 0)
threading.Thread(target=work).start()
while not os.path.exists("given.ll"):
    time.sleep(0.01)
if not (child := os.fork()):
    faulthandler.dump_traceback_later(40, exit=True)
    work()
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
"""
    rocke.build_bundle(tmp_path / "bundle", [GemmRequest(8, 8, 8, arch="gfx950")], binaries=False)
    (tmp_path / "made").write_bytes(program(is_repaired=True, lines=False))
    comgr = stub_comgr(tmp_path / "comgr.so", do_action="() { return usleep(100000); }")
    run_in(tmp_path, script, ROCKE_COMGR_LIB=comgr, ROCKE_HIP_LIB=stub_hip(tmp_path / "hip.so"))
    assert (tmp_path / "loaded").read_bytes() == (tmp_path / "made").read_bytes()


def test_a_thread_may_fork_while_it_traces_a_kernel(tmp_path):
    script = """
import os, rocke.lang
with rocke.lang.KernelBuilder("k", threads=64) as builder:
    child = os.fork()
rocke.compile_kernel(builder.kernel, "gfx950")
print(os.waitpid(child, 0)[1]) if child else os._exit(0)
"""
    assert run_in(tmp_path, script) == "0\n"
