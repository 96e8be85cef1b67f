"""Small Triton kernels, each of which leans on one corner of the ISA."""

import ml_dtypes
import numpy as np
import pytest

import rocke_emulator

triton = pytest.importorskip("triton", reason="the kernels are compiled by Triton")
tl = triton.language

from .triton_kernels import _compile  # noqa: E402


def launch(kernel, workgroups, *args):
    arguments = [*args, None, None]
    rocke_emulator.run(
        kernel.binary, (workgroups,), kernel.block, arguments, None, kernel.lds_bytes
    )


@triton.jit
def shifted_copy(x, out, shift):
    i = tl.arange(0, 256)
    tl.store(out + i, tl.load(x + (i - shift + 5)))


def test_a_constant_folded_into_a_buffer_load_may_leave_a_negative_offset():
    kernel = _compile(shifted_copy, "gfx942", ["*i32", "*i32", "i32"], {})
    assert "offen offset:20" in kernel.assembly
    x, out = np.arange(1, 257, dtype=np.int32), np.zeros(256, np.int32)
    launch(kernel, 1, x, out, np.int32(5))
    np.testing.assert_array_equal(out, x)


@triton.jit
def meet(arrived, seen):
    tl.atomic_add(arrived, 1)
    tries = 1
    while tl.atomic_add(arrived, 0) < tl.num_programs(0):
        tries += 1
    tl.store(seen + tl.program_id(0), tl.minimum(tries, 1) * tl.atomic_add(arrived, 0))


def test_all_workgroups_meet_at_a_counter():
    arrived, seen = np.zeros(1, np.int32), np.zeros(24, np.int32)
    launch(_compile(meet, "gfx950", ["*i32", "*i32"], {}), 24, arrived, seen)
    assert seen.tolist() == [24] * 24


@triton.jit
def product_with_packed_rows(a, b, scales, c):
    """B is fp4, with two neighbours along N in each byte."""
    rows, depth = tl.arange(0, 32), tl.arange(0, 128)
    left = tl.load(a + rows[:, None] * 128 + depth[None, :])
    right = tl.load(b + depth[:, None] * 16 + tl.arange(0, 16)[None, :])
    scale = tl.load(scales + rows[:, None] * 4 + tl.arange(0, 4)[None, :])
    product = tl.dot_scaled(left, scale, "e4m3", right, scale, "e2m1", rhs_k_pack=False)
    tl.store(c + rows[:, None] * 32 + rows[None, :], product)


def test_fp4_is_transposed_as_it_is_read(rng):
    kernel = _compile(product_with_packed_rows, "gfx950", ["*fp8e4nv", "*u8", "*u8", "*fp32"], {})
    assert "ds_read_b64_tr_b4" in kernel.assembly
    a = rng.integers(-8, 8, (32, 128)).astype(ml_dtypes.float8_e4m3fn)
    b = rng.normal(0, 2, (128, 32)).astype(ml_dtypes.float4_e2m1fn)
    codes, c = b.view(np.uint8), np.zeros((32, 32), np.float32)
    launch(kernel, 1, a, codes[:, ::2] | codes[:, 1::2] << 4, np.full((32, 4), 127, np.uint8), c)
    np.testing.assert_array_equal(c, a.astype(float) @ b.astype(float))


@triton.jit
def add_under_a_lock(lock, total, ORDER: tl.constexpr):
    at = total + tl.arange(0, 512)
    while tl.atomic_cas(lock, 0, 1, sem=ORDER) == 1:
        pass
    tl.store(at, tl.load(at) + 1)
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0, sem=ORDER)


@pytest.mark.sample(1)
@pytest.mark.parametrize("arch", rocke_emulator.TARGETS)
def test_a_lock_orders_workgroups_unless_it_is_relaxed(arch):
    def total(order):
        kernel = _compile(add_under_a_lock, arch, ["*i32", "*i32"], {"ORDER": order})
        launch(kernel, 12, np.zeros(1, np.int32), out := np.zeros(512, np.int32))
        return out

    assert (total("acq_rel") == 12).all()
    with pytest.raises(rocke_emulator.KernelFault, match="between workgroups"):
        total("relaxed")
