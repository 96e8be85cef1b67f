"""The scalar ALU, against the ISA's definitions written with Python's integers."""

import itertools
import operator
import re

import numpy as np
import pytest

import rocke_emulator

from .toolchain import assemble

ONES = 2**64 - 1
EDGES = [0, 1, 2, 31, 0x40004, 0x8000, 2**31 - 1, 2**31, 2**32 - 1, 2**32 - 3, 2**32, 2**63, ONES]
OLD = 0x0123456789ABCDEF
RELATIONS = {"eq": "eq", "lg": "ne", "lt": "lt", "le": "le", "gt": "gt", "ge": "ge"}
LOGIC = {
    "and": lambda a, b: a & b,
    "or": lambda a, b: a | b,
    "xor": lambda a, b: a ^ b,
    "andn2": lambda a, b: a & ~b,
    "orn2": lambda a, b: a | ~b,
    "nand": lambda a, b: ~(a & b),
    "nor": lambda a, b: ~(a | b),
    "xnor": lambda a, b: ~(a ^ b),
}


def signed(value, bits=32):
    return (value + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


def nonzero(value, bits=32):
    return value, value % 2**bits != 0


def carried(value):
    return value, not 0 <= value < 2**32


def overflowed(value):
    return value, value != signed(value)


def quads(value):
    return [value >> shift & 15 != 0 for shift in range(0, 64, 4)]


def of_both_widths(n):
    def text(value):
        return f"{value % 2**n:0{n}b}"

    def field(value, control, convert):
        width = min(control >> 16 & 127, n)
        return nonzero(convert((value >> control % n) % 2**width, width) if width else 0, n)

    yield from {
        f"s_{name}_b{n} D, A, B": lambda a, b, c, f=f: nonzero(f(a, b), n)
        for name, f in LOGIC.items()
    }.items()
    yield from {
        f"s_cmov_b{n} D, A": lambda a, b, c: (a if c else OLD, c),
        f"s_cselect_b{n} D, A, B": lambda a, b, c: (a if c else b, c),
        f"s_not_b{n} D, A": lambda a, b, c: nonzero(~a, n),
        f"s_lshl_b{n} D, A, b": lambda a, b, c: nonzero(a << b % n, n),
        f"s_lshr_b{n} D, A, b": lambda a, b, c: nonzero(a >> b % n, n),
        f"s_ashr_i{n} D, A, b": lambda a, b, c: nonzero(signed(a, n) >> b % n, n),
        f"s_bfm_b{n} D, a, b": lambda a, b, c: (2 ** (a % n) - 1 << b % n, c),
        f"s_bfe_u{n} D, A, b": lambda a, b, c: field(a, b, lambda x, _: x),
        f"s_bfe_i{n} D, A, b": lambda a, b, c: field(signed(a, n), b, signed),
        f"s_brev_b{n} D, A": lambda a, b, c: (int(text(a)[::-1], 2), c),
        f"s_bcnt0_i32_b{n} d, A": lambda a, b, c: nonzero(text(a).count("0")),
        f"s_bcnt1_i32_b{n} d, A": lambda a, b, c: nonzero(text(a).count("1")),
        f"s_ff0_i32_b{n} d, A": lambda a, b, c: (text(a)[::-1].find("0"), c),
        f"s_ff1_i32_b{n} d, A": lambda a, b, c: (text(a)[::-1].find("1"), c),
        f"s_flbit_i32_b{n} d, A": lambda a, b, c: (text(a).find("1"), c),
        f"s_flbit_i32{'_i64' * (n == 64)} d, A":
            lambda a, b, c: (text(a).find("10"[a >> n - 1]), c),
        f"s_bitset0_b{n} D, a": lambda a, b, c: (OLD & ~(1 << a % n), c),
        f"s_bitset1_b{n} D, a": lambda a, b, c: (OLD | 1 << a % n, c),
        f"s_bitcmp0_b{n} A, b": lambda a, b, c: (OLD, not a >> b % n & 1),
        f"s_bitcmp1_b{n} A, b": lambda a, b, c: (OLD, a >> b % n & 1),
        f"s_wqm_b{n} D, A":
            lambda a, b, c: nonzero(sum(15 * q << 4 * i for i, q in enumerate(quads(a))), n),
        f"s_quadmask_b{n} D, A":
            lambda a, b, c: nonzero(sum(q << i for i, q in enumerate(quads(a)))),
        # M0 is 2, and each operand lies two registers after the one before.
        f"s_movrels_b{n} D, A": lambda a, b, c: (b, c),
        f"s_movreld_b{n} B, A": lambda a, b, c: (a, c),
    }.items()  # fmt: skip


def comparisons():
    for (name, relation), sign in itertools.product(RELATIONS.items(), "iu"):
        holds, read = getattr(operator, relation), signed if sign == "i" else int
        constant = signed(0x8000, 16) if sign == "i" else 0x8000
        yield (
            f"s_cmp_{name}_{sign}32 a, b",
            lambda a, b, c, holds=holds, read=read: (OLD, holds(read(a), read(b))),
        )
        yield (
            f"s_cmpk_{name}_{sign}32 a, 0x8000",
            lambda a, b, c, holds=holds, read=read, k=constant: (OLD, holds(read(a), k)),
        )


def changes_of_exec():
    """EXEC starts as b. The first form shows what is saved, and the second the new EXEC."""
    logic = {**LOGIC, "andn1": lambda a, b: ~a & b, "orn1": lambda a, b: ~a | b}
    for name, f in logic.items():
        body = f"s_mov_b64 exec, B\ns_{name}_saveexec_b64 D, A"
        yield body, lambda a, b, c, f=f: (b, f(a, b) & ONES != 0)
        yield f"{body}\ns_mov_b64 D, exec", lambda a, b, c, f=f: nonzero(f(a, b), 64)
    for name in ("andn1", "andn2"):
        body = f"s_mov_b64 exec, B\ns_{name}_wrexec_b64 D, A"
        yield body, lambda a, b, c, f=logic[name]: nonzero(f(a, b), 64)


# From the sources and SCC to the result and SCC. The destination starts as OLD. A lower-case
# operand has 32 bits, and an upper-case one the instruction's width.
DEFINITIONS = {
    **dict(itertools.chain(*map(of_both_widths, (32, 64)), comparisons(), changes_of_exec())),
    "s_add_u32 d, a, b": lambda a, b, c: carried(a + b),
    "s_sub_u32 d, a, b": lambda a, b, c: carried(a - b),
    "s_addc_u32 d, a, b": lambda a, b, c: carried(a + b + c),
    "s_subb_u32 d, a, b": lambda a, b, c: carried(a - b - c),
    **{f"s_lshl{n}_add_u32 d, a, b": lambda a, b, c, n=n: carried((a << n) + b)
       for n in (1, 2, 3, 4)},
    "s_add_i32 d, a, b": lambda a, b, c: overflowed(signed(a) + signed(b)),
    "s_sub_i32 d, a, b": lambda a, b, c: overflowed(signed(a) - signed(b)),
    "s_mov_b32 d, a\ns_addk_i32 d, 0xfffe": lambda a, b, c: overflowed(signed(a) - 2),
    "s_mov_b32 d, a\ns_mulk_i32 d, 0xfffe": lambda a, b, c: (-2 * a, c),
    "s_cmovk_i32 d, 0xfffe": lambda a, b, c: (-2 if c else OLD, c),
    "s_mul_hi_u32 d, a, b": lambda a, b, c: (a * b >> 32, c),
    "s_mul_hi_i32 d, a, b": lambda a, b, c: (signed(a) * signed(b) >> 32, c),
    "s_min_u32 d, a, b": lambda a, b, c: (min(a, b), a < b),
    "s_max_u32 d, a, b": lambda a, b, c: (max(a, b), a >= b),
    "s_min_i32 d, a, b": lambda a, b, c: (min(a, b, key=signed), signed(a) < signed(b)),
    "s_max_i32 d, a, b": lambda a, b, c: (max(a, b, key=signed), signed(a) >= signed(b)),
    "s_abs_i32 d, a": lambda a, b, c: nonzero(abs(signed(a))),
    "s_absdiff_i32 d, a, b": lambda a, b, c: nonzero(abs(signed(a - b))),
    "s_sext_i32_i8 d, a": lambda a, b, c: (signed(a, 8), c),
    "s_sext_i32_i16 d, a": lambda a, b, c: (signed(a, 16), c),
    "s_pack_ll_b32_b16 d, a, b": lambda a, b, c: (a % 2**16 + (b << 16), c),
    "s_pack_lh_b32_b16 d, a, b": lambda a, b, c: (a % 2**16 + (b >> 16 << 16), c),
    "s_pack_hh_b32_b16 d, a, b": lambda a, b, c: ((a >> 16) + (b >> 16 << 16), c),
    "s_cmp_eq_u64 A, B": lambda a, b, c: (OLD, a == b),
    "s_cmp_lg_u64 A, B": lambda a, b, c: (OLD, a != b),
    "s_bitreplicate_b64_b32 D, a":
        lambda a, b, c: (int("".join(2 * digit for digit in f"{a % 2**32:b}"), 2), c),
    "s_set_gpr_idx_idx a\ns_set_gpr_idx_mode 9\ns_mov_b32 d, m0":
        lambda a, b, c: (9 << 12 | a % 256, c),
}  # fmt: skip


def spelled(body):
    pairs = {"A": 12, "B": 14, "D": 16}
    for letter, first in pairs.items():
        wide = f"s[{first}:{first + 1}]" if "64" in body else f"s{first}"
        body = re.sub(rf"\b{letter}\b", wide, re.sub(rf"\b{letter.lower()}\b", f"s{first}", body))
    return body


@pytest.fixture(scope="module")
def outcomes():
    """The cases (a, b, SCC), and each definition's destination and SCC for each."""
    values = [*EDGES, *map(int, np.random.default_rng(1).integers(0, 2**64, 6, np.uint64))]
    cases = list(itertools.product(values, values, (0, 1)))
    program = f"""
        s_lshl_b32 s3, s2, 5
        s_load_dwordx8 s[20:27], s[4:5], s3
        s_mul_i32 s3, s2, {16 * len(DEFINITIONS)}
        v_mov_b32 v1, s3
        s_waitcnt lgkmcnt(0)
    """
    for body in DEFINITIONS:
        program += f"""
            s_mov_b64 s[12:13], s[20:21]
            s_mov_b64 s[14:15], s[22:23]
            s_mov_b64 s[16:17], s[26:27]
            s_mov_b32 m0, 2
            s_cmp_lg_u32 s24, 0
            {spelled(body)}
            s_mov_b64 exec, 1
            s_cselect_b64 s[18:19], 1, 0
            v_mov_b64 v[4:5], s[16:17]
            v_mov_b64 v[6:7], s[18:19]
            global_store_dwordx4 v1, v[4:7], s[6:7]
            v_add_u32 v1, 16, v1
        """
    inputs = np.uint64([(*case, OLD) for case in cases])
    results = np.zeros((len(cases), len(DEFINITIONS), 2), np.uint64)
    rocke_emulator.run(assemble(program), (len(cases),), (1,), [inputs, results])
    return cases, dict(zip(DEFINITIONS, results.swapaxes(0, 1).tolist(), strict=True))


@pytest.mark.sample(46)
@pytest.mark.parametrize("body", DEFINITIONS)
def test_a_scalar_instruction_computes_its_definition(body, outcomes):
    cases, results = outcomes
    source = 2**64 if "64" in body else 2**32
    destination = 2**32 if " d," in body else source
    for (a, b, scc), got in zip(cases, results[body], strict=True):
        value, flag = DEFINITIONS[body](a % source, b % source, scc)
        assert got == [OLD - OLD % destination + value % destination, flag], (a, b, scc)
