"""Inserts `s_nop`s into a linked code object. The code grows into the padding that follows it."""

from __future__ import annotations

import bisect
import struct
from collections.abc import Iterator, Sequence

from rocke import CompileError
from rocke_backend_amdgpu import _elf as elf
from rocke_backend_amdgpu._errata._gfx9 import S_NOP, decode

_STT_FUNC = 2
_DW_EXTENDED, _DW_ADVANCE_PC, _DW_CONST_ADD_PC, _DW_FIXED_ADVANCE_PC = 0, 2, 8, 9
_DW_SET_ADDRESS = 2


class CodeObject:
    """Of one kernel. Places are offsets in the file."""

    def __init__(self, binary: bytes) -> None:
        self.image, self._elf = bytearray(binary), elf.Elf(binary)
        functions = [symbol for symbol in self._elf.symbols() if symbol.info & 15 == _STT_FUNC]
        if len(functions) != 1:
            raise CompileError(f"the module has {len(functions)} functions, and not one kernel")
        self._kernel, self._text = functions[0], self._elf.sections[functions[0].section]
        start = self._kernel.value - self._text.address + self._text.offset
        self._code = range(start, start + self._kernel.size)
        self.instructions = decode(binary, self._code)

    def with_nops(self, places: Sequence[int]) -> bytes:
        """With one before each of these places, which rise. Branches to them pass it by."""
        image, end, growth = bytearray(self.image), self._code.stop, 4 * len(places)
        if not places:
            return bytes(image)
        if end + growth > self._text.offset + len(self._text.data):
            raise CompileError(f"the kernel has no room for {len(places)} more wait states")
        self._retarget(image, places)
        del image[end : end + growth]
        for place in reversed(places):
            image[place:place] = struct.pack("<I", S_NOP)
        for index, section in enumerate(self._elf.sections):
            if section.type in (elf.SHT_SYMTAB, elf.SHT_DYNSYM):
                for row, (*fields, size) in enumerate(elf.SYMBOL.iter_unpack(section.data)):
                    if fields[1] & 15 == _STT_FUNC:
                        at = section.offset + row * elf.SYMBOL.size
                        elf.SYMBOL.pack_into(image, at, *fields, size + growth)
            elif section.name == ".debug_line":
                addresses = [place - self._text.offset + self._text.address for place in places]
                elf.replace_unloaded(image, index, _with_gaps(section.data, addresses))
        return bytes(image)

    def _retarget(self, image: bytearray, places: Sequence[int]) -> None:
        """Corrects the distances in branches, and in what is added to the program counter."""

        def moved(at: int) -> int:
            return at + 4 * bisect.bisect_right(places, at) * (at in self._code)

        for each in self.instructions.values():
            if each.target is not None:
                words = (moved(each.target) - moved(each.at)) // 4 - 1
                if not -(2**15) <= words < 2**15:
                    raise CompileError("a wait state puts a branch out of reach; unroll less")
                struct.pack_into("<h", image, each.at, words)
            elif each.reads_pc:  # LLVM always follows it with an `s_add_u32` of a literal
                (distance,) = struct.unpack_from("<i", image, each.end + 4)
                distance = moved(each.end + distance) - moved(each.end)
                struct.pack_into("<i", image, each.end + 4, distance)


def _with_gaps(table: bytearray, addresses: Sequence[int]) -> bytes:
    """A DWARF 4 line table, in which all from each of these addresses on lies 4 bytes later."""
    gaps, left = [], list(addresses)
    for at, address in _steps(table):
        while left and left[0] <= address:
            gaps.append(at)
            del left[0]
    grown = bytearray(table)
    for at in reversed(gaps):
        grown[at:at] = _DW_ADVANCE_PC, 4 // table[10]
    struct.pack_into("<I", grown, 0, len(grown) - 4)
    return bytes(grown)


def _steps(table: bytearray) -> Iterator[tuple[int, int]]:
    """The offset of each opcode of the line program, and the address after it (DWARF 4, 6.2)."""
    header_length, unit, line_range, first_special = struct.unpack_from("<6xIB3xBB", table)
    at, address = 10 + header_length, 0

    def number() -> int:
        nonlocal at
        end = next(n for n in range(at, len(table)) if table[n] < 128) + 1
        digits, at = table[at:end], end
        return sum((digit & 127) << 7 * n for n, digit in enumerate(digits))

    while at < len(table):
        start, opcode, at = at, table[at], at + 1
        if opcode >= first_special or opcode == _DW_CONST_ADD_PC:
            special = opcode if opcode >= first_special else 255
            address += unit * ((special - first_special) // line_range)
        elif opcode == _DW_ADVANCE_PC:
            address += unit * number()
        elif opcode == _DW_FIXED_ADVANCE_PC:
            address, at = address + struct.unpack_from("<H", table, at)[0], at + 2
        elif opcode == _DW_EXTENDED:
            length = number()
            if table[at] == _DW_SET_ADDRESS:
                (address,) = struct.unpack_from("<Q", table, at + 1)
            at += length
        else:
            for _ in range(table[15 + opcode]):  # the header says how many operands it has
                number()
        yield start, address
