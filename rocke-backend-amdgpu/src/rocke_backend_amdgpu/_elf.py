"""The parts of little-endian ELF64 that the linker, the repairs and the metadata reader need."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import NamedTuple

from attrs import define

from rocke import ArgumentError

HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
SECTION = struct.Struct("<IIQQQQIIQQ")
SEGMENT = struct.Struct("<IIQQQQQQ")
SYMBOL = struct.Struct("<IBBHQQ")
RELOCATION = struct.Struct("<QIIq")

EM_AMDGPU = 224
SHT_PROGBITS, SHT_SYMTAB, SHT_STRTAB, SHT_RELA, SHT_HASH, SHT_DYNAMIC, SHT_NOTE = range(1, 8)
SHT_NOBITS, SHT_DYNSYM = 8, 11
SHF_WRITE, SHF_ALLOC, SHF_EXECINSTR = 1, 2, 4
SHN_UNDEF, SHN_ABS = 0, 0xFFF1


@define(eq=False)
class Section:
    name: str
    type: int
    flags: int
    data: bytearray
    link: int = 0
    info: int = 0
    alignment: int = 1
    entry_size: int = 0
    address: int = 0
    offset: int = 0


class Symbol(NamedTuple):
    name: str
    info: int
    other: int
    section: int
    value: int
    size: int


def _string(table: bytes | bytearray, offset: int) -> str:
    return table[offset : table.index(0, offset)].decode()


def require_whole(data: bytes) -> None:
    """Refuse what is not an AMDGPU ELF file, or points outside itself."""
    if len(data) < HEADER.size or not data.startswith(b"\x7fELF\x02\x01"):
        raise ArgumentError("this is not a code object: it has no 64-bit ELF header")
    _, _, machine, _, _, segments, sections, _, _, _, loads, _, count, _ = HEADER.unpack_from(data)
    if machine != EM_AMDGPU:
        raise ArgumentError(f"this ELF file is for machine {machine}, not for an AMD GPU")
    end = max(segments + loads * SEGMENT.size, sections + count * SECTION.size)
    if end <= len(data):
        rows = SECTION.iter_unpack(data[sections : sections + count * SECTION.size])
        ends = [row[4] + row[5] for row in rows if row[1] != SHT_NOBITS]
        rows = SEGMENT.iter_unpack(data[segments : segments + loads * SEGMENT.size])
        end = max([end, *ends, *(row[2] + row[5] for row in rows)])
    if end > len(data):
        raise ArgumentError(f"the code object is cut short or corrupt: {len(data)} of {end} bytes")


def replace_unloaded(image: bytearray, index: int, data: bytes) -> None:
    """Gives a section that is not loaded new contents, at the end of the file."""
    row = HEADER.unpack_from(image)[6] + index * SECTION.size
    fields = SECTION.unpack_from(image, row)
    SECTION.pack_into(image, row, *fields[:4], len(image), len(data), *fields[6:])
    image += data


class Elf:
    """An object or a code object, as a compiler made it."""

    def __init__(self, data: bytes) -> None:
        require_whole(data)
        self.ident, _, _, _, _, _, start, self.flags, *_, count, names = HEADER.unpack_from(data)
        rows = list(SECTION.iter_unpack(data[start : start + count * SECTION.size]))
        strings = data[rows[names][4] :]
        self.sections = [
            Section(
                _string(strings, name), type, flags, bytearray(data[at : at + size]),
                link, info, alignment, entry_size, address, at,
            )
            for name, type, flags, address, at, size, link, info, alignment, entry_size in rows
        ]  # fmt: skip

    def symbols(self) -> list[Symbol]:
        (table,) = (section for section in self.sections if section.type == SHT_SYMTAB)
        names = self.sections[table.link].data
        return [
            Symbol(_string(names, name), *rest) for name, *rest in SYMBOL.iter_unpack(table.data)
        ]

    def notes(self) -> Iterator[tuple[int, bytes]]:
        """Each note's type and contents."""
        for data in (section.data for section in self.sections if section.type == SHT_NOTE):
            position = 0
            while position + 12 <= len(data):
                name_size, size, type = struct.unpack_from("<III", data, position)
                start = position + 12 + name_size + -name_size % 4
                yield type, bytes(data[start : start + size])
                position = start + size + -size % 4
