"""The real comgr and the real HIP, from the ROCm at ROCM_PATH."""

import ctypes
import os
from ctypes import byref, c_char_p, c_size_t, c_uint64

import pytest

import rocke
from rocke._runtime._devices import local_devices
from rocke.testing import cases, run_case
from rocke_backend_amdgpu import _comgr, _discovery, _hip
from rocke_family_gemm import GemmRequest

pytestmark = pytest.mark.skipif("ROCM_PATH" not in os.environ, reason="set ROCM_PATH to a ROCm")


def comgr_path():
    return _discovery.find_library("amd_comgr", "ROCKE_COMGR_LIB")


def test_its_variable_chooses_comgr_and_its_kernels_are_right(monkeypatch):
    monkeypatch.setenv("ROCKE_COMGR_LIB", comgr_path())
    (case,) = (case for case in cases("gemm", "gfx942") if case.name == "large")
    choice = run_case(case).choice
    binaries = [choice.compile(compiler=c).kernels[0].binary for c in (None, "comgr", "llvmlite")]
    assert binaries[0] == binaries[1] != binaries[2]
    assert run_case(case, compiler="comgr").failure is None


def test_a_comgr_too_old_for_the_target_is_an_error_or_passed_over():
    if "gfx950" in _comgr._library(comgr_path()).processors:
        pytest.skip("this comgr knows gfx950")
    choice = rocke.dispatch(GemmRequest(8, 8, 8, arch="gfx950"))
    with pytest.raises(rocke.CompileError, match="does not know gfx950; install a newer ROCm"):
        choice.compile(compiler="comgr")
    assert (
        choice.compile().kernels[0].binary == choice.compile(compiler="llvmlite").kernels[0].binary
    )


def test_comgr_reads_a_code_object_that_we_linked():
    choice = rocke.dispatch(GemmRequest(4096, 4096, 4096, arch="gfx942"))
    (kernel,) = choice.compile(compiler="llvmlite").kernels
    library = ctypes.CDLL(comgr_path())

    def call(name, *arguments):
        assert getattr(library, f"amd_comgr_{name}")(*arguments) == 0, name

    def get(name, *arguments):
        call(name, *arguments, byref(result := c_uint64()))
        return result

    def text(name, handle):
        buffer = ctypes.create_string_buffer(512)
        call(name, handle, byref(size := c_size_t()), None)
        call(name, handle, byref(size), buffer)
        return buffer.value.decode()

    data = get("create_data", _comgr.KIND_EXECUTABLE)
    call("set_data", data, c_size_t(len(kernel.binary)), c_char_p(kernel.binary))
    assert text("get_data_isa_name", data) == "amdgcn-amd-amdhsa--gfx942"
    kernels = get("metadata_lookup", get("get_data_metadata", data), b"amdhsa.kernels")
    entry = get("index_list_metadata", kernels, c_size_t(0))
    keys = (b".symbol", b".group_segment_fixed_size", b".max_flat_workgroup_size")
    values = [text("get_metadata_string", get("metadata_lookup", entry, key)) for key in keys]
    assert values == [f"{kernel.name}.kd", "65536", "512"]

    name, kind, size, an_object, a_function = 1, 2, 3, 1, 2
    symbols = {}

    @ctypes.CFUNCTYPE(ctypes.c_int, c_uint64, ctypes.c_void_p)
    def visit(handle, _):
        symbol, buffer = c_uint64(handle), ctypes.create_string_buffer(512)
        call("symbol_get_info", symbol, name, buffer)
        facts = [get("symbol_get_info", symbol, what).value for what in (kind, size)]
        symbols[buffer.value.decode()] = facts
        return 0

    call("iterate_symbols", data, visit, None)
    assert symbols.keys() == {kernel.name, f"{kernel.name}.kd"}
    assert symbols[kernel.name][0] == a_function
    assert symbols[f"{kernel.name}.kd"] == [an_object, 64]


def test_hip_has_every_function_and_explains_a_missing_device():
    library = ctypes.CDLL(_discovery.find_library("amdhip64", "ROCKE_HIP_LIB"))
    assert [name for name in _hip.SIGNATURES if not hasattr(library, name)] == []
    devices, reasons = local_devices()
    assert devices or any("finds no AMD GPU; if there is one, check" in r for r in reasons)
