"""The target, its compiler and its launcher, as far as they go with no GPU."""

import ctypes
import importlib.util
import re
from pathlib import Path

import attrs
import pytest

import rocke
from rocke.ir import OpDef, Vector, global_ptr, i32
from rocke.lang import KernelBuilder, compute, load, store
from rocke.tile import Mma, Tile
from rocke_arch_sm90 import _cuda, _shared_memory, _toolchain

TARGET = rocke.get_target("sm_90a")


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ROCKE_CACHE_DIR", str(tmp_path))


def compile_with(body, target=TARGET):
    with KernelBuilder("k", threads=32, target=target) as builder:
        body(builder.parameter("p", global_ptr))
    return rocke.compile_kernel(builder.kernel, target)


@pytest.mark.parametrize("atom", TARGET.mma_atoms, ids=lambda atom: atom.op)
def test_an_atom_compiles_to_its_instruction(atom, monkeypatch):
    mma = Mma(atom, dict(zip("mnk", atom.shape, strict=True)), {}, over="k", along="n")

    def body(p):
        layouts = map(mma.operand, "mn")
        a, b = (Tile(x, (load(p, Vector(atom.dtype, len(x.elements))),)) for x in layouts)
        store(p, *mma.contract(a, b, plus=mma.zeros()).chunks)

    kernel = compile_with(body)
    assert f"mma.sync.aligned.m16n8k{32 // atom.dtype.bytes}.row.col." in kernel.assembly()
    assert ".target sm_90a\n" in kernel.assembly()
    if _toolchain.find_ptxas():
        assert kernel.resources.vector_registers > 8
    monkeypatch.setattr(_toolchain, "find_ptxas", lambda: None)
    assert compile_with(body).resources.vector_registers is None


@pytest.mark.slow
@pytest.mark.parametrize("intrinsic", ["llvm.amdgcn.workitem.id.x", "llvm.nvvm.read.ptx.sreg.tid"])
def test_an_intrinsic_that_the_target_lacks_is_an_error(intrinsic):
    op = OpDef("bad", results={"out": "i32"}, llvm=f"$out = call i32 @{intrinsic}()")
    with pytest.raises(rocke.CompileError, match=intrinsic):
        compile_with(lambda p: store(p, compute("bad", type=i32)), attrs.evolve(TARGET, ops=(op,)))


def test_static_arrays_become_aligned_parts_of_the_dynamic_one():
    arrays = "\t.shared .align 4 .b8 s_$_1[12];\n\t.shared .align 128 .b8 s_$_10[130];\n"
    ptx = _shared_memory.make_dynamic(f".address_size 64\n{arrays}use s_$_1, [s_$_10+8];")
    assert ptx.endswith(
        ".align 128 .b8 shared_$_pool[];\nuse shared_$_pool+132, [shared_$_pool+0+8];"
    )
    assert _shared_memory.dynamic_bytes(ptx.encode()) == 144


def test_a_missing_driver_is_explained(tmp_path):
    with pytest.raises(rocke.UnsupportedError, match="no NVIDIA driver"):
        _cuda.devices(str(tmp_path / "libcuda.so.1"))


def test_constants_and_signatures_agree_with_the_drivers_header():
    triton = importlib.util.find_spec("triton") or pytest.skip("Triton's wheel has cuda.h")
    header = (Path(triton.origin).parent / "backends/nvidia/include/cuda.h").read_text()
    header = re.sub(r"/\*.*?\*/|//[^\n]*", "", header, flags=re.S)

    values = {}
    for body in re.findall(r"enum \w*\s*\{(.*?)\}", header, re.S):
        value = -1
        for name, given in re.findall(r"(\w+)\s*(?:=\s*([^,]+))?", body):
            value = int(given, 0) if re.fullmatch(r"(0x\w+|\d+)\s*", given) else value + 1
            values[name] = value
    assert {name: values[name] for name in _cuda.CONSTANTS} == _cuda.CONSTANTS

    for name, types in _cuda.SIGNATURES.items():
        declared = re.search(rf"CUDAAPI {name.removesuffix('_v2')}\((.*?)\)", header, re.S)[1]
        is_wide = [
            bool(re.search(r"\*|size_t|CU(?!device\b|result|tensorMap\w|\w*_attr)", p))
            for p in declared.split(",")
        ]
        assert is_wide == [ctypes.sizeof(type) == 8 for type in types], name
