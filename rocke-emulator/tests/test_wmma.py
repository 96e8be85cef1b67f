"""The WMMA lane maps agree with AMD's matrix instruction calculator, and with the CDNA5 ISA."""

import json

import ml_dtypes
import numpy as np
import pytest

from .test_matrix import LAYOUTS
from .toolchain import on_registers

DTYPES = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f32": np.float32,
    "i32": np.int32,
    "iu8": np.int8,
    "iu4": ml_dtypes.int4,
    "fp8": ml_dtypes.float8_e4m3fn,
    "bf8": ml_dtypes.float8_e5m2,
}
ARCHS = {"rdna3": "gfx1151", "rdna4": "gfx1201"}
FIRST = {"A": 0, "B": 16, "C": 32, "D": 40}


def calculated_layouts():
    if not LAYOUTS.exists():
        return [pytest.param(None, marks=pytest.mark.skip(reason=f"{LAYOUTS.name} is absent"))]
    entries = json.loads(LAYOUTS.read_text())["instructions"]
    return [
        pytest.param(entry, id=f"{entry['arch']}-{entry['name']}")
        for entry in entries
        if entry["arch"] in ARCHS and entry["wave"] == 32
    ]


def lay_out(matrix, places, element):
    """The registers of a matrix, from a [lane, register, part] for each copy of each element."""
    values = np.asarray(matrix).astype(DTYPES[element])
    bits = 4 if element == "iu4" else 8 * values.itemsize
    codes = values.view(f"u{values.itemsize}").astype(np.uint32) & np.uint32(2**bits - 1)
    lane, register, part = np.moveaxis(np.array(places, np.uint32), -1, 0)
    registers = np.zeros((register.max() + 1, 32), np.uint32)
    np.bitwise_or.at(registers, (register, lane), codes[..., None] << part * np.uint32(bits))
    return registers


def multiply(arch, name, operands, modifiers=""):
    """Runs it on the registers of A, B and C. Those of D start as zero."""
    registers, names = np.zeros((48, 32), np.uint32), {}
    for role, rows in operands.items():
        registers[FIRST[role] :][: len(rows)] = rows
        last = FIRST[role] + len(rows) - 1
        names[role] = f"v[{FIRST[role]}:{last}]" if len(rows) > 1 else f"v{last}"
    body = f"{name} {names['D']}, {names['A']}, {names['B']}, {names['C']} {modifiers}"
    return on_registers(body, registers, arch)[FIRST["D"] :][: len(operands["D"])]


def assert_product(arch, name, places, depth, rng):
    _, _, sums, _, *inputs = name.split("_")
    c_type, d_type = ("f32", "bf16") if sums == "bf16f32" else (sums, sums)
    a, b, c = (rng.integers(-3, 4, shape) for shape in [(16, depth), (depth, 16), (16, 16)])
    expected = lay_out(a @ b + c, places["D"], d_type)
    operands = {
        "A": lay_out(a, places["A"], inputs[0]),
        "B": lay_out(b, places["B"], inputs[-1]),
        "C": lay_out(c, places["C"], c_type),
        "D": np.zeros_like(expected),
    }
    signed = "neg_lo:[1,1,0]" if sums == "i32" else ""
    np.testing.assert_array_equal(multiply(arch, name, operands, signed), expected)


@pytest.mark.parametrize("entry", calculated_layouts())
def test_lane_maps_are_those_of_amds_calculator(entry, rng):
    places = {role: entry[role]["loc"] for role in "ABD"} | {"C": entry["D"]["loc"]}
    assert_product(ARCHS[entry["arch"]], entry["name"], places, entry["K"], rng)


def places_of(depth, run, per_register):
    """Section 7.12.2 of the CDNA5 ISA: the halves of the wave take runs of the first axis."""
    k, column = np.indices((depth, 16))
    item = k // (2 * run) * run + k % run
    place = [column + 16 * (k // run % 2), item // per_register, item % per_register]
    return np.stack(place, -1)[:, :, None]


@pytest.mark.parametrize(
    ("name", "run", "per_register"),
    [
        ("f32_16x16x4_f32", 2, 1),
        *[(f"{sums}_16x16x32_f16", 8, 2) for sums in ("f32", "f16")],
        *[(f"{sums}_16x16x32_bf16", 8, 2) for sums in ("f32", "bf16", "bf16f32")],
        ("i32_16x16x64_iu8", 8, 4),
        ("f32_16x16x64_fp8_bf8", 8, 4),
        ("f16_16x16x64_bf8_fp8", 8, 4),
        ("f32_16x16x128_bf8_fp8", 8, 4),
        ("f16_16x16x128_fp8_fp8", 8, 4),
    ],
)
def test_gfx1250s_lane_maps_are_those_of_its_manual(name, run, per_register, rng):
    sums, shape = name.split("_")[:2]
    depth = int(shape.split("x")[2])
    b = places_of(depth, run, per_register)
    c, d = (places_of(16, 8, 1 if wide else 2) for wide in ("32" in sums, sums[1:] == "32"))
    places = {"A": b.swapaxes(0, 1), "B": b, "C": c, "D": d}
    assert_product("gfx1250", f"v_wmma_{name}", places, depth, rng)


def filled(count, value, dtype):
    return np.full((count, 32 * 4 // np.dtype(dtype).itemsize), value, dtype).view(np.uint32)


@pytest.mark.parametrize(
    ("modifiers", "c", "expected"),
    [
        ("", 0, 16 * 255 * 254),
        ("neg_lo:[1,0,0]", 0, 16 * -1 * 254),
        ("neg_lo:[0,1,0]", 0, 16 * 255 * -2),
        ("neg_lo:[1,1,0]", 2**31 - 1, -(2**31) + 31),
        ("neg_lo:[1,1,0] clamp", 2**31 - 1, 2**31 - 1),
    ],
)
def test_each_integer_input_has_its_own_sign_and_the_sum_may_saturate(modifiers, c, expected):
    operands = {"A": filled(2, 255, "u1"), "B": filled(2, 254, "u1")}
    operands |= {"C": filled(8, c, "i4"), "D": filled(8, 0, "i4")}
    got = multiply("gfx1201", "v_wmma_i32_16x16x16_iu8", operands, modifiers)
    assert (got.view(np.int32) == expected).all()


@pytest.mark.parametrize(
    ("modifiers", "expected"),
    [("neg_lo:[1,0,0]", -8 + 24 - 5), ("neg_hi:[0,1,1]", 8 - 24 + 5), ("neg_lo:[0,0,1]", 32 + 5)],
)
def test_halves_of_the_inputs_and_c_can_be_negated(modifiers, expected):
    operands = {"A": np.tile(np.float16([1, 3]), (8, 32)).view(np.uint32), "B": filled(8, 1, "f2")}
    operands |= {"C": filled(8, -5, "f4"), "D": filled(8, 0, "f4")}
    got = multiply("gfx1151", "v_wmma_f32_16x16x16_f16", operands, modifiers)
    assert (got.view(np.float32) == expected).all()


def test_on_gfx11_a_16_bit_sum_uses_the_half_that_opsel_picks():
    operands = {"A": filled(8, 1, "f2"), "B": filled(8, 2, "f2"), "D": filled(8, 9, "f2")}
    operands["C"] = np.tile(np.float16([100, 7]), (8, 32)).view(np.uint32)
    got = multiply("gfx1151", "v_wmma_f16_16x16x16_f16", operands, "op_sel:[0,0,1]")
    assert (got.view(np.float16).reshape(-1, 2) == [9, 39]).all()


def test_fp6_meets_fp8_with_a_scale_for_every_16_elements(rng):
    """Section 7.12.6 of the CDNA5 ISA. The scales of B are in the high half of the wave."""
    a = rng.integers(-7, 8, (16, 128)).astype(ml_dtypes.float6_e2m3fn)
    b, scales = rng.integers(-7, 8, (128, 16)), rng.integers(126, 130, (2, 32, 8), np.uint8)
    # By lane: runs of 32 k go to the two halves in turn, and are packed with no gaps.
    codes = a.view(np.uint8).reshape(16, 2, 2, 32).transpose(2, 0, 1, 3).reshape(32, 64, 1)
    bits = np.unpackbits(codes, axis=2, count=6, bitorder="little").reshape(32, -1)
    registers = np.zeros((44, 32), np.uint32)
    registers[:12] = np.packbits(bits, axis=1, bitorder="little").view(np.uint32).T
    registers[16:32] = lay_out(b, places_of(128, 16, 4), "fp8")
    registers[40:] = scales.view(np.uint32).swapaxes(1, 2).reshape(4, 32)
    body = "v_wmma_scale16_f32_16x16x128_f8f6f4 v[32:39], v[0:11], v[16:31], 0, v[40:41], v[42:43]"
    body += " matrix_a_fmt:MATRIX_FMT_FP6 matrix_b_scale:MATRIX_SCALE_ROW1"
    factors = np.exp2(scales - 127.0).repeat(16, axis=2)
    expected = (a.astype(float) * factors[0, :16]) @ (b * factors[1, 16:].T)
    got = on_registers(body, registers, "gfx1250")[32:40]
    np.testing.assert_array_equal(got, lay_out(expected, places_of(16, 8, 1), "f32"))
