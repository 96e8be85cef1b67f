"""The MFMA lane maps agree with AMD's matrix instruction calculator, and with the ISA."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from .toolchain import on_registers

LAYOUTS = Path(__file__).parents[3] / "shared" / "data" / "matrix_layouts.json"
DTYPES = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f32": np.float32,
    "xf32": np.float32,
    "i8": np.int8,
    "i32": np.int32,
    "fp8": ml_dtypes.float8_e4m3fnuz,
    "bf8": ml_dtypes.float8_e5m2fnuz,
}


def calculated_layouts():
    if not LAYOUTS.exists():
        return [pytest.param(None, marks=pytest.mark.skip(reason=f"{LAYOUTS.name} is absent"))]
    entries = json.loads(LAYOUTS.read_text())["instructions"]
    return [pytest.param(entry, id=entry["name"]) for entry in entries if entry["arch"] == "cdna3"]


def lay_out(matrix, layout, dtype):
    """The 16 registers that hold a matrix."""
    registers = np.zeros((16, 64, 4 // np.dtype(dtype).itemsize), dtype)
    lane, register, part = np.moveaxis(np.array(layout["loc"])[:, :, 0], -1, 0)
    registers[register, lane, part] = matrix
    return registers.reshape(16, -1).view(np.uint32)


@pytest.mark.parametrize("entry", calculated_layouts())
def test_lane_maps_are_those_of_amds_calculator(entry, rng):
    _, _, result, _, *inputs = entry["name"].split("_")
    m, n, k = entry["M"], entry["N"], entry["K"]
    a, b, c = (rng.integers(-7, 8, shape) for shape in [(m, k), (k, n), (m, n)])
    registers = np.concatenate(
        [
            lay_out(a, entry["A"], DTYPES[inputs[0]]),
            lay_out(b, entry["B"], DTYPES[inputs[-1]]),
            lay_out(c, entry["D"], DTYPES[result]),
        ]
    )
    va, vb, vd = (f"v[{16 * i}:{16 * i + entry[name]['regs'] - 1}]" for i, name in enumerate("ABD"))
    got = on_registers(f"{entry['name']} {vd}, {va}, {vb}, {vd}", registers, "gfx942")
    np.testing.assert_array_equal(got[32:], lay_out(a @ b + c, entry["D"], DTYPES[result]))


def floats(rng, rows):
    return rng.integers(-9, 10, (rows, 64)).astype(np.float32)


@pytest.mark.parametrize(
    ("modifiers", "a_lane", "b_lane"),
    [
        ("", lambda lane: lane, lambda lane: lane),
        ("cbsz:2 abid:1", lambda lane: lane % 16 + 16, lambda lane: lane),
        ("blgp:2", lambda lane: lane, lambda lane: lane % 32 + 32),
        ("blgp:3", lambda lane: lane, lambda lane: (lane + 16) % 64),
        ("blgp:7", lambda lane: lane, lambda lane: lane % 16 + 48),
    ],
)
def test_blocks_are_independent_products_that_can_be_broadcast(modifiers, a_lane, b_lane, rng):
    registers = floats(rng, 18)
    a, b = registers[16, a_lane(np.arange(64))], registers[17, b_lane(np.arange(64))]
    got = on_registers(f"v_mfma_f32_16x16x1_4b_f32 v[0:15], v16, v17, 0 {modifiers}", registers)
    # D[block][i][j] is in register 4 * block + i % 4 of lane 16 * (i // 4) + j.
    d = got[:16].view(np.float32).reshape(4, 4, 4, 16).swapaxes(1, 2).reshape(4, 16, 16)
    np.testing.assert_array_equal(d, a.reshape(4, 16, 1) * b.reshape(4, 1, 16))


def test_sixteen_blocks_lie_side_by_side(rng):
    registers = floats(rng, 6)
    got = on_registers("v_mfma_f32_4x4x1_16b_f32 v[0:3], v4, v5, 1.0", registers)
    d = got[:4].view(np.float32).reshape(4, 16, 4).swapaxes(0, 1)
    a, b = registers[4:]
    np.testing.assert_array_equal(d, a.reshape(16, 4, 1) * b.reshape(16, 1, 4) + 1)


def test_f64_rows_are_interleaved_and_operands_can_be_negated(rng):
    values = rng.integers(-9, 10, (6, 64)).astype(np.float64)
    registers = values.view(np.uint32).reshape(6, 64, 2).swapaxes(1, 2).reshape(12, 64)
    body = "v_mfma_f64_16x16x4_f64 v[0:7], v[8:9], v[10:11], v[0:7] neg:[1,0,0]"
    got = on_registers(body, registers)[:8].reshape(4, 2, 64).swapaxes(1, 2).copy().view(np.float64)
    c, a, b = values[:4].reshape(16, 16), values[4].reshape(4, 16).T, values[5].reshape(4, 16)
    np.testing.assert_array_equal(got.reshape(16, 16), c - a @ b)


def test_operands_may_be_in_agprs_and_exec_is_ignored(rng):
    registers = floats(rng, 6)
    expected = on_registers("v_mfma_f32_16x16x4_f32 v[0:3], v4, v5, 0", registers)
    body = """
        v_accvgpr_write_b32 a8, v4
        v_accvgpr_mov_b32 a9, a8
        s_mov_b64 exec, 1
        s_nop 0
        v_mfma_f32_16x16x4_f32 a[0:3], a9, v5, 0
        s_mov_b64 exec, -1
        s_nop 8
    """ + "\n".join(f"v_accvgpr_read_b32 v{i}, a{i}" for i in range(4))
    np.testing.assert_array_equal(on_registers(body, registers), expected)
