"""The target's data, against what LLVM makes of it."""

import itertools

import pytest

import rocke
from rocke.ir import Vector, global_ptr
from rocke.lang import KernelBuilder, load, store
from rocke.layout import combine
from rocke.tile import Mma, Tile, shared_memory

TARGET = rocke.get_target("gfx950:sramecc+:xnack-")


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ROCKE_CACHE_DIR", str(tmp_path))


@pytest.mark.parametrize("atom", TARGET.mma_atoms, ids=lambda atom: atom.op)
def test_an_atom_compiles_to_its_instruction(atom):
    mma = Mma(atom, dict(zip("mnk", atom.shape, strict=True)), {}, over="k", along="m")
    with KernelBuilder("k", threads=64, target=TARGET) as builder:
        address = builder.parameter("p", global_ptr)
        terms = load(address, Vector(atom.dtype, len(atom.a.elements)))
        a, b = (Tile(mma.operand(axis), (terms,)) for axis in "mn")
        store(address, *mma.contract(a, b, plus=mma.zeros()).chunks)
    assembly = rocke.compile_kernel(builder.kernel, TARGET).assembly()
    assert "v_mfma_f32_{}x{}x{}_{} ".format(*atom.shape, atom.dtype) in assembly


def test_a_kernel_may_use_all_of_the_lds_and_no_more():
    with KernelBuilder("k", threads=64, target=TARGET):
        shared_memory(160 * 1024)
        with pytest.raises(rocke.IRError, match="LDS budget .* cap on gfx950"):
            shared_memory(1)


def test_the_first_phase_of_a_wide_read_has_the_documented_lanes():
    bases = TARGET.banks.read[16]
    lanes = {combine(bases, index) for index in range(1 << len(bases))}
    assert lanes == set(itertools.chain(range(4), range(12, 16), range(20, 28)))
