"""What the wave32 targets add, against our reading of their manuals, written again in NumPy."""

import ml_dtypes
import numpy as np
import pytest

import rocke
import rocke_emulator
from rocke_emulator import KernelFault

from .toolchain import WAVE32, assemble, compile_for_gpu, on_registers

LANE = np.arange(32, dtype=np.uint32)
ACTIVE = LANE % 3 != 0
SOME_LANES = f"s_mov_b32 exec_lo, {sum(1 << int(lane) for lane in LANE[ACTIVE])}\n"
PICKS = "s_mov_b32 s8, 0x87654321\ns_mov_b32 s9, 0x0fedcba9\n"  # Each lane picks the next.
NEXT_IN_ROW = LANE & 16 | (LANE + 1) % 16


def rows_of(rng, count):
    return rng.integers(0, 2**32, (count, 32), np.uint32)


@pytest.mark.parametrize("arch", WAVE32)
def test_both_operations_of_a_dual_issue_read_before_either_writes(arch, rng):
    rows = rows_of(rng, 2)
    got = on_registers("v_dual_mov_b32 v0, v1 :: v_dual_mov_b32 v1, v0", rows, arch)
    np.testing.assert_array_equal(got, rows[::-1])


@pytest.mark.parametrize("arch", WAVE32)
def test_a_16_bit_operand_is_either_half_and_leaves_the_other_alone(arch, rng):
    halves = rng.integers(-99, 99, (6, 32, 2)).astype(np.float16)
    body = """
        v_add_f16 v0.h, v4.l, v5.h
        v_sub_f16_e64 v1.l, -v4.h, v5.l
        v_fmac_f16 v2.h, v4.h, v5.h
        v_cndmask_b16 v3.h, -|v4.l|, v5.l, null
        v_swap_b16 v4.l, v5.h
    """
    got = on_registers(body, halves.reshape(6, 64), arch).view(np.float16).reshape(6, 32, 2)
    (a_low, a_high), (b_low, b_high) = halves[4:].swapaxes(1, 2).astype(np.float32)
    halves[0, :, 1], halves[1, :, 0] = a_low + b_high, -a_high - b_low
    halves[2, :, 1] = a_high * b_high + halves[2, :, 1]
    halves[3, :, 1], halves[4, :, 0], halves[5, :, 1] = -abs(a_low), b_high, a_low
    np.testing.assert_array_equal(got, halves)


@pytest.mark.sample(4)
@pytest.mark.parametrize(
    ("arch", "body", "source", "from_inactive"),
    [
        ("gfx1151", "v_mov_b32 v0, v1 row_xmask:5", LANE ^ 5, "keep"),
        ("gfx1151", "v_mov_b32 v0, v1 row_share:4 bound_ctrl:1", LANE & 16 | 4, "zero"),
        ("gfx1201", "v_or3_b32 v0, v1, 0, 0 row_ror:15 fi:1", NEXT_IN_ROW, "read"),
        ("gfx1151", "v_mov_b32 v0, v1 dpp8:[7,6,5,4,3,2,1,0]", LANE ^ 7, "zero"),
        ("gfx1250", "v_or3_b32 v0, v1, 0, 0 dpp8:[1,0,3,2,5,4,7,6] fi:1", LANE ^ 1, "read"),
        ("gfx1151", PICKS + "v_permlane16_b32 v0, v1, s8, s9", NEXT_IN_ROW, "keep"),
        (
            "gfx1201",
            PICKS + "v_permlanex16_b32 v0, v1, s8, s9 op_sel:[0,1]",
            NEXT_IN_ROW ^ 16,
            "zero",
        ),
        (
            "gfx1201",
            "v_permlanex16_var_b32 v0, v1, v2 op_sel:[1,0]",
            ~LANE & 16 | (LANE * 4 + 4) % 16,
            "read",
        ),
        ("gfx1151", "ds_bpermute_b32 v0, v2, v1 offset:128", (LANE + 1) % 32, "zero"),
        ("gfx1201", "ds_bpermute_fi_b32 v0, v2, v1", (LANE + 1) % 32, "read"),
        ("gfx1250", "v_permlane_bcast_b32 v0, v1, 11, 8", LANE & 24 | 3, "read"),
        ("gfx1250", "v_permlane_up_b32 v0, v1, 3, 8", LANE - 3 * (LANE % 8 >= 3), "read"),
        ("gfx1250", "v_permlane_down_b32 v0, v1, 3, 16", LANE + 3 * (LANE % 16 < 13), "read"),
        ("gfx1250", "v_permlane_xor_b32 v0, v1, 17, 32", LANE ^ 17, "read"),
    ],
)
def test_lanes_are_exchanged(arch, body, source, from_inactive, rng):
    old, values = rows_of(rng, 2)
    registers = np.stack([old, values, 4 * LANE + 4])
    got = on_registers(SOME_LANES + body, registers, arch, check=False)[0]
    otherwise = {"keep": old, "zero": 0, "read": values[source]}[from_inactive]
    moved = np.where(ACTIVE[source], values[source], otherwise)
    np.testing.assert_array_equal(got, np.where(ACTIVE, moved, old))


def test_masks_take_one_register_and_cmpx_leaves_vcc_alone():
    body = """
        s_mov_b64 vcc, 77
        s_mov_b32 s9, 99
        s_mov_b32 vcc_hi, 88
        v_cmp_gt_u32_e64 s8, 3, v0
        v_add_co_u32 v1, null, v0, -1
        v_cmpx_gt_u32 5, v0
        v_mov_b32 v1, s8
        v_mov_b32 v2, s9
        v_mov_b32 v3, vcc_lo
        v_add_nc_u32_e64 v4, vcc_hi, null
    """
    got = on_registers(body, np.tile(LANE, (5, 1)), "gfx1151")
    assert got[1:, 4].tolist() == [7, 99, 77, 88]
    assert got[1:, 5].tolist() == [4, 5, 5, 5]


def test_each_operand_has_its_own_bank_of_registers(rng):
    rows = rows_of(rng, 3)
    body = """
        s_set_vgpr_msb 0x40
        v_mov_b32 v7, v0
        s_set_vgpr_msb 0x80
        v_mov_b32 v7, v1
        s_set_vgpr_msb 0xc0
        v_mov_b32 v7, v2
        s_set_vgpr_msb 0x39
        v_mad_u32 v0, v7, v7, v7
        s_set_vgpr_msb 0x0c
        ds_store_b32 v255, v7
        s_set_vgpr_msb 0
        ds_load_b32 v1, v255
    """
    got = on_registers(body, rows, "gfx1250")
    np.testing.assert_array_equal(got[:2], [rows[0] * rows[1] + rows[2], rows[2]])


def bf16(*values):
    return int.from_bytes(np.array(values, ml_dtypes.bfloat16).tobytes(), "little")


def f16(*values):
    return int.from_bytes(np.float16(values).tobytes(), "little")


def f32(value):
    return int(np.float32(value).view(np.uint32))


@pytest.mark.sample(8)
@pytest.mark.parametrize(
    ("arch", "body", "sources", "expected"),
    [
        ("gfx1151", "v_dot4_i32_iu8 v0, v1, v2, v3 neg_lo:[1,0,0]", [0xFF02, 0xFF03, 300], 51),
        ("gfx1151", "v_dot8_i32_iu4 v0, v1, v2, v3 neg_lo:[0,1,0]", [0xF2, 0xF3, 10], 1),
        (
            "gfx1151",
            "v_dot2_f32_f16 v0, v1, v2, v3 neg_hi:[1,0,0]",
            [f16(1, 2), f16(3, 5), 0],
            f32(-7),
        ),
        (
            "gfx1151",
            "v_dot2_bf16_bf16 v0.h, v1, v2, v3.h",
            [bf16(1, 2), bf16(3, 5), bf16(0, 4)],
            bf16(0, 17),
        ),
        ("gfx1151", "v_maxmin_f32 v0, v1, v2, v3", [f32(1), f32(5), f32(3)], f32(3)),
        ("gfx1151", "v_minmax_i32 v0, v1, v2, v3", [2**32 - 1, 5, 3], 3),
        ("gfx1151", "v_pk_fmac_f16 v0, 0x40004000, v1", [f16(3, 5)], f16(6, 10)),
        ("gfx1151", "v_alignbit_b32 v0, v1, v2, v3.h", [1, 0, 4 << 16], 1 << 28),
        ("gfx1151", "v_cvt_pk_i16_f32 v0, v1, v2", [f32(-1.5), f32(1e9)], 0x7FFFFFFF),
        ("gfx1151", "s_mov_b32 m0, 2\nv_movrels_b32 v0, v1", [1, 2, 3], 3),
        (
            "gfx1201",
            "v_minimum_f32 v0, v1, v2\nv_cmp_u_f32 vcc_lo, v0, v0\nv_mov_b32 v0, vcc_lo",
            [0, f32(np.nan)],
            2**32 - 1,
        ),
        ("gfx1201", "v_maximumminimum_f32 v0, v1, v2, v3", [f32(1), f32(5), f32(3)], f32(3)),
        ("gfx1201", "v_mul_f32_e64 v0, v1, v2 mul:4", [f32(1.5), f32(2)], f32(12)),
        ("gfx1201", "v_cvt_f32_fp8_e64 v0, v1 byte_sel:1", [0x48403830], f32(1)),
        ("gfx1201", "v_cvt_f32_bf8_e64 v0, v1 byte_sel:2", [0x44403C38], f32(2)),
        ("gfx1201", "v_cvt_pk_f32_fp8 v[0:1], v2.h", [0, 0x48403830], f32(2)),
        ("gfx1201", "v_cvt_pk_fp8_f32 v0.h, v1, v2", [f32(1), f32(2)], 0x40380000),
        ("gfx1201", "v_dot4_f32_fp8_bf8 v0, v1, v2, v3", [0x4038, 0x443C, f32(1)], f32(10)),
        (
            "gfx1201",
            "s_mov_b32 exec_lo, 0\nv_s_exp_f32 s8, 4.0\ns_mov_b32 exec_lo, -1\nv_mov_b32 v0, s8",
            [],
            f32(16),
        ),
        (
            "gfx1201",
            "s_mov_b32 s8, 2.0\ns_fmamk_f32 s8, s8, 3.0, 1.0\nv_mov_b32 v0, s8",
            [],
            f32(7),
        ),
        ("gfx1250", "v_cvt_pk_f16_fp8 v0, v1.h", [0x48403830], f16(2, 4)),
        ("gfx1250", "v_cvt_pk_bf8_f16 v0.h, v1", [f16(1, 2)], 0x403C0000),
        (
            "gfx1250",
            "v_cvt_scale_pk8_bf16_fp8 v[4:7], v[2:3], v1\nv_mov_b32 v0, v7",
            [129, 0, 0x48403830],
            bf16(8, 16),
        ),
        (
            "gfx1250",
            "v_mov_b32 v7, v1\nv_cvt_scalef32_pk8_fp8_f16 v[2:3], v[4:7], 4.0\n"
            "v_lshrrev_b32 v0, 16, v3",
            [f16(4, 8)],
            0x4038,
        ),
        (
            "gfx1250",
            "v_pk_fma_bf16 v0, v1, v2, v3",
            [bf16(1, 2), bf16(3, 5), bf16(1, -1)],
            bf16(4, 9),
        ),
        ("gfx1250", "v_pk_add_bf16 v0, v1, 2.0 op_sel:[0,1]", [bf16(1, 2)], bf16(3, 4)),
        (
            "gfx1250",
            "v_fma_mixhi_bf16 v0, v1, v2, v3 op_sel:[1,0,0] op_sel_hi:[1,0,0]",
            [bf16(1, 2), f32(3), f32(1)],
            bf16(0, 7),
        ),
        ("gfx1250", "v_exp_bf16 v0.h, v1.h", [bf16(0, 3)], bf16(0, 8)),
        ("gfx1250", "v_tanh_f32 v0, v1", [f32(-100)], f32(-1)),
        ("gfx1250", "v_add_min_u32 v0, v1, v2, v3", [2**32 - 1, 5, 77], 77),
        ("gfx1250", "v_pk_add_max_i16 v0, v1, v2, v3", [0x7FFF0001, 0x00010001, 5], 0x7FFF0005),
        (
            "gfx1250",
            "v_add_nc_u64 v[2:3], 0x123456789a, v[2:3]\nv_mov_b32 v0, v3",
            [0, 2**32 - 1, 1],
            0x14,
        ),
        (
            "gfx1250",
            "s_mov_b64 s[8:9], 2\nv_pk_add_f32 v[2:3], v[2:3], s[8:9] op_sel_hi:[1,0]\n"
            "v_mov_b32 v0, v3",
            [0, 0, 0],
            2,
        ),
        ("gfx1250", "s_add_pc_i64 4\nv_mov_b32 v0, 1\nv_add_nc_u32 v0, 2, v0", [], 2),
    ],
)
def test_an_instruction_that_compilers_seldom_pick(arch, body, sources, expected):
    rows = np.uint32([0, *sources])[:, None].repeat(32, 1)
    assert on_registers(body, rows, arch)[0].tolist() == [expected] * 32


@pytest.mark.parametrize(
    ("arch", "body"),
    [
        ("gfx1151", "v_cubeid_f32 v0, v1, v2, v3"),
        ("gfx1151", "ds_add_u32 v0, v1 gds"),
        ("gfx1151", "image_load v0, v0, s[8:15] dmask:1 dim:SQ_RSRC_IMG_1D"),
        ("gfx1201", "v_swmmac_f32_16x16x32_f16 v[0:7], v[8:11], v[12:19], v20"),
        ("gfx1201", "s_round_mode 1"),
        ("gfx1201", "v_add_f16_e64 v0.l, v1.l, v2.l mul:2"),
        ("gfx1250", "tensor_load_to_lds s[8:11], s[12:19]"),
        ("gfx1250", "s_barrier_signal 1"),
        ("gfx1250", "global_store_async_from_lds_b32 v255, v255, s[4:5]"),
        ("gfx1250", "v_cvt_f32_fp8_e64 v0, v1 clamp"),
        ("gfx1250", "v_cvt_scale_pk8_f32_fp8 v[8:15], v[2:3], v1 scale_sel:2"),
    ],
)
def test_what_is_legal_and_lacking_is_refused(arch, body):
    with pytest.raises(KernelFault) as fault:
        on_registers(body, LANE[None], arch)
    assert fault.value.kind == "unsupported_instruction"


def test_a_wave64_kernel_is_refused():
    binary = compile_for_gpu("programs.cpp", "gfx1151", "-O1", "-mwavefrontsize64")
    with pytest.raises(KernelFault, match="wave64") as fault:
        rocke_emulator.run(binary, (1,), (1,), [np.zeros(16, np.int32)], "look_up")
    assert fault.value.kind == "unsupported_instruction"


def test_on_gfx12_a_workgroups_y_and_z_must_fit_16_bits():
    with pytest.raises(rocke.ArgumentError, match="more than 65536 workgroups in y or z"):
        rocke_emulator.run(assemble("s_nop 0", "gfx1201"), (1, 65537), (1,), [None, None])


def resource(arch, records, last):
    """Makes s[8:11] a buffer at s[6:7]."""
    low, third = (records << 25 & 0xFFFFFFFF, records >> 7) if arch == "gfx1250" else (0, records)
    words = f"s_mov_b32 s8, s6\ns_or_b32 s9, s7, {low}\n"
    return words + f"s_mov_b32 s10, {third}\ns_mov_b32 s11, {last}\n"


@pytest.mark.parametrize(
    ("arch", "last", "dwords_in_range"),
    [
        *[(arch, 0x31027000, 37) for arch in WAVE32[:2]],
        ("gfx1151", 0x21027000, 999),  # OOB_SELECT 2 checks nothing.
        ("gfx1201", 0x00027000, 0),  # OOB_SELECT 0 checks against the stride, which is 0.
        ("gfx1201", 0x30000000, 0),  # With no format, it is unbound.
        ("gfx1250", 0, 37),
    ],
)
def test_the_range_check_counts_the_scalar_offset(arch, last, dwords_in_range):
    memory = np.arange(1, 81, dtype=np.uint32)
    body = resource(arch, 4 * 37, last) + "s_mov_b32 s12, 16\n"
    body += "buffer_load_b64 v[0:1], v0, s[8:11], s12 offen offset:8"
    got = on_registers(body, np.stack([8 * LANE, LANE]), arch, memory)
    index = 2 * LANE + 6 + np.arange(2)[:, None]
    np.testing.assert_array_equal(got, np.where(index < dwords_in_range, memory[index], 0))


@pytest.mark.parametrize(
    ("arch", "last", "expected"), [("gfx1201", 0x31027000, 2), ("gfx1250", 0, 0)]
)
def test_a_buffers_offsets_wrap_at_32_bits_except_on_gfx1250(arch, last, expected):
    body = resource(arch, 16, last) + "buffer_load_b32 v0, v0, s[8:11], null offen offset:8"
    got = on_registers(body, np.full((1, 32), -4, np.int32), arch, np.uint32([1, 2, 3, 4]))
    assert (got == expected).all()


def test_on_gfx1250_an_offset_is_signed_and_may_be_scaled():
    memory = np.arange(64, dtype=np.uint32)
    body = "global_load_b32 v0, v0, s[6:7] offset:160 scale_offset"
    np.testing.assert_array_equal(on_registers(body, -LANE[None], "gfx1250", memory)[0], 40 - LANE)


@pytest.mark.parametrize(("arch", "low"), [("gfx1151", 7), ("gfx1201", 7), ("gfx1250", 0)])
def test_a_16_bit_load_keeps_the_other_half_unless_there_is_ecc(arch, low):
    body = "global_load_d16_hi_b16 v0, v255, s[6:7]"
    got = on_registers(body, np.full((1, 32), 7, np.uint32), arch, LANE.copy())
    np.testing.assert_array_equal(got[0], LANE << 16 | low)


@pytest.mark.parametrize(("load", "expected"), [("u8", 0x81), ("i8", -0x7F), ("i16", -0x7D7F)])
def test_scalar_loads_may_be_narrow(load, expected):
    body = f"s_load_{load} s8, s[6:7], 2\ns_wait_kmcnt 0\nv_mov_b32 v0, s8"
    got = on_registers(body, LANE[None], "gfx1201", np.uint8([0, 0, 0x81, 0x82]))
    assert got.view(np.int32)[0, 0] == expected


@pytest.mark.parametrize("size", [1, 4, 8, 16])
def test_a_copy_goes_where_each_lane_says_at_the_far_end_of_the_lds(size, rng):
    source, out = rng.integers(0, 256, (2, 33, 16), np.uint8)
    body = f"""
        v_lshlrev_b32 v1, 4, v0
        v_sub_nc_u32 v2, 327680 - 32, v1
        global_load_async_to_lds_b{8 * size} v2, v1, s[4:5] offset:16
        s_wait_asynccnt 0
        v_add_nc_u32 v2, 327680 - 512, v1
        ds_load_{"u8 v4" if size == 1 else f"b{8 * size} v[4:{3 + size // 4}]"}, v2
        s_wait_dscnt 0
        global_store_b{8 * size} v1, v[4:{3 + max(size // 4, 1)}], s[6:7]
    """
    rocke_emulator.run(assemble(body, "gfx1250", 327680), (1,), (32,), [source, out])
    np.testing.assert_array_equal(out[:32, :size], source[:0:-1, :size])


@pytest.mark.parametrize(
    ("load", "dtype", "readers"),
    [
        ("tr16_b128 v[0:3]", np.uint16, [*range(8), *range(16, 24)]),
        ("tr8_b64 v[0:1]", np.uint8, [0, 1, 2, 3, 8, 9, 10, 11, 16, 17, 18, 19, 24, 25, 26, 27]),
    ],
)
def test_a_transposing_load_is_as_the_manual_draws_it(load, dtype, readers):
    """`readers` are the lanes that read rows 0 to 7 of each k. The others read rows 8 to 15."""
    by_k = np.arange(256, dtype=dtype).reshape(16, 16)
    offsets, size = np.zeros((4, 32), np.uint32), by_k.itemsize
    offsets[0, readers] = 16 * size * np.arange(16)
    offsets[0, np.setdiff1d(LANE, readers)] = 16 * size * np.arange(16) + 8 * size
    got = on_registers(f"global_load_{load}, v0, s[6:7]", offsets, "gfx1250", by_k)
    by_lane = got[: 2 * size].T.copy().view(dtype)
    np.testing.assert_array_equal(np.hstack([by_lane[:16], by_lane[16:]]), by_k.T)
