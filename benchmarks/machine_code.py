"""Reads the main loop out of a gfx942 or gfx950 code object, with the emulator's decoder."""

from __future__ import annotations

import math
import re
import struct
from typing import NamedTuple

from rocke_emulator._driver import Driver
from rocke_emulator._run import load_module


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


def instructions(binary: bytes) -> list[Instruction]:
    driver = Driver()
    with load_module(driver, binary) as module:
        listing = driver.library.rocke_emulator_listing(module).decode()
    (table,), (count,) = struct.unpack_from("<Q", binary, 32), struct.unpack_from("<H", binary, 56)
    segments = (struct.unpack_from("<IIQQ", binary, table + 56 * n) for n in range(count))
    (shift,) = (
        offset - address for kind, flags, offset, address in segments if kind == flags & 1 == 1
    )
    rows = [(int(row[0]) + shift, row[3]) for row in map(str.split, listing.splitlines())]
    return [Instruction(at, name, *struct.unpack_from("<I", binary, at)) for at, name in rows]


def main_loop(binary: bytes, holding: str = "v_mfma") -> list[Instruction]:
    """The shortest loop that holds such an instruction."""
    code, loops = instructions(binary), []
    for branch in code:
        if re.match("s_c?branch", branch.mnemonic) and branch.word & 0x8000:
            start = branch.offset + 4 + 4 * ((branch.word & 0xFFFF) - 0x10000)
            loops.append([i for i in code if start <= i.offset <= branch.offset])
    return min((loop for loop in loops if any(holding in i.mnemonic for i in loop)), key=len)


def others_per_mflop(loop: list[Instruction]) -> float:
    """The instructions beside the matrix ones, for each million operations of one wave."""
    return sum(not i.flops for i in loop) / sum(i.flops for i in loop) * 1e6
