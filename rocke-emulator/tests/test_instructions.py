"""Instructions that emulators are known to get wrong, against the ISA manual's definitions."""

import ml_dtypes
import numpy as np
import pytest

from rocke_emulator import KernelFault

from .toolchain import LANES, buffer_over_memory, on_registers

LANE = LANES.astype(int)
COLUMN = LANE % 16


@pytest.fixture
def v(rng):
    """Random contents for v0 to v7."""
    return rng.integers(0, 2**32, (8, 64), np.uint32)


@pytest.mark.sample(4)
@pytest.mark.parametrize(
    ("control", "source"),
    [
        ("quad_perm:[3,0,0,2]", LANE // 4 * 4 + np.tile([3, 0, 0, 2], 16)),
        ("row_shl:3", np.where(COLUMN < 13, LANE + 3, -1)),
        ("row_shr:5", np.where(COLUMN >= 5, LANE - 5, -1)),
        ("row_ror:4", np.roll(LANE.reshape(4, 16), 4, 1).ravel()),
        ("wave_shl:1", np.append(LANE[1:], -1)),
        ("wave_shr:1", LANE - 1),
        ("wave_rol:1", np.roll(LANE, -1)),
        ("wave_ror:1", np.roll(LANE, 1)),
        ("row_mirror", LANE.reshape(4, 16)[:, ::-1].ravel()),
        ("row_half_mirror", LANE.reshape(8, 8)[:, ::-1].ravel()),
        ("row_bcast:15", np.repeat([-1, 15, 31, 47], 16)),
        ("row_bcast:31", np.repeat([-1, 31], 32)),
        ("row_newbcast:6", np.repeat([6, 22, 38, 54], 16)),
    ],
)
def test_dpp_keeps_or_zeroes_lanes_that_have_no_source(control, source, v):
    body = f"v_mov_b32_dpp v1, v0 {control}\nv_mov_b32_dpp v2, v0 {control} bound_ctrl:1"
    got = on_registers(body, v)
    np.testing.assert_array_equal(got[1], np.where(source >= 0, v[0, source], v[1]))
    np.testing.assert_array_equal(got[2], np.where(source >= 0, v[0, source], 0))


def test_dpp_masks_choose_rows_and_banks(v):
    got = on_registers("v_xor_b32_dpp v1, v0, v2 row_mirror row_mask:0x5 bank_mask:0x2", v)
    written = np.isin(LANE // 16, [0, 2]) & (COLUMN // 4 == 1)
    np.testing.assert_array_equal(got[1], np.where(written, v[0, LANE ^ 15] ^ v[2], v[1]))


def test_sdwa_selects_extends_and_places_bytes(v):
    add = "v_add_u32_sdwa v{}, sext(v0), v1 dst_sel:BYTE_1 dst_unused:UNUSED_{} src0_sel:BYTE_2"
    rests = ["PAD", "SEXT", "PRESERVE"]
    body = "\n".join(f"{add.format(2 + i, rest)} src1_sel:WORD_1" for i, rest in enumerate(rests))
    got = on_registers(body, v)
    byte = ((v[0] >> 16) + (v[1] >> 16)).astype(np.uint8)
    np.testing.assert_array_equal(got[2], byte.astype(np.uint32) << 8)
    np.testing.assert_array_equal(got[3].view(np.int32), byte.view(np.int8).astype(np.int32) << 8)
    np.testing.assert_array_equal(got[4], v[4] & 0xFFFF00FF | got[2])


def test_a_16_bit_result_does_not_carry_into_the_high_half(v):
    body = "v_add_u16 v2, v0, v1\nv_add_u16_sdwa v3, v0, v1 dst_sel:DWORD src0_sel:WORD_1"
    got = on_registers(body, v)
    np.testing.assert_array_equal(got[2:4], [(v[0] + v[1]) % 2**16, ((v[0] >> 16) + v[1]) % 2**16])


def test_permlane_swaps_exchange_the_right_rows(v):
    got = on_registers("v_permlane32_swap_b32 v0, v1\nv_permlane16_swap_b32 v2, v3", v)
    rows = v.reshape(8, 4, 16)
    np.testing.assert_array_equal(got[0], np.concatenate([v[0, :32], v[1, :32]]))
    np.testing.assert_array_equal(got[1], np.concatenate([v[0, 32:], v[1, 32:]]))
    np.testing.assert_array_equal(got[2], rows[[2, 3, 2, 3], [0, 0, 2, 2]].ravel())
    np.testing.assert_array_equal(got[3], rows[[2, 3, 2, 3], [1, 1, 3, 3]].ravel())


def test_the_crossbar_pulls_pushes_and_swizzles(v, rng):
    order = rng.permutation(64)
    v[0] = 4 * order
    body = """
        ds_bpermute_b32 v2, v0, v1 offset:8
        ds_permute_b32 v3, v0, v1
        ds_swizzle_b32 v4, v1 offset:swizzle(SWAP,8)
        ds_swizzle_b32 v5, v1 offset:swizzle(QUAD_PERM,1,1,3,0)
        ds_swizzle_b32 v6, v1 offset:swizzle(ROTATE,0,1)
    """
    got = on_registers(body, v)
    np.testing.assert_array_equal(got[2], v[1, (order + 2) % 64])
    np.testing.assert_array_equal(got[3, order], v[1])
    np.testing.assert_array_equal(got[4], v[1, LANE ^ 8])
    np.testing.assert_array_equal(got[5], v[1].reshape(16, 4)[:, [1, 1, 3, 0]].ravel())
    np.testing.assert_array_equal(got[6], np.roll(v[1].reshape(2, 32), -1, 1).ravel())


def test_lane_reads_and_writes_ignore_exec(v):
    body = """
        s_mov_b64 exec, 0x30
        v_readfirstlane_b32 s10, v0
        v_readlane_b32 s11, v0, 50
        v_writelane_b32 v1, s10, 0
        v_writelane_b32 v1, s11, 63
    """
    assert on_registers(body, v)[1].tolist() == [v[0, 4], *v[1, 1:63], v[0, 50]]


def test_bf16_rounds_to_nearest_even(v):
    v[0, ::2] = v[0, ::2] & 0xBFFF0000 | 0x8000  # Ties.
    v[:2] &= 0xBFFFFFFF  # No NaN, whose payload is not specified.
    got = on_registers("v_cvt_pk_bf16_f32 v2, v0, v1", v)
    expected = v[:2].view(np.float32).T.astype(ml_dtypes.bfloat16, order="C")
    np.testing.assert_array_equal(got[2], expected.view(np.uint32).ravel())


def test_dot_products_sum_their_elements(v, rng):
    halves = rng.integers(-30, 30, (2, 128)).astype(np.float16)
    v[4:6] = halves.view(np.uint32)
    body = """
        v_dot4_i32_i8 v2, v0, v1, 5
        v_dot4_u32_u8 v3, v0, v1, 5
        v_dot2_f32_f16 v6, v4, v5, 1.0
    """
    got = on_registers(body, v)
    for row, dtype in [(2, np.int8), (3, np.uint8)]:
        products = v[:2].view(dtype).astype(int).prod(0)
        np.testing.assert_array_equal(got[row].view(np.int32), products.reshape(64, 4).sum(1) + 5)
    products = halves.astype(float).prod(0)
    np.testing.assert_array_equal(got[6].view(np.float32), products.reshape(64, 2).sum(1) + 1)


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("exp", np.exp2),
        ("log", np.log2),
        ("rsq", lambda x: x**-0.5),
        ("sin", lambda x: np.sin(2 * np.pi * x)),
        ("cos", lambda x: np.cos(2 * np.pi * x)),
        ("fract", lambda x: x % 1),
    ],
)
def test_transcendentals_are_within_an_ulp(name, function, rng):
    x = rng.uniform(0.01, 20, (1, 64)).astype(np.float32)
    got = on_registers(f"v_{name}_f32 v0, v0", x).view(np.float32)
    np.testing.assert_allclose(got, function(x.astype(float)), rtol=2**-23)


def test_subnormals_are_flushed_when_the_mode_says_so():
    x = np.full((3, 64), 1e-40, np.float32)
    body = """
        v_add_f32 v1, v0, v0
        s_setreg_imm32_b32 hwreg(HW_REG_MODE, 4, 2), 0
        v_add_f32 v2, v0, v0
    """
    assert on_registers(body, x).view(np.float32)[1:, 0].tolist() == [2 * x[0, 0], 0]


def test_buffer_accesses_are_range_checked_dword_by_dword(v):
    memory = np.arange(1, 41, dtype=np.uint32)
    v[0] = 16 * LANES
    v[0, 1] = 0x80000000
    body = """
        buffer_load_dwordx4 v[4:7], v0, s[8:11], 0 offen
        buffer_store_dwordx2 v[2:3], v0, s[8:11], 0 offen offset:4
    """
    got = on_registers(buffer_over_memory(4 * 10) + body, v, memory=memory)
    assert got[4:].T.tolist() == [[1, 2, 3, 4], [0] * 4, [9, 10, 0, 0], *[[0] * 4] * 61]
    assert memory.tolist() == [1, v[2, 0], v[3, 0], *range(4, 10), v[2, 2], *range(11, 41)]


def test_a_negative_buffer_offset_comes_back_in_range_with_the_immediate(v):
    memory = np.arange(1, 65, dtype=np.uint32)
    v[0] = 4 * LANES - 24
    body = "buffer_load_dword v1, v0, s[8:11], 0 offen offset:20"
    got = on_registers(buffer_over_memory(256) + body, v, memory=memory)
    assert got[1].tolist() == list(range(64))


@pytest.mark.parametrize(("suffix", "dwords", "pitch"), [("", 1, 1), ("x3", 3, 4), ("x4", 4, 4)])
def test_a_load_to_lds_moves_both_addresses_and_zeroes_what_is_out_of_range(
    suffix, dwords, pitch, v
):
    memory = np.arange(1, 301, dtype=np.uint32)
    v[0] = np.where(LANES == 5, 0x80000000, 16 * (63 - LANES))
    v[1] = 16 * LANES
    body = f"""
        ds_write_b128 v1, v[4:7] offset:96
        s_waitcnt lgkmcnt(0)
        s_mov_b32 m0, 64
        s_bitset0_b64 exec, 9
        buffer_load_dword{suffix} v0, s[8:11], 0 offen offset:32 lds
        s_mov_b64 exec, -1
        s_waitcnt vmcnt(0)
        ds_read_b128 v[4:7], v1 offset:96
    """
    got = on_registers(buffer_over_memory(1200) + body, v, memory=memory)
    lds = v[4:].T.flatten()
    for lane in set(range(64)) - {9}:
        loaded = 0 if lane == 5 else memory[8 + 4 * (63 - lane) :][:dwords]
        lds[pitch * lane :][:dwords] = loaded
    np.testing.assert_array_equal(got[4:].T.ravel(), lds)


def test_the_transposing_read_gives_each_lane_a_column(v):
    v[0] = 8 * LANES
    got = on_registers("ds_write_b64 v0, v[2:3]\nds_read_b64_tr_b16 v[4:5], v0", v)
    written, read = (rows.T.copy().view(np.uint16) for rows in (v[2:4], got[4:6]))
    np.testing.assert_array_equal(read.reshape(4, 16, 4), written.reshape(4, 4, 16).swapaxes(1, 2))


def test_paired_and_half_lds_accesses_scale_their_offsets(v):
    body = """
        ds_write2st64_b32 v255, v0, v1 offset0:1 offset1:3
        ds_read2_b32 v[2:3], v255 offset0:192 offset1:64
        ds_write_b16_d16_hi v255, v0
        ds_read_i16 v4, v255
        ds_read_u8_d16_hi v5, v255
    """
    got = on_registers(body, v)
    np.testing.assert_array_equal(got[2:4], v[[1, 0]])
    np.testing.assert_array_equal(got[4].view(np.int32), v[0].view(np.int32) >> 16)
    np.testing.assert_array_equal(got[5], v[0] & 0xFF0000)


def test_compare_and_swap_takes_opposite_orders_in_the_two_memories(v):
    v[1, ::2] = v[0, ::2]
    memory = v[0].copy()
    body = """
        ds_write_b32 v255, v0
        ds_cmpst_rtn_b32 v4, v255, v1, v2
        ds_read_b32 v5, v255
        v_mov_b32 v3, v1
        global_atomic_cmpswap v6, v255, v[2:3], s[6:7] sc0
    """
    got = on_registers(body, v, memory=memory)
    np.testing.assert_array_equal(got[[4, 6]], v[[0, 0]])
    np.testing.assert_array_equal([got[5], memory], [np.where(LANE % 2, v[0], v[2])] * 2)


@pytest.mark.parametrize(
    ("body", "arch", "kind", "words"),
    [
        (".long 0xfc000000", "gfx950", "illegal_instruction", "0xfc000000 is not legal"),
        (".long 0xd9c60000, 0", "gfx942", "illegal_instruction", "lacks it.*ds_read_b64_tr_b16"),
        (".long 0xe05d1000, 0x80020000", "gfx942", "illegal_instruction", "buffer_load_dwordx4"),
        ("v_cubeid_f32 v0, v0, v0, v0", "gfx950", "unsupported_instruction", "v_cubeid_f32"),
        (
            "s_mov_b64 exec, 1\nds_read_b64_tr_b16 v[0:1], v255",
            "gfx950",
            "illegal_instruction",
            "EXEC",
        ),
        (
            "s_setreg_imm32_b32 hwreg(HW_REG_MODE, 0, 2), 3",
            "gfx950",
            "unsupported_instruction",
            "nearest",
        ),
        ("s_branch 5000", "gfx950", "illegal_instruction", "no instruction starts"),
        ("s_trap 2", "gfx950", "trap", "trap 2"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(body, arch, kind, words, v):
    with pytest.raises(KernelFault, match=f"(?s){words}") as fault:
        on_registers(body, v, arch)
    assert fault.value.kind == kind
