"""Links one of LLVM's objects into a loadable code object, as `ld.lld -shared` would.

Kernels have no writable data and call nothing, so this places the sections, resolves references
within them, and exports the symbols. Each section's address is its offset in the file.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence

from rocke import CompileError
from rocke_backend_amdgpu import _elf as elf
from rocke_backend_amdgpu._elf import Elf, Section, Symbol

_PAGE = 0x1000
_ET_DYN = 3
_EF_AMDGPU_MACH = 0xFF
_PT_LOAD, _PT_DYNAMIC, _PT_NOTE, _PT_PHDR = 1, 2, 4, 6
_EXECUTE, _WRITE, _READ = 1, 2, 4
_DT_NULL, _DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_STRSZ, _DT_SYMENT = 0, 4, 5, 6, 10, 11
_SEGMENTS = 6

# R_AMDGPU_*: whether it is relative to its own place, the shift, and the size in bytes.
_RELOCATIONS = {
    3: (False, 0, 8),  # ABS64
    4: (True, 0, 4),  # REL32
    5: (True, 0, 8),  # REL64
    6: (False, 0, 4),  # ABS32
    10: (True, 0, 4),  # REL32_LO
    11: (True, 32, 4),  # REL32_HI
}


def link(relocatable: bytes) -> bytes:
    source = Elf(relocatable)
    symbols = source.symbols()
    if undefined := [s.name for s in symbols if s.name and s.section == elf.SHN_UNDEF]:
        raise CompileError(f"the kernel uses {', '.join(undefined)}, which nothing defines")
    exported = [symbol for symbol in symbols if symbol.info >> 4]  # bound globally
    if not source.flags & _EF_AMDGPU_MACH:
        raise CompileError("LLVM does not know this processor; upgrade llvmlite")
    notes, constants, code, debug = _sort(source.sections)

    names, name_offsets = _strings([symbol.name for symbol in exported])
    table_size, loaded = elf.SYMBOL.size * (1 + len(exported)), elf.SHF_ALLOC
    dynstr = Section(".dynstr", elf.SHT_STRTAB, loaded, names)
    strtab = Section(".strtab", elf.SHT_STRTAB, 0, names)
    table = {"info": 1, "alignment": 8, "entry_size": elf.SYMBOL.size}
    dynsym = Section(".dynsym", elf.SHT_DYNSYM, loaded, bytearray(table_size), **table)
    symtab = Section(".symtab", elf.SHT_SYMTAB, 0, dynsym.data, **table)
    buckets, writable = _one_bucket(len(exported)), loaded | elf.SHF_WRITE
    hashes = Section(".hash", elf.SHT_HASH, loaded, buckets, alignment=4, entry_size=4)
    dynamic = Section(
        ".dynamic", elf.SHT_DYNAMIC, writable, bytearray(96), alignment=8, entry_size=16
    )
    shstrtab = Section(".shstrtab", elf.SHT_STRTAB, 0, bytearray())
    loads = {
        _READ: [*notes, dynsym, hashes, dynstr, *constants],
        _READ | _EXECUTE: code,
        _READ | _WRITE: [dynamic],
    }
    unloaded = [*debug, symtab, strtab, shstrtab]
    sections = [section for group in (*loads.values(), unloaded) for section in group]
    shstrtab.data, section_names = _strings([section.name for section in sections])
    number = {section: index for index, section in enumerate(sections, 1)}
    for user, used in ((dynsym, dynstr), (hashes, dynsym), (dynamic, dynstr), (symtab, strtab)):
        user.link = number[used]

    end = _place(list(loads.values()), unloaded)
    _relocate(source, symbols)
    for index, (symbol, name) in enumerate(zip(exported, name_offsets, strict=True), 1):
        home = number.get(source.sections[symbol.section]) if symbol.section < 0xFF00 else None
        fields = symbol.info, symbol.other, home or elf.SHN_ABS, _address(source, symbol)
        elf.SYMBOL.pack_into(dynsym.data, index * elf.SYMBOL.size, name, *fields, symbol.size)
    struct.pack_into(
        "<12Q", dynamic.data, 0,
        _DT_SYMTAB, dynsym.address, _DT_SYMENT, elf.SYMBOL.size, _DT_STRTAB, dynstr.address,
        _DT_STRSZ, len(names), _DT_HASH, hashes.address, _DT_NULL, 0,
    )  # fmt: skip

    image = bytearray(end)
    image[: elf.HEADER.size + _SEGMENTS * elf.SEGMENT.size] = elf.HEADER.pack(
        source.ident, _ET_DYN, elf.EM_AMDGPU, 1, 0, elf.HEADER.size, end, source.flags,
        elf.HEADER.size, elf.SEGMENT.size, _SEGMENTS, elf.SECTION.size, 1 + len(sections),
        number[shstrtab],
    ) + _segments(loads, dynamic, notes)  # fmt: skip
    image += bytes(elf.SECTION.size)
    for s, name in zip(sections, section_names, strict=True):
        image[s.offset : s.offset + len(s.data)] = s.data
        place = s.address, s.offset, len(s.data)
        image += elf.SECTION.pack(
            name, s.type, s.flags, *place, s.link, s.info, s.alignment, s.entry_size
        )
    return bytes(image)


def _sort(sections: Sequence[Section]) -> list[list[Section]]:
    """The notes, the constants, the code and the debug information."""
    groups: list[list[Section]] = [[], [], [], []]
    for section in sections:
        if section.flags & elf.SHF_WRITE:
            raise CompileError(f"the kernel has writable data ({section.name}), which needs comgr")
        if section.flags & elf.SHF_ALLOC:
            is_code = section.flags & elf.SHF_EXECINSTR
            groups[0 if section.type == elf.SHT_NOTE else 2 if is_code else 1].append(section)
        elif section.name.startswith(".debug_"):
            groups[3].append(section)
    if not (groups[0] and groups[2]):
        raise CompileError("the module has no kernel")
    return groups


def _place(loads: Sequence[Sequence[Section]], unloaded: Sequence[Section]) -> int:
    """Gives each section its offset, and each segment its own pages. Returns the end."""
    position = elf.HEADER.size + _SEGMENTS * elf.SEGMENT.size
    for group in (*loads, unloaded):
        if group is not loads[0] and group is not unloaded:
            position += -position % _PAGE
        for section in group:
            section.offset = position + -position % max(1, section.alignment)
            section.address = 0 if group is unloaded else section.offset
            position = section.offset + len(section.data)
    return position + -position % 8


def _address(source: Elf, symbol: Symbol) -> int:
    if symbol.section == elf.SHN_ABS:
        return symbol.value
    return source.sections[symbol.section].address + symbol.value


def _relocate(source: Elf, symbols: Sequence[Symbol]) -> None:
    for table in (section for section in source.sections if section.type == elf.SHT_RELA):
        section = source.sections[table.info]
        for offset, kind, symbol, addend in elf.RELOCATION.iter_unpack(table.data):
            relative, shift, size = _RELOCATIONS.get(kind, (False, 0, 0))
            if not size or (section.address and not relative):
                raise CompileError(f"relocation type {kind} in {section.name} needs comgr's linker")
            value = _address(source, symbols[symbol]) + addend
            value -= section.address + offset if relative else 0
            field = (value >> shift) % 256**size
            section.data[offset : offset + size] = field.to_bytes(size, "little")


def _segments(loads: dict[int, list[Section]], dynamic: Section, notes: list[Section]) -> bytes:
    def segment(type: int, flags: int, start: int, end: int, alignment: int) -> bytes:
        return elf.SEGMENT.pack(type, flags, *[start] * 3, *[end - start] * 2, alignment)

    def extent(group: list[Section]) -> tuple[int, int]:
        return group[0].offset, group[-1].offset + len(group[-1].data)

    table_end = elf.HEADER.size + _SEGMENTS * elf.SEGMENT.size
    table = segment(_PT_PHDR, _READ, elf.HEADER.size, table_end, 8)
    for flags, group in loads.items():
        start, end = extent(group)
        table += segment(_PT_LOAD, flags, 0 if flags == _READ else start, end, _PAGE)
    table += segment(_PT_DYNAMIC, _READ | _WRITE, *extent([dynamic]), 8)
    return table + segment(_PT_NOTE, _READ, *extent(notes), 4)


def _strings(names: Sequence[str]) -> tuple[bytearray, list[int]]:
    table, offsets = bytearray(1), []
    for name in names:
        offsets.append(len(table))
        table += name.encode() + b"\0"
    return table, offsets


def _one_bucket(symbols: int) -> bytearray:
    """A hash table whose one chain runs through every symbol."""
    chain = [0, *range(symbols)]
    return bytearray(struct.pack(f"<{3 + len(chain)}I", 1, len(chain), symbols, *chain))
