"""The vector instructions that come in families, each member against NumPy."""

import itertools
import math
import operator
from fractions import Fraction

import numpy as np
import pytest

from .toolchain import LANES, on_registers

RELATIONS = {name: getattr(operator, name) for name in ("lt", "eq", "le", "gt", "ge")}
INTEGER_TESTS = {**RELATIONS, "ne": operator.ne, "f": lambda a, b: a < a, "t": lambda a, b: a == a}
FLOAT_TESTS = {
    **RELATIONS,
    "lg": lambda a, b: (a < b) | (a > b),
    "o": lambda a, b: (a == a) & (b == b),
    "f": lambda a, b: a < a,
}
FLOAT_TESTS |= {
    {"o": "u", "f": "tru"}.get(name, f"n{name}"): lambda a, b, test=test: ~test(a, b)
    for name, test in FLOAT_TESTS.items()
}


def each_result(bodies, operands):
    """Run instructions on {a}, {b} and {c}, and return what each leaves in {d}, by lane.

    A type of 16 bits has two elements a lane. {d} starts as {c}.
    """
    dwords = max(operands.itemsize // 4, 1)
    registers = np.zeros((6 + 2 * len(bodies), 64), np.uint32)
    for index, operand in enumerate([*operands, *[operands[2]] * len(bodies)]):
        registers[2 * index :][:dwords] = operand.reshape(64, -1).view(np.uint32).T
    a, b, c, *results = (f"v[{n}:{n + dwords - 1}]" for n in range(0, len(registers), 2))
    lines = (body.format(a=a, b=b, c=c, d=d) for body, d in zip(bodies, results, strict=True))
    got = on_registers("\n".join(lines), registers)[6:].reshape(-1, 2, 64)[:, :dwords]
    return dict(zip(bodies, got.swapaxes(1, 2).copy().view(operands.dtype), strict=True))


def dtype_of(name):
    return np.dtype(f"{name[0]}{int(name[1:]) // 8}")


def lanes_where(name, dtype):
    """Instructions that put a comparison's result in {d}. v_cmpx's is taken from EXEC."""
    move = "v_mov_b64" if dtype.itemsize == 8 else "v_mov_b32"
    choose = "" if name.startswith("v_cmpx") else "s_mov_b64 exec, vcc\n"
    return f"{move} {{d}}, 0\n{name}\n{choose}{move} {{d}}, 1\ns_mov_b64 exec, -1"


@pytest.mark.parametrize("kind", [f"{letter}{bits}" for letter in "iuf" for bits in (16, 32, 64)])
def test_every_comparison(kind):
    dtype = dtype_of(kind)
    if dtype.kind == "f":
        tests, edges = FLOAT_TESTS, [0, -0.0, 1, -1, 2.5, np.inf, -np.inf, np.nan]
    else:
        info = np.iinfo(dtype)
        tests, edges = INTEGER_TESTS, [0, 1, 2, 255, info.max // 2 + 1, info.max, info.min, -1]
    edges = np.concatenate([np.array([edge]).astype(dtype) for edge in edges])
    a, b = edges[LANES // 8], edges[LANES % 8]
    bodies = {
        lanes_where(f"{family}_{name}_{kind} vcc, {{a}}, {{b}}", dtype): test
        for family, (name, test) in itertools.product(("v_cmp", "v_cmpx"), tests.items())
    }
    operands = np.repeat([a, b, b], max(4 // dtype.itemsize, 1), 1)
    for body, got in each_result(list(bodies), operands).items():
        np.testing.assert_array_equal(got[:, 0] != 0, bodies[body](a, b), body)


@pytest.mark.parametrize("kind", ["f16", "f32", "f64"])
def test_a_class_test_has_one_bit_for_each_kind_of_number(kind):
    dtype = dtype_of(kind)
    bits, tiny = f"u{dtype.itemsize}", np.finfo(dtype).smallest_subnormal
    kinds = np.array([np.inf, np.nan, -np.inf, -1, -tiny, -0.0, 0, tiny, 1, np.inf], dtype)
    kinds.view(bits)[0] += 1  # A signalling NaN.
    operands = np.repeat([kinds[LANES % 10]] * 3, max(4 // dtype.itemsize, 1), 1)
    bodies = [
        lanes_where(f"v_mov_b32 v200, {1 << n}\nv_cmp_class_{kind} vcc, {{a}}, v200", dtype)
        for n in range(10)
    ]
    for n, got in enumerate(each_result(bodies, operands).values()):
        np.testing.assert_array_equal(got[:, 0] != 0, n == LANES % 10)


def assert_definitions(definitions, operands, wide):
    """A definition takes the operands as `wide`. Only a packed result has a second element."""

    def spelled(name, define):
        sources = ", ".join(["{a}", "{b}", "{c}"][: define.__code__.co_argcount])
        mnemonic, _, modifier = name.partition(" ")
        return f"{mnemonic} {{d}}, {sources} {modifier}"

    bodies = {spelled(name, define): define for name, define in definitions.items()}
    for body, got in each_result(list(bodies), operands).items():
        define, used = bodies[body], 2 if "v_pk_" in body else 1
        with np.errstate(invalid="ignore"):
            exact = define(*operands.astype(wide)[: define.__code__.co_argcount])
        if wide is object:
            exact = (exact % 2 ** (8 * got.itemsize)).astype(np.uint64)
        np.testing.assert_array_equal(got[:, :used], exact.astype(got.dtype)[:, :used], body)


@pytest.mark.parametrize("kind", ["i16", "u16", "i32", "u32"])
def test_integer_arithmetic_wraps_or_saturates(kind, rng):
    info, (sign, bits) = np.iinfo(dtype_of(kind)), (kind[0], int(kind[1:]))

    def clamped(values):
        return values.clip(info.min, info.max)

    def low_24(values):
        return (values + 2**23) % 2**24 - 2**23 if sign == "i" else values % 2**24

    shift = "ashrrev_i" if sign == "i" else "lshrrev_b"
    packable = {
        f"add_{kind}": lambda a, b: a + b,
        f"sub_{kind}": lambda a, b: a - b,
        f"add_{kind} clamp": lambda a, b: clamped(a + b),
        f"sub_{kind} clamp": lambda a, b: clamped(a - b),
        f"min_{kind}": lambda a, b: np.minimum(a, b),
        f"max_{kind}": lambda a, b: np.maximum(a, b),
        f"mul_lo_u{bits}": lambda a, b: a * b,
        f"lshlrev_b{bits}": lambda a, b: b << a % bits,
        f"{shift}{bits}": lambda a, b: b >> a % bits,
    }
    definitions = {
        f"v_subrev_u{bits}": lambda a, b: b - a,
        f"v_min3_{kind}": lambda a, b, c: np.sort([a, b, c], 0)[0],
        f"v_med3_{kind}": lambda a, b, c: np.sort([a, b, c], 0)[1],
        f"v_max3_{kind}": lambda a, b, c: np.sort([a, b, c], 0)[2],
    }
    if bits == 16:
        packable[f"mad_{kind}"] = definitions[f"v_mad_legacy_{kind}"] = lambda a, b, c: a * b + c
        packable[f"mad_{kind} clamp"] = lambda a, b, c: clamped(a * b + c)
        definitions |= {f"v_pk_{name}": define for name, define in packable.items()}
    else:
        definitions |= {
            f"v_mul_hi_{kind}": lambda a, b: a * b >> 32,
            f"v_mul_{kind}_{sign}24": lambda a, b: low_24(a) * low_24(b),
            f"v_mul_hi_{kind}_{sign}24": lambda a, b: low_24(a) * low_24(b) >> 32,
            f"v_mad_{kind}_{sign}24": lambda a, b, c: low_24(a) * low_24(b) + c,
        }
    definitions |= {f"v_{name}": define for name, define in packable.items()}
    operands = rng.integers(info.min, info.max, (3, 64, 32 // bits), info.dtype)
    assert_definitions(definitions, operands, object)


def test_bytes_are_averaged_and_their_distances_summed(rng):
    def split(word):
        return np.array([word >> shift & 255 for shift in (0, 8, 16, 24)])

    def joined(parts):
        return sum(part << 8 * i for i, part in enumerate(parts))

    definitions = {
        "v_lerp_u8": lambda a, b, c: joined((split(a) + split(b) + split(c) % 2) // 2),
        "v_sad_hi_u8": lambda a, b, c: (sum(abs(split(a) - split(b))) << 16) + c,
        "v_msad_u8": lambda a, b, c: sum(abs(split(a) - split(b)) * (split(b) != 0)) + c,
        "v_sad_u16": lambda a, b, c: abs(a % 2**16 - b % 2**16) + abs((a >> 16) - (b >> 16)) + c,
        "v_sad_u32": lambda a, b, c: abs(a - b) + c,
        "v_prng_b32": lambda a: a << 1 ^ 197 * (a >> 31),
    }
    operands = rng.integers(0, 256, (3, 64, 4), np.uint8) * (rng.random((3, 64, 4)) < 0.8)
    assert_definitions(definitions, operands.view(np.uint32), object)


@pytest.mark.parametrize("kind", ["f16", "f32", "f64"])
def test_floating_point_arithmetic_is_rounded_once(kind, rng):
    definitions = {
        "add": lambda a, b: a + b,
        "mul": lambda a, b: a * b,
        "min": lambda a, b: np.fmin(a, b),
        "max": lambda a, b: np.fmax(a, b),
        "fma": lambda a, b, c: a * b + c,
    }
    packed = {f"v_pk_{name}_f16": define for name, define in definitions.items()}
    definitions |= {
        "trunc": lambda a: np.trunc(a),
        "ceil": lambda a: np.ceil(a),
        "floor": lambda a: np.floor(a),
        "rndne": lambda a: np.rint(a),
        "fract": lambda a: a - np.floor(a),
        "frexp_mant": lambda a: np.frexp(a)[0],
        "sqrt": lambda a: np.sqrt(a),
    }
    if kind != "f64":
        definitions |= {
            "sub": lambda a, b: a - b,
            "subrev": lambda a, b: b - a,
            "min3": lambda a, b, c: np.fmin(np.fmin(a, b), c),
            "max3": lambda a, b, c: np.fmax(np.fmax(a, b), c),
        }
    definitions = {f"v_{name}_{kind}": define for name, define in definitions.items()}
    # Multiples of 1/32, so that float64 holds every sum and product exactly.
    operands = rng.integers(-500, 500, (3, 64, 2 if kind == "f16" else 1)) / 32
    operands[0, 0] = operands[1, 1] = np.nan
    definitions |= packed if kind == "f16" else {}
    assert_definitions(definitions, operands.astype(dtype_of(kind)), np.float64)


def test_a_packed_multiply_accumulates_into_both_halves(rng):
    operands = rng.normal(0, 4, (3, 64, 2)).astype(np.float16)
    [got] = each_result(["v_pk_fmac_f16 {d}, {a}, {b}"], operands).values()
    a, b, c = operands.astype(np.float64)
    np.testing.assert_array_equal(got, np.float16(a * b + c))


@pytest.mark.parametrize(("kind", "lowest"), [("i16", -1), ("u16", 0)])
def test_a_normalised_integer_spans_the_unit_range(kind, lowest, rng):
    operands = rng.normal(0, 1, (3, 64, 2)).astype(np.float16)
    widen = "v_cvt_f32_f16 v200, {a}\nv_cvt_f32_f16 v201, {b}\n"
    bodies = [
        f"v_cvt_pknorm_{kind}_f16 {{d}}, {{a}}, {{b}}",
        f"{widen}v_cvt_pknorm_{kind}_f32 {{d}}, v200, v201",
        f"v_cvt_norm_{kind}_f16 {{d}}, {{a}}",
    ]
    *pairs, single = (got.view(dtype_of(kind)) for got in each_result(bodies, operands).values())
    expected = np.rint(
        np.float64(operands[:2, :, 0].T).clip(lowest, 1) * np.iinfo(single.dtype).max
    )
    np.testing.assert_array_equal(pairs, [expected] * 2)
    np.testing.assert_array_equal(single[:, 0], expected[:, 0])


def test_segments_of_two_over_pi_reduce_a_huge_angle(rng):
    angles = np.ldexp(rng.uniform(1, 2, 64), np.linspace(30, 1023, 64).astype(int))
    bodies = [f"v_trig_preop_f64 {{d}}, {{a}}, {segment}" for segment in range(3)]
    segments = np.hstack(list(each_result(bodies, np.array([angles] * 3)).values()))
    for angle, parts in zip(angles, segments, strict=True):
        scale = 2**128 if angle >= 2.0 ** (1968 - 1023) else 1
        quarter_turns = Fraction(angle) * sum(map(Fraction, parts)) / scale % 4
        assert math.sin(quarter_turns * math.pi / 2) == pytest.approx(math.sin(angle), abs=1e-14)
