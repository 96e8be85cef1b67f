"""Each signature, constant and structure that we use, compiled against the public headers."""

import ctypes
import importlib.util
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from rocke_backend_amdgpu import _comgr, _hip

PROLOGUE = """
#include <cstddef>
#include <tuple>
#include <type_traits>
// 100 and the size of what it points to for a pointer that receives a value, else the size.
template <class T> constexpr int kind() {
  using P = std::remove_pointer_t<T>;
  constexpr bool receives = std::is_pointer_v<T> && std::is_scalar_v<P> && !std::is_const_v<P>;
  if constexpr (receives) return 100 + sizeof(P);
  else return std::is_pointer_v<T> ? 100 : sizeof(T);
}
constexpr bool fits(int ours, int theirs) {
  return ours == theirs || (ours >= 100 && theirs >= 100 && (ours == 100 || theirs == 100));
}
template <int... Ours, class R, class... Theirs>
  requires(sizeof...(Ours) == sizeof...(Theirs))
constexpr bool takes(R (*)(Theirs...)) { return (fits(Ours, kind<Theirs>()) && ...); }
"""


def kind(ctype):
    if ctype in (ctypes.c_void_p, ctypes.c_char_p):
        return 100
    return 100 + ctypes.sizeof(ctype._type_) if hasattr(ctype, "contents") else ctypes.sizeof(ctype)


def assert_holds(header, folder, signatures, facts):
    compiler = shutil.which("c++") or pytest.skip("needs a C++ compiler")
    claims = [f"{name} == {value}" for name, value in facts.items()]
    for name, types in signatures.items():
        claims.append(f"takes<{', '.join(str(kind(type)) for type in types)}>(&{name})")
    source = f"#include <{header}>\n{PROLOGUE}" + "".join(f"static_assert({c});\n" for c in claims)
    macros = ["-D__HIP_PLATFORM_AMD__", "-D__HIP_DISABLE_CPP_FUNCTIONS__"]
    command = [compiler, "-std=c++20", "-fsyntax-only", "-w", *macros, f"-I{folder}", "-xc++", "-"]
    result = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


def test_hip():
    triton = importlib.util.find_spec("triton") or pytest.skip("Triton's wheel has HIP's headers")
    facts = {
        "hipErrorNoDevice": _hip.ERROR_NO_DEVICE,
        "HIP_POINTER_ATTRIBUTE_DEVICE_ORDINAL": _hip.POINTER_DEVICE_ORDINAL,
        "hipMemcpyHostToDevice": _hip.HOST_TO_DEVICE,
        "hipMemcpyDeviceToHost": _hip.DEVICE_TO_HOST,
        "hipHostRegisterMapped": _hip.REGISTER_MAPPED,
        "hipHostRegisterReadOnly": _hip.REGISTER_READ_ONLY,
        "sizeof(hipDeviceProp_tR0600)": ctypes.sizeof(_hip.Properties),
    }
    for name in "name", "major", "minor", "multiProcessorCount", "gcnArchName":
        facts[f"offsetof(hipDeviceProp_tR0600, {name})"] = getattr(_hip.Properties, name).offset
    folder = Path(triton.origin).parent / "backends" / "amd" / "include"
    assert_holds("hip/hip_runtime_api.h", folder, _hip.SIGNATURES, facts)


def test_comgr():
    root = os.environ.get("ROCM_PATH") or pytest.skip("set ROCM_PATH to a ROCm with comgr")
    kinds = ("SOURCE", "LOG", "BC", "RELOCATABLE", "EXECUTABLE")
    facts = {f"AMD_COMGR_DATA_KIND_{name}": getattr(_comgr, f"KIND_{name}") for name in kinds}
    facts["AMD_COMGR_LANGUAGE_OPENCL_1_2"] = _comgr.LANGUAGE_OPENCL_1_2
    facts["AMD_COMGR_ACTION_SOURCE_TO_PREPROCESSOR"] = _comgr.ACTION_PREPROCESS
    facts["AMD_COMGR_ACTION_COMPILE_SOURCE_TO_BC"] = _comgr.ACTION_TO_BC
    renumbered = (
        "LANGUAGE_LLVM_IR",
        "ACTION_CODEGEN_BC_TO_RELOCATABLE",
        "ACTION_CODEGEN_BC_TO_ASSEMBLY",
        "ACTION_LINK_RELOCATABLE_TO_EXECUTABLE",
    )
    for name, two, three in zip(renumbered, *_comgr.NUMBERINGS.values(), strict=True):
        facts[f"AMD_COMGR_{name}"] = f"(AMD_COMGR_INTERFACE_VERSION_MAJOR == 2 ? {two} : {three})"
    signatures = {f"amd_comgr_{name}": types for name, types in _comgr.SIGNATURES.items()}
    assert_holds("amd_comgr/amd_comgr.h", Path(root, "include"), signatures, facts)
