"""Triton's kernels give NumPy's results, with the checker on and nothing reported."""

import dataclasses
import re
import struct

import ml_dtypes
import numpy as np
import pytest

import rocke_emulator
from rocke_emulator import TARGETS
from rocke_emulator._run import load_module

pytest.importorskip("triton", reason="the kernels are compiled by Triton")

from . import triton_kernels as kernels
from .toolchain import CDNA

DTYPES = {
    "fp32": np.float32,
    "fp16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "i8": np.int8,
    "i32": np.int32,
    "fp8e4nv": ml_dtypes.float8_e4m3fn,
    "fp8e5": ml_dtypes.float8_e5m2,
    "fp8e4b8": ml_dtypes.float8_e4m3fnuz,
    "fp8e5b16": ml_dtypes.float8_e5m2fnuz,
}
FP8_CASES = [(arch, fp8) for arch in TARGETS for fp8 in kernels.FP8_TYPES[arch]]
S_NOP = struct.pack("<I", 0xBF800000)


def launch(kernel, grid, *args):
    return rocke_emulator.run(
        kernel.binary, grid, kernel.block, [*args, None, None], lds_bytes=kernel.lds_bytes
    )


def wide(array):
    return array.astype(np.float64)


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("arch", "gemm"), [(arch, gemm) for arch in TARGETS for gemm in kernels.GEMMS[arch]], ids=str
)
def test_gemm_is_within_rounding_of_float64(arch, gemm, rng):
    m, n, k = 2 * gemm.tile[0], gemm.tile[1], 7 * gemm.tile[2]
    spread = 30 if gemm.dtype == "i8" else 1
    a, b = (
        rng.normal(0, spread, shape).astype(DTYPES[dtype], order={"R": "C", "C": "F"}[layout])
        for shape, layout, dtype in zip([(m, k), (k, n)], gemm.layout, gemm.dtypes, strict=True)
    )
    c = np.zeros((m, n), DTYPES[gemm.result])
    counters = launch(gemm.compile(arch), (2, 1), a, b, c, *np.int32([m, n, k]))

    expected = wide(a) @ wide(b)
    assert counters.mfma > 0
    if gemm.dtype == "i8":
        np.testing.assert_array_equal(c, expected)
    else:
        summation = 2.0**-21 * (abs(wide(a)) @ abs(wide(b)))
        rounding = float(ml_dtypes.finfo(c.dtype).eps) / 2 * abs(expected)
        np.testing.assert_array_less(abs(wide(c) - expected), summation + rounding)


@pytest.mark.sample(1)
@pytest.mark.parametrize(("a_format", "b_format", "atom"), kernels.SCALED_GEMMS)
@pytest.mark.parametrize("arch", ["gfx950", "gfx1250"])
def test_block_scales_apply_to_their_own_32_elements(arch, a_format, b_format, atom, rng):
    formats = {"e2m1": ml_dtypes.float4_e2m1fn, "e4m3": DTYPES["fp8e4nv"], "e5m2": DTYPES["fp8e5"]}
    size, depth = kernels.SCALED_SIZE, kernels.SCALED_DEPTH
    arguments, operands = [], []
    for name in (a_format, b_format):
        values = rng.normal(0, 2, (size, depth)).astype(formats[name])
        scales = rng.integers(124, 131, (size, depth // 32), np.uint8)
        codes = values.view(np.uint8)
        arguments += [codes[:, ::2] | codes[:, 1::2] << 4 if name == "e2m1" else codes, scales]
        operands.append(wide(values) * np.exp2(wide(scales) - 127).repeat(32, axis=1))
    c = np.zeros((size, size), np.float32)
    launch(kernels.scaled_gemm(a_format, b_format, atom, arch), (1,), *arguments, c)

    a, b = operands
    np.testing.assert_array_less(abs(c - a @ b.T), 2.0**-21 * (abs(a) @ abs(b.T)))


@pytest.mark.sample(0)
@pytest.mark.parametrize("arch", TARGETS)
def test_causal_attention_is_within_rounding_of_float64(arch, rng):
    heads, length, features = 2, 200, kernels.ATTENTION_FEATURES
    q, k, v = rng.standard_normal((3, heads, length, features)).astype(ml_dtypes.bfloat16)
    out, scale = np.zeros_like(q), np.float32(features**-0.5)
    grid = (-(-length // kernels.ATTENTION_BLOCK), heads)
    launch(kernels.attention(arch), grid, q, k, v, out, scale, np.int32(length))

    weights = np.tril(np.exp(wide(q) @ wide(k).swapaxes(1, 2) * scale))
    weights /= weights.sum(-1, keepdims=True)
    # The weights are rounded to bf16, and so is the result.
    np.testing.assert_array_less(
        abs(wide(out) - weights @ wide(v)), 2.0**-7 * weights @ abs(wide(v))
    )


@pytest.mark.parametrize("arch", TARGETS)
def test_reductions_scans_and_atomics_agree_with_numpy(arch, rng):
    x = rng.standard_normal((5, 1000), np.float32)
    softmax, prefix_sums = np.zeros_like(x), np.zeros_like(x)
    largest_at, total = np.zeros(5, np.int32), np.zeros(1, np.float32)
    launch(
        kernels.reduction(arch), (5,), x, softmax, prefix_sums, largest_at, total, np.int32(1000)
    )

    weights = np.exp(wide(x))
    np.testing.assert_allclose(softmax, weights / weights.sum(1, keepdims=True), rtol=2e-6)
    np.testing.assert_allclose(prefix_sums, wide(x).cumsum(1), atol=5e-5)
    np.testing.assert_array_equal(largest_at, x.argmax(1))
    np.testing.assert_allclose(total, wide(x).sum(), atol=1e-4)


@pytest.mark.parametrize(("arch", "fp8"), FP8_CASES)
def test_every_fp8_code_widens_exactly(arch, fp8):
    codes = np.arange(kernels.CAST_BLOCK).astype(np.uint8).view(DTYPES[fp8])
    widened = np.zeros(codes.shape, np.float32)
    launch(kernels.cast(arch, fp8, "fp32"), (1,), codes, widened)
    np.testing.assert_array_equal(widened, codes.astype(np.float32))


@pytest.mark.parametrize(("arch", "fp8"), FP8_CASES)
def test_fp8_rounds_to_nearest_even(arch, fp8):
    exact = np.arange(256, dtype=np.uint8).view(DTYPES[fp8]).astype(np.float32)
    exact = np.unique(exact[np.isfinite(exact)])
    ties = (exact[1:] + exact[:-1]) / 2
    near_ties = [ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)]
    values = np.resize(np.concatenate([exact, *near_ties]), kernels.CAST_BLOCK)
    narrowed = np.zeros(values.shape, DTYPES[fp8])
    launch(kernels.cast(arch, "fp32", fp8), (1,), values, narrowed)
    np.testing.assert_array_equal(
        narrowed.view(np.uint8), values.astype(DTYPES[fp8]).view(np.uint8)
    )


@pytest.mark.sample(0)
@pytest.mark.parametrize(
    ("arch", "wanted"),
    [
        ("gfx1151", r"16x16x16_f16 16x16x16_bf16 16x16x16_iu8 v_dual_ v_permlanex16 \.h\b"),
        ("gfx1201", "16x16x16_bf16 16x16x16_fp8_fp8 16x16x16_bf8_bf8 s_barrier_signal ttmp9"),
        ("gfx1250", "16x16x32_bf16 16x16x64_fp8_fp8 16x16x64_iu8 16x16x4_f32 s_set_vgpr_msb"),
        ("gfx1250", "ds_load_tr16_b128 ds_load_tr8_b64 global_load_async_to_lds_b128"),
    ],
)
def test_the_corpus_holds_what_is_new_in_the_wave32_targets(arch, wanted):
    assembly = "".join(kernel.assembly for kernel in kernels.corpus(arch).values())
    assert [pattern for pattern in wanted.split() if not re.search(pattern, assembly)] == []


@pytest.mark.sample(0)
@pytest.mark.parametrize("arch", CDNA)
def test_the_corpus_holds_the_matrix_copy_and_exchange_instructions(arch):
    atoms = ["16x16x16", "32x32x8", *(["16x16x32", "32x32x16"] if arch == "gfx950" else [])]
    wanted = [f"v_mfma_f32_{atom}_{dtype}" for atom in atoms for dtype in ("f16", "bf16")]
    wanted += ["ds_bpermute_b32", r"buffer_load_dword .* lds"]
    if arch == "gfx950":
        wanted += ["ds_read_b64_tr_b16", "ds_read_b64_tr_b8", r"buffer_load_dwordx4 .* lds"]
        wanted += ["v_permlane16_swap", "v_permlane32_swap", "v_mfma_scale_f32_16x16x128"]
    assembly = "".join(kernel.assembly for kernel in kernels.corpus(arch).values())
    assert [pattern for pattern in wanted if not re.search(pattern, assembly)] == []


def main_loop_mutants(binary, driver, arch):
    """The code object with each barrier of its first loop removed, and each wait for a load."""
    with load_module(driver, binary) as module:
        lines = driver.library.rocke_emulator_listing(module).decode().splitlines()
    mnemonics = {int(line.split()[0]): line.split()[3] for line in lines}
    (segments,) = struct.unpack_from("<Q", binary, 32)
    headers = struct.iter_unpack("<IIQQ32x", binary[segments:][: 56 * binary[56]])
    shift = next(offset - address for _, flags, offset, address in headers if flags & 1)

    def immediate(address):
        return struct.unpack_from("<h", binary, address + shift)[0]

    def without(binary, address):
        return binary[: address + shift] + S_NOP + binary[address + shift + 4 :]

    end = next(at for at, name in mnemonics.items() if "cbranch" in name and immediate(at) < 0)
    for at in range(end + 4 + 4 * immediate(end), end, 4):
        name, vmcnt = mnemonics.get(at), 0xC00F if arch in CDNA else 0xFC00
        waits_on_vmcnt = name == "s_waitcnt" and immediate(at) & vmcnt != vmcnt
        if name == "s_barrier_signal":
            wait = next(to for to in mnemonics if to > at and mnemonics[to] == "s_barrier_wait")
            yield hex(at), without(without(binary, at), wait)
        elif waits_on_vmcnt or name in ("s_barrier", "s_wait_loadcnt"):
            yield hex(at), without(binary, at)


@pytest.mark.parametrize("arch", TARGETS)
def test_a_gemm_that_loses_a_barrier_or_a_wait_is_reported(arch, driver, rng):
    kernel = kernels.GEMMS[arch][0].compile(arch)
    a, b = rng.standard_normal((2, 64, 256)).astype(np.float16)
    arguments = [a, b, np.zeros((64, 64), np.float32), *np.int32([64, 64, 256])]
    kinds = {}
    for address, binary in main_loop_mutants(kernel.binary, driver, arch):
        with pytest.raises(rocke_emulator.KernelFault) as fault:
            launch(dataclasses.replace(kernel, binary=binary), (1,), *arguments)
        kinds[address] = fault.value.kind
    assert set(kinds.values()) == {"lds_race", "missing_wait"}
