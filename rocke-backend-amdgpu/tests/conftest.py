"""A target built from this backend's parts, so that its tests need no arch plugin."""

import pytest

import rocke
from rocke.ir import f16, f32, global_ptr
from rocke.lang import KernelBuilder, barrier, load, store, thread_id
from rocke.target import BankRule
from rocke_backend_amdgpu import cdna_target, mfma


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ROCKE_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def make_target():
    def make(name="gfx942", instructions=None):
        return cdna_target(
            name,
            description="for tests",
            lds_bytes=65536,
            compute_units=1,
            dies=1,
            banks=BankRule(banks=32, read={}, write={}),
            instructions=instructions or [mfma(16, 16, f16, "f32.16x16x16f16")],
        )

    return make


@pytest.fixture
def kernel():
    with KernelBuilder("double", threads=128) as builder:
        address = builder.parameter("x", global_ptr) + thread_id() * 4
        value = load(address, f32)
        barrier()
        store(address, value * 2)
    return builder.kernel


@pytest.fixture
def compiled(kernel, make_target):
    return rocke.compile_kernel(kernel, make_target(), compiler="llvmlite")
