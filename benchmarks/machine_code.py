"""Reads the main loop out of a gfx942 or gfx950 code object, and counts what it does."""

from __future__ import annotations

import math
import re
import struct
import subprocess
import tempfile
from collections.abc import Mapping
from statistics import mean
from typing import NamedTuple

from rocke_emulator._driver import Driver
from rocke_emulator._run import load_module

_ITERATIONS = 50


class Instruction(NamedTuple):
    offset: int
    """In the file."""
    mnemonic: str
    word: int
    """The first 32 bits."""

    @property
    def flops(self) -> int:
        shape = re.match(r"v_mfma_.*?(\d+)x(\d+)x(\d+)", self.mnemonic)
        return 2 * math.prod(map(int, shape.groups())) if shape else 0

    @property
    def counts(self) -> dict[str, int]:
        """Of an `s_waitcnt`: how many operations may be left, for each counter that it limits."""
        vm, lgkm = self.word & 15 | (self.word >> 14 & 3) << 4, self.word >> 8 & 15
        limits = {"vm": (vm, 63), "lgkm": (lgkm, 15)} if self.mnemonic == "s_waitcnt" else {}
        return {counter: count for counter, (count, most) in limits.items() if count < most}


def _shift(binary: bytes) -> int:
    """From an address in the code to its offset in the file."""
    (table,), (count,) = struct.unpack_from("<Q", binary, 32), struct.unpack_from("<H", binary, 56)
    segments = (struct.unpack_from("<IIQQ", binary, table + 56 * n) for n in range(count))
    (shift,) = (
        offset - address for kind, flags, offset, address in segments if kind == flags & 1 == 1
    )
    return shift


def instructions(binary: bytes) -> list[Instruction]:
    driver = Driver()
    with load_module(driver, binary) as module:
        listing = driver.library.rocke_emulator_listing(module).decode()
    shift = _shift(binary)
    rows = [(int(row[0]) + shift, row[3]) for row in map(str.split, listing.splitlines())]
    return [Instruction(at, name, *struct.unpack_from("<I", binary, at)) for at, name in rows]


def main_loop(binary: bytes, holding: str = "v_mfma") -> list[Instruction]:
    """Of the innermost loops that hold such instructions, that with the largest share of them."""
    code = instructions(binary)
    backwards = (i for i in code if re.match("s_c?branch", i.mnemonic) and i.word & 0x8000)
    spans = [(i.offset + 4 + 4 * ((i.word & 0xFFFF) - 0x10000), i.offset) for i in backwards]
    # A rare block that lies after its loop jumps back into the middle of it, and is no loop.
    spans = [(a, b) for a, b in spans if not any(c < a <= d < b for c, d in spans)]
    loops = {(a, b): [i for i in code if a <= i.offset <= b] for a, b in spans}
    shares = {at: mean(holding in i.mnemonic for i in loop) for at, loop in loops.items()}
    spans = [span for span in spans if shares[span]]
    inner = [(a, b) for a, b in spans if not any(a <= c and d < b for c, d in spans)]
    return loops[max(inner, key=shares.__getitem__)]


def others_per_mflop(loop: list[Instruction]) -> float:
    """The instructions beside the matrix ones, for each million operations of one wave."""
    return sum(not i.flops for i in loop) / sum(i.flops for i in loop) * 1e6


def vm_waits(loop: list[Instruction]) -> list[int]:
    """How many global accesses each wait for them leaves in flight."""
    return [i.counts["vm"] for i in loop if "vm" in i.counts]


def conflicts_per_mflop(
    loop: list[Instruction], short: Mapping[str, int], long: Mapping[str, int], *, times: int = 1
) -> float:
    """The extra LDS cycles of the loop alone, from the emulator's counters for two runs.

    The long run does all that the short one does, so many `times`, and then only more of the loop.
    """
    conflicts, products = (long[key] - times * short[key] for key in ("lds_bank_conflicts", "mfma"))
    if products <= 0:
        raise ValueError("the long run spends no more time in the loop")
    return conflicts / (products * mean(i.flops for i in loop if i.flops)) * 1e6


def matrix_busy(binary: bytes, loop: list[Instruction], arch: str) -> float:
    """The share of `llvm-mca`'s cycles in which the matrix unit works. It sees one wave only."""

    def tool(name: str, *arguments: str, text: str = "") -> str:
        command = [f"llvm-{name}-22", f"--mcpu={arch}", *arguments]
        return subprocess.check_output(command, input=text, text=True)

    with tempfile.NamedTemporaryFile() as file:
        file.write(binary)
        file.flush()
        listing = tool("objdump", "--disassemble", file.name)
    lines = {int(at, 16): line for line, at in re.findall(r"^\t(.*?)// (\w+):", listing, re.M)}
    source = "\n".join(lines[i.offset - _shift(binary)] for i in loop)
    report = tool("mca", "--mtriple=amdgcn", f"--iterations={_ITERATIONS}", text=source)
    (cycles,) = re.findall(r"Total Cycles: +(\d+)", report)
    (unit,) = re.findall(r"\[(\d+)\] +- HWXDL", report)
    (pressures,) = re.findall(r"Resource pressure per iteration:\n.*\n(.*)", report)
    return float(pressures.split()[int(unit)]) * _ITERATIONS / int(cycles)
