"""The decoder agrees with llvm-objdump on each instruction's place, mnemonic and registers."""

import itertools
import re
import subprocess

import pytest

from rocke_emulator import TARGETS
from rocke_emulator._run import load_module

from .toolchain import assemble, compile_for_gpu, tool

NAMED_REGISTERS = {"vcc_lo": "s106", "vcc_hi": "s107", "vcc": "s[106:107]", "m0": "s124"}
NAMED_REGISTERS |= {"exec_lo": "s126", "exec_hi": "s127", "exec": "s[126:127]"}
# What some instructions use without spelling it.
IMPLICIT = {NAMED_REGISTERS[name] for name in ("vcc", "m0", "exec")}
REGISTER = re.compile(rf"\b(?:[sva]\[\d+:\d+\]|[sva]\d+\b|(?:{'|'.join(NAMED_REGISTERS)})\b)")


def disassemble(binary, folder):
    path = folder / "object"
    path.write_bytes(binary)
    text = subprocess.check_output([tool("llvm-objdump"), "-d", path], text=True)
    lines = re.findall(r"^\t(\w+)(.*?)// (\w+):((?: [0-9A-F]{8})+)", text, re.MULTILINE)
    for name, operands, address, words in lines:
        registers = {NAMED_REGISTERS.get(found, found) for found in REGISTER.findall(operands)}
        mnemonic = re.sub("_(e32|e64|sdwa|dpp)$", "", name)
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


@pytest.mark.parametrize("arch", TARGETS)
def test_tritons_kernels(arch, driver, tmp_path):
    pytest.importorskip("triton", reason="the kernels are compiled by Triton")
    from .triton_kernels import corpus

    for kernel in corpus(arch).values():
        assert_decoded_alike(kernel.binary, driver, tmp_path)


@pytest.mark.parametrize(
    "build",
    [
        *[(name, arch, "-O2") for name in ("arithmetic.cpp", "programs.cpp") for arch in TARGETS],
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


@pytest.mark.parametrize("arch", TARGETS)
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
