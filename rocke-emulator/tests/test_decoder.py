"""The decoder agrees with llvm-objdump on each instruction's place, mnemonic and registers."""

import itertools
import re
import subprocess

import pytest

from rocke_emulator import TARGETS
from rocke_emulator._run import load_module

from .toolchain import CDNA, WAVE32, assemble, compile_for_gpu, tool

NAMED_REGISTERS = {"vcc_lo": "s106", "vcc_hi": "s107", "vcc": "s[106:107]", "m0": "s124"}
NAMED_REGISTERS |= {"exec_lo": "s126", "exec_hi": "s127", "exec": "s[126:127]"}
NAMED_REGISTERS |= {f"ttmp{number}": f"s{108 + number}" for number in range(16)}
# What some instructions use without spelling it.
IMPLICIT = {NAMED_REGISTERS[name] for name in ("vcc", "m0", "exec")} | {"s125"}  # And NULL.
REGISTER = re.compile(rf"\b(?:[sva]\[\d+:\d+\]|[sva]\d+\b|(?:{'|'.join(NAMED_REGISTERS)})\b)")


def disassemble(binary, folder):
    path = folder / "object"
    path.write_bytes(binary)
    halves = [] if binary[48] in (0x4C, 0x4F) else ["--mattr=+real-true16"]  # Not on CDNA.
    text = subprocess.check_output([tool("llvm-objdump"), *halves, "-d", path], text=True)
    # Beyond 255, a VGPR's whole number is in a comment.
    text = re.sub(r"v(?:\d+|\[\d+:\d+\])(?:\.[lh])? /\*(.*?)\*/", r"\1", text)
    lines = re.findall(r"^\t(\w+)(.*?)// (\w+):((?: [0-9A-F]{8})+)", text, re.MULTILINE)
    for name, operands, address, words in lines:
        registers = {NAMED_REGISTERS.get(found, found) for found in REGISTER.findall(operands)}
        second = re.findall(r":: (\w+)", operands)
        mnemonic = "::".join([re.sub("(_e32|_e64|_sdwa|_dpp)+$", "", name), *second])
        yield int(address, 16), 4 * len(words.split()), mnemonic, registers


def decode(binary, driver):
    with load_module(driver, binary) as module:
        listing = driver.library.rocke_emulator_listing(module).decode()
    return {int(address): rest for address, *rest in map(str.split, listing.splitlines())}


def each(ranges):
    """The single registers of ranges such as "v[2:5]" and "s7"."""
    bounds = ((name[0], [int(number) for number in re.findall(r"\d+", name)]) for name in ranges)
    return {(file, number) for file, ends in bounds for number in range(ends[0], ends[-1] + 1)}


def assert_alike(ours, size, mnemonic, registers):
    our_size, runnable, our_mnemonic, *our_registers = ours
    assert (our_mnemonic, int(our_size), runnable) == (mnemonic, size, "1")
    assert each(registers) <= each(our_registers) <= each(registers | IMPLICIT), mnemonic


def assert_decoded_alike(binary, driver, folder):
    ours, theirs = decode(binary, driver), list(disassemble(binary, folder))
    assert theirs
    for address, *instruction in theirs:
        assert_alike(ours[address], *instruction)


@pytest.mark.slow
@pytest.mark.parametrize("arch", TARGETS)
def test_tritons_kernels(arch, driver, tmp_path):
    pytest.importorskip("triton", reason="the kernels are compiled by Triton")
    from .triton_kernels import corpus

    for kernel in corpus(arch).values():
        assert_decoded_alike(kernel.binary, driver, tmp_path)


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    "build",
    [
        *[("programs.cpp", arch, "-O2") for arch in TARGETS],
        *[("arithmetic.cpp", arch, "-O2") for arch in CDNA],
        *[pytest.param(("arithmetic.cpp", arch, "-O2"), marks=pytest.mark.slow) for arch in WAVE32],
        ("programs.cpp", "gfx942", "-O0"),
    ],
    ids=" ".join,
)
def test_clangs_kernels(build, driver, tmp_path):
    assert_decoded_alike(compile_for_gpu(*build), driver, tmp_path)


def every_opcode():
    """Two dwords for each opcode of each encoding, with the unused operands left out every way."""
    sources = [0, 264, 264 | 280 << 9, 264 | 280 << 9 | 320 << 18, 264 | 280 << 9 | 12 << 18]
    sources += [264 | 14 << 9, 12 | 14 << 9]
    short = [0x80040A08 | op << 23 for op in range(96)] + [
        0xB0040001 | op << 23 for op in range(29)
    ]
    short += [0xBE800000 | op << 8 | used for op in range(56) for used in (0x40008, 0x40000, 8)]
    short += [0xBF000A08 | op << 16 for op in range(20)] + [
        0xBF800000 | op << 16 for op in range(31)
    ]
    short += [op << 25 | 0x80000 | 24 << 9 | 264 for op in range(62)]
    short += [0x7E080108 | op << 9 for op in range(128)] + [
        0x7C003108 | op << 17 for op in range(256)
    ]
    yield from ((word, 0xBF800000) for word in short)
    for op, used in itertools.product(range(896), sources):
        yield 0xD0000004 | op << 16, used
    for op, used, high in itertools.product(range(128), sources, (0, 0x4000)):
        if op != 44:  # The prefix of a scaled MFMA.
            yield 0xD3800020 | op << 16 | high, used
    for op, used in itertools.product(range(256), (0x4, 0x804, 0x100804, 0x800, 0x0)):
        yield from ((0xD8000000 | op << 17, used | result) for result in (0, 0x20000000))
    for op in range(128):
        yield from (
            (0xC0020402 | op << 18, 0),
            (0xC0000400 | op << 18, 0),
            (0xE0000000 | op << 18, 0),
        )
        yield from ((0xE0001000 | op << 18 | returns, 0x0C020804) for returns in (0, 0x4000))
        for segment, base in [(0, 0), (0x6000, 0x7F), (0x8000, 0x7F), (0x8000, 8)]:
            yield 0xDC000000 | op << 18 | segment, 0x20000804 | base << 16
            yield 0xDC010000 | op << 18 | segment, 0x20000804 | base << 16


def every_wave32_opcode(arch):
    """As `every_opcode`, with up to four dwords. Some VGPRs are above 127, to be high halves."""
    sources = [0, 264, 264 | 280 << 9, 264 | 280 << 9 | 320 << 18, 264 | 280 << 9 | 12 << 18]
    sources += [264 | 14 << 9, 12 | 14 << 9, 264 | 14 << 9 | 12 << 18, 12, 264 | 255 << 9]
    yield from ([0x80040A08 | op << 23] for op in range(96))
    yield from ([0xB0000001 | op << 23 | dst << 16] for op in range(29) for dst in (4, 124))
    for op in range(128):
        yield from ([0xBE800000 | op << 8 | used] for used in (0x40008, 0x40000, 8, 0xC1, 0x7D007D))
        yield from ([0xBF000A08 | op << 16], [0xBF800000 | op << 16])
        for used in (0x4, 0x804, 0x100804, 0x800, 0x0):
            for code, result in itertools.product((op, op + 128), (0, 0x20000000)):
                yield [0xD8000000 | code << 18, used | result]
    for op, first, high in itertools.product(range(256), (264, 392, 250, 233, 254, 255), (0, 128)):
        tail = [0xFF000108 | high] if first in (250, 233) else []
        yield [0x7C000000 | op << 17 | (24 + high) << 9 | first, *tail]
        yield [0x7E000000 | op % 128 << 9 | (4 + high) << 17 | first, *tail]
        yield [op % 62 << 25 | (4 + high) << 17 | (24 + high) << 9 | first, *tail]
    for op, used in itertools.product(range(896), sources):
        yield [0xD4000000 | op << 16 | (126 if 128 <= op < 256 else 4), used]
    for op, used, high in itertools.product(range(136), sources[2:4], (0, 1)):
        if op not in (0x35, 0x3A):  # The prefixes of a scaled WMMA.
            yield [0xCC000060 | op << 16 | high << 14, used | high * 3 << 27]
    for x, y, used in itertools.product(range(14), range(32), (0, 1)):
        yield [0xC8000108 | x << 22 | y << 17 | used * 24 << 9, 0x0406010B | used * 27 << 9]
    for x, y, used in itertools.product(range(37), range(25), (0, 1, 0x101)):
        if arch == "gfx1250":
            yield [
                0xCF000108 | x << 18 | y << 12,
                0x10B | used * 24 << 16,
                0x06000004 | used * 27 << 8,
            ]
    for op, returns in itertools.product(range(128), (0, 1)):
        if arch == "gfx1151":
            yield [0xF4000404 | op << 18, 0xF8000000]
            yield [0xE0000000 | op << 18 | returns << 14, 0x0C420804]
        else:
            yield [0xF4000404 | op % 64 << 13, 0xF8000000]
            yield [0xC400000C | op << 14, 0x40801008 | returns << 20, 4]
        for segment, base in [(0, 124), (1, 124), (1, 8), (2, 124), (2, 8)]:
            if arch == "gfx1151":
                yield [
                    0xDC000000 | op << 18 | segment << 16 | returns << 14,
                    0x20800804 | base << 16,
                ]
            else:
                for data in (0x04000020, 0x20, 0x04000000):
                    data |= returns << 20 | (segment == 1) << 17
                    yield [0xEC000000 | segment << 24 | op << 14 | base, data, 4]


@pytest.mark.slow
@pytest.mark.parametrize("arch", WAVE32)
def test_every_wave32_opcode_is_known_and_has_llvms_name_and_registers(arch, driver, tmp_path):
    padded = dict.fromkeys((*words, *[0xBF800000] * 6)[:6] for words in every_wave32_opcode(arch))
    binary = assemble(f".long {','.join(str(word) for words in padded for word in words)}", arch)
    ours = decode(binary, driver)
    first = next(address for address, (_, _, name, *_) in ours.items() if name.startswith("s_add_"))
    compared, unknown = set(), set()
    for address, size, mnemonic, registers in disassemble(binary, tmp_path):
        if (address - first) % 24:
            continue
        if ours[address][1] == "1":
            assert_alike(ours[address], size, mnemonic, registers)
            compared.update(mnemonic.split("::"))
        elif ours[address][2] == "(unknown)":
            unknown.add(mnemonic)
    assert len(compared) > 900
    assert unknown == set()


@pytest.mark.sample(0)
@pytest.mark.parametrize("arch", CDNA)
def test_every_opcode_that_can_be_run_has_llvms_name_and_registers(arch, driver, tmp_path):
    # The two s_nops bring a decoder that has rejected the first dword back into step.
    body = ",".join(f"{a},{b},0xbf800000,0xbf800000" for a, b in every_opcode())
    binary = assemble(f".long {body}", arch)
    ours = decode(binary, driver)
    first = next(address for address, (_, _, name, *_) in ours.items() if name == "s_add_u32")
    compared = set()
    for address, size, mnemonic, registers in disassemble(binary, tmp_path):
        if (address - first) % 16 == 0 and ours[address][1] == "1":
            assert_alike(ours[address], size, mnemonic, registers)
            compared.add(mnemonic)
    assert len(compared) > 900
