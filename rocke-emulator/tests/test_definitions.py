"""Instructions that the compiled corpus seldom holds, each against a definition in NumPy."""

import ml_dtypes
import numpy as np
import pytest

from .toolchain import on_registers

f16, f32, bf16 = np.float16, np.float32, ml_dtypes.bfloat16
fp8, bf8, fp4 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.float4_e2m1fn


def saturated(values, dtype):
    return values.clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


def nibbles(values):
    """Pairs of fp4 values, each in a byte."""
    codes = values.astype(fp4).view(np.uint8)
    return codes[:, :1] | codes[:, 1:] << 4


def fp4_pair(byte):
    return np.stack([byte & 15, byte >> 4], 1).astype(np.uint8).view(fp4).astype(float)


def pair(a, b):
    return np.hstack([a, b])


def signed_nibbles(values):
    return pair(values >> 4, (values + 8) % 16 - 8)


def total(values):
    return values.sum(1, keepdims=True)


# v0, v1 and v2 hold a, b and c: arrays of that type, by lane and element, widened. The definition
# gives the low bytes of v3 (and v4), or its high ones if the instruction ends in "; high".
DEFINITIONS = [
    ("v_fma_f16 v3, v0, v1, -v2 op_sel:[1,0,0,0]",
     f16, lambda a, b, c: f16(a[:, 1:] * b - c)[:, :1]),
    ("v_pk_fma_f16 v3, v0, v1, v2 neg_hi:[0,0,1]", f16, lambda a, b, c: f16(a * b + c * [1, -1])),
    ("v_pk_max_f16 v3, v0, v1 op_sel_hi:[0,1]", f16, lambda a, b, c: f16(np.maximum(a[:, :1], b))),
    ("v_pk_minimum3_f16 v3, v0, v1, v2", f16, lambda *x: f16(np.min(x, 0))),
    ("v_med3_f16 v3, v0, v1, v2 op_sel:[1,1,1,1] ; high",
     f16, lambda *x: f16(np.median(x, 0))[:, 1:]),
    ("v_fma_mixhi_f16 v3, v0, v1, v2 op_sel_hi:[1,1,1] ; high",
     f16, lambda a, b, c: f16(f32(a * b + c))[:, :1]),
    ("v_mad_f16 v3, v0, v1, v2", f16, lambda a, b, c: f16(f16(a * b) + c)[:, :1]),
    ("v_subrev_f16 v3, v0, v1", f16, lambda a, b, c: f16(b - a)[:, :1]),
    ("v_rcp_f16 v3, v0", f16, lambda a, b, c: f16(1 / a)[:, :1]),
    ("v_ldexp_f16 v3, v0, -3", f16, lambda a, b, c: f16(a / 8)[:, :1]),
    ("v_frexp_exp_i16_f16 v3, v0", f16, lambda a, b, c: np.int16(np.frexp(a)[1])[:, :1]),
    ("v_cvt_u16_f16 v3, v0", f16, lambda a, b, c: saturated(a, np.uint16)[:, :1]),
    ("v_dot2_f32_bf16 v3, v0, v1, 2.0", bf16, lambda a, b, c: f32(total(a * b) + 2)),
    ("v_cvt_f32_bf16 v3, v0", bf16, lambda a, b, c: f32(a[:, :1])),
    ("v_pk_fma_f32 v[4:5], v[0:1], v[0:1], 1.0 op_sel:[1,0,0] op_sel_hi:[1,1,0]\n"
     "v_swap_b32 v3, v4\nv_mov_b32 v4, v5",
     f32, lambda a, b, c: f32(pair(a * b, b * b) + 1)),
    ("v_fmaak_f32 v3, v0, v1, 0x40400000", f32, lambda a, b, c: f32(a * b + 3)),
    ("v_med3_f32 v3, v0, v1, v2", f32, lambda *x: f32(np.median(x, 0))),
    ("v_min3_f32 v3, v0, -|v1|, v2", f32, lambda a, b, c: f32(np.min([a, -abs(b), c], 0))),
    ("v_maximum3_f32 v3, v0, v1, v2", f32, lambda *x: f32(np.max(x, 0))),
    ("v_subrev_f32 v3, v0, v1 clamp", f32, lambda a, b, c: f32(b - a).clip(0, 1)),
    ("v_cvt_flr_i32_f32 v3, v0", f32, lambda a, b, c: np.int32(np.floor(a))),
    ("v_cvt_pkrtz_f16_f32 v3, v0, v1",
     f32, lambda a, b, c: f16((f32(pair(a, b)).view("u4") >> 13 << 13).view(f32))),
    ("v_cvt_f32_ubyte2 v3, v0", np.uint8, lambda a, b, c: f32(a[:, 2:3])),
    ("v_sad_u8 v3, v0, v1, 9", np.uint8, lambda a, b, c: np.uint32(total(abs(a - b)) + 9)),
    ("v_alignbyte_b32 v3, v0, v1, 3", np.uint8, lambda a, b, c: np.uint8(pair(b, a)[:, 3:7])),
    ("v_mad_u32_u16 v3, v0, v1, 1 op_sel:[1,0,0,0]",
     np.uint16, lambda a, b, c: np.uint32(a[:, 1:] * b[:, :1] + 1)),
    ("v_mad_u16 v3, v0, v1, v2 clamp",
     np.uint16, lambda a, b, c: saturated(a * b + c, np.uint16)[:, :1]),
    ("v_pk_mad_i16 v3, v0, v1, v2", np.int16, lambda a, b, c: np.int16(a * b + c)),
    ("v_max3_i16 v3, v0, v1, v2", np.int16, lambda *x: np.int16(np.max(x, 0))[:, :1]),
    ("v_dot2_i32_i16 v3, v0, v1, 1", np.int16, lambda a, b, c: np.int32(total(a * b) + 1)),
    ("v_sat_pk_u8_i16 v3, v0", np.int16, lambda a, b, c: saturated(a, np.uint8)),
    ("v_min3_u32 v3, v0, v1, v2", np.uint32, lambda *x: np.uint32(np.min(x, 0))),
    ("v_max3_i32 v3, v0, v1, v2", np.int32, lambda *x: np.int32(np.max(x, 0))),
    ("v_mul_hi_u32_u24 v3, v0, v1",
     np.uint32, lambda a, b, c: np.uint32(a % 2**24 * (b % 2**24) >> 32)),
    ("v_subrev_co_u32 v3, vcc, v0, v1\nv_cndmask_b32 v4, 0, 1, vcc",
     np.uint32, lambda a, b, c: np.uint32(pair(b - a, b < a))),
    ("v_cvt_pk_i16_i32 v3, v0, v1", np.int32, lambda a, b, c: saturated(pair(a, b), np.int16)),
    ("v_ashr_pk_i8_i32 v3, v0, v1, 23",
     np.int32, lambda a, b, c: saturated(pair(a, b) >> 23, np.int8)),
    ("v_cvt_f32_bf8_sdwa v3, v0 src0_sel:BYTE_2", bf8, lambda a, b, c: f32(a[:, 2:3])),
    ("v_cvt_scalef32_f32_fp8 v3, v0, 4.0 op_sel:[1,1,0]", fp8, lambda a, b, c: f32(4 * a[:, 3:])),
    ("v_cvt_scalef32_pk_bf16_fp8 v3, v0, 0.5 op_sel:[1,0,0]",
     fp8, lambda a, b, c: (a[:, 2:] / 2).astype(bf16)),
    ("v_cvt_scalef32_pk_f16_bf8 v3, v0, 2.0", bf8, lambda a, b, c: f16(2 * a[:, :2])),
    ("v_cvt_scalef32_pk_f16_fp4 v3, v0, 2.0 op_sel:[0,1,0]",
     np.uint8, lambda a, b, c: f16(2 * fp4_pair(a[:, 2]))),
    ("v_cvt_scalef32_pk_fp8_f16 v3, v0, 4.0 op_sel:[0,0,1] ; high",
     f16, lambda a, b, c: (a / 4).astype(fp8)),
    ("v_cvt_scalef32_pk_bf8_bf16 v3, v0, 0.5", bf16, lambda a, b, c: (2 * a).astype(bf8)),
    ("v_cvt_scalef32_pk_fp4_f32 v3, v0, v1, 2.0 op_sel:[0,0,1,1] ; high",
     f32, lambda a, b, c: nibbles(pair(a, b) / 2)),
    ("v_cvt_f32_fp8 v3, v0", fp8, lambda a, b, c: f32(a[:, :1])),
    ("v_cvt_scalef32_f32_bf8 v3, v0, 2.0 op_sel:[1,0,0]", bf8, lambda a, b, c: f32(2 * a[:, 1:2])),
    ("v_cvt_scalef32_f16_fp8 v3, v0, 2.0 op_sel:[0,1,1] ; high",
     fp8, lambda a, b, c: f16(2 * a[:, 2:3])),
    ("v_cvt_scalef32_pk_f16_fp8 v3, v0, 2.0", fp8, lambda a, b, c: f16(2 * a[:, :2])),
    ("v_cvt_scalef32_pk_bf16_bf8 v3, v0, 2.0", bf8, lambda a, b, c: (2 * a[:, :2]).astype(bf16)),
    ("v_cvt_scalef32_pk_bf16_fp4 v3, v0, 0.5 op_sel:[1,1,0]",
     np.uint8, lambda a, b, c: (fp4_pair(a[:, 3]) / 2).astype(bf16)),
    ("v_cvt_scalef32_pk_bf8_f16 v3, v0, 2.0", f16, lambda a, b, c: (a / 2).astype(bf8)),
    ("v_cvt_scalef32_pk_fp8_bf16 v3, v0, 2.0", bf16, lambda a, b, c: (a / 2).astype(fp8)),
    ("v_cvt_scalef32_pk_fp4_f16 v3, v0, 4.0", f16, lambda a, b, c: nibbles(a / 4)),
    ("v_cvt_scalef32_pk_fp4_bf16 v3, v0, 4.0", bf16, lambda a, b, c: nibbles(a / 4)),
    ("v_cvt_f32_ubyte1 v3, v0", np.uint8, lambda a, b, c: f32(a[:, 1:2])),
    ("v_cvt_f32_ubyte3 v3, v0", np.uint8, lambda a, b, c: f32(a[:, 3:])),
    ("v_cvt_rpi_i32_f32 v3, v0", f32, lambda a, b, c: np.int32(np.floor(a + 0.5))),
    ("v_cvt_f64_f32 v[4:5], v0\nv_cvt_u32_f64 v3, v[4:5]",
     f32, lambda a, b, c: saturated(a, np.uint32)),
    ("v_cvt_f64_f32 v[4:5], v0\nv_frexp_exp_i32_f64 v3, v[4:5]",
     f32, lambda a, b, c: np.int32(np.frexp(a)[1])),
    ("v_cvt_pk_u16_u32 v3, v0, 9", np.uint32, lambda a, b, c: saturated(pair(a, 0 * a + 9), "u2")),
    ("v_ashr_pk_u8_i32 v3, v0, v1, 22",
     np.int32, lambda a, b, c: saturated(pair(a, b) >> 22, np.uint8)),
    ("v_bfm_b32 v3, v0, v1", np.uint32, lambda a, b, c: np.uint32(2 ** (a % 32) - 1 << b % 32)),
    ("v_xnor_b32 v3, v0, v1", np.int32, lambda a, b, c: np.int32(~a ^ b)),
    ("v_mad_i32_i16 v3, v0, v1, -1", np.int16, lambda a, b, c: np.int32(a * b - 1)[:, :1]),
    ("v_dot2_u32_u16 v3, v0, v1, 1", np.uint16, lambda a, b, c: np.uint32(total(a * b) + 1)),
    ("v_dot8_i32_i4 v3, v0, v1, 1", np.int8,
     lambda a, b, c: np.int32(total(signed_nibbles(a) * signed_nibbles(b)) + 1)),
    ("v_dot8_u32_u4 v3, v0, v1, 1",
     np.uint8, lambda a, b, c: np.uint32(total((a >> 4) * (b >> 4) + a % 16 * (b % 16)) + 1)),
    ("v_mov_b32 v3, 5\nv_dot4c_i32_i8 v3, v0, v1",
     np.int8, lambda a, b, c: np.int32(total(a * b) + 5)),
    ("v_mov_b32 v3, 5\nv_dot2c_i32_i16 v3, v0, v1",
     np.int16, lambda a, b, c: np.int32(total(a * b) + 5)),
    ("v_mov_b32 v3, 4.0\nv_dot2c_f32_f16 v3, v0, v1", f16, lambda a, b, c: f32(total(a * b) + 4)),
    ("v_mov_b32 v3, 4.0\nv_dot2c_f32_bf16 v3, v0, v1", bf16, lambda a, b, c: f32(total(a * b) + 4)),
    ("v_mov_b32 v3, v2\nv_mac_f16 v3, v0, v1", f16, lambda a, b, c: f16(f16(a * b) + c)[:, :1]),
    ("v_madak_f16 v3, v0, v1, 0x4200", f16, lambda a, b, c: f16(f16(a * b) + 3.0)[:, :1]),
    ("v_madmk_f16 v3, v0, 0x4200, v1", f16, lambda a, b, c: f16(f16(3 * a) + b)[:, :1]),
    ("v_minimum3_f32 v3, v0, v1, v2", f32, lambda *x: f32(np.min(x, 0))),
    ("v_pk_maximum3_f16 v3, v0, v1, v2", f16, lambda *x: f16(np.max(x, 0))),
    ("v_exp_f16 v3, -|v0|", f16, lambda a, b, c: f16(f32(2 ** -abs(a)))[:, :1]),
    ("v_log_f16 v3, |v0|", f16, lambda a, b, c: f16(f32(np.log2(abs(a))))[:, :1]),
    ("v_rsq_f16 v3, |v0|", f16, lambda a, b, c: f16(f32(abs(a) ** -0.5))[:, :1]),
]  # fmt: skip


@pytest.mark.sample(20)
@pytest.mark.parametrize(
    ("body", "dtype", "definition"), DEFINITIONS, ids=[body.split()[0] for body, *_ in DEFINITIONS]
)
def test_a_vector_instruction_computes_its_definition(body, dtype, definition, rng):
    shape = (5, 64, 4 // np.dtype(dtype).itemsize)
    if np.issubdtype(dtype, np.integer):
        registers = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)
        operands = registers[:3].astype(np.int64)
    else:
        registers = rng.normal(0, 8, shape).astype(dtype)
        operands = registers[:3].astype(np.float64)
    got = on_registers(body, registers.reshape(5, -1))[3:].T.copy().view(np.uint8)
    expected = np.ascontiguousarray(definition(*operands)).view(np.uint8)
    first = 4 - expected.shape[1] if body.endswith("; high") else 0
    np.testing.assert_array_equal(got[:, first:][:, : expected.shape[1]], expected)
