"""The two repairs, to a code object and to its listing."""

from __future__ import annotations

import re
import struct
from collections.abc import Callable, Mapping

from rocke_backend_amdgpu._errata._editing import CodeObject
from rocke_backend_amdgpu._errata._gfx9 import Instruction

REVISION = 1
"""Part of the cache key. Raise it when the repairs change."""

_PACKED_ARITHMETIC = (48, 49, 50)  # v_pk_fma_f32, v_pk_mul_f32, v_pk_add_f32
_OP_SEL = 11
_PER_SOURCE = ((8, 1), (_OP_SEL, 1), (32, 9), (59, 1), (61, 1))
"""Where the first source's neg_hi, op_sel, operand, op_sel_hi and neg_lo are, and their widths."""

_F8F6F4, _FIRST_NARROW_FORMAT = 46, 2
_LONG_MFMAS = {_F8F6F4: 16, 72: 32, 80: 32, 93: 32}
"""The registers of the result, for 32x32x64 f8f6f4, and 32x32x4_2b of f16, i8 and bf16."""
_UNSEEN = 19

_LISTED_PACKED = re.compile(r"(v_pk_(?:fma|mul|add)_f32 \S+, )(\S+), ([^\s,]+)(.* op_sel:\[0,1.*)")
_LISTED_LONG = re.compile(r"^\tv_mfma\w+_(?:32x32x64_f8f6f4|32x32x4_2b_\w+) .*\n", re.MULTILINE)


def repaired(binary: bytes) -> bytes:
    code = CodeObject(binary)
    for each in code.instructions.values():
        if each.vop3p in _PACKED_ARITHMETIC and each.field(_OP_SEL, 2) == 0b10:
            struct.pack_into("<Q", code.image, each.at, _commuted(each))
    return code.with_nops([end for end, is_early in _early_uses(code).items() if is_early])


def repaired_listing(listing: str, binary: Callable[[], bytes]) -> str:
    """As `repaired` leaves the `binary` that the compiler makes of the same module."""

    def commute(match: re.Match[str]) -> str:
        head, first, second, rest = match.groups()
        return f"{head}{second}, {first}" + re.sub(r":\[(\d),(\d)", r":[\2,\1", rest)

    listing = _LISTED_PACKED.sub(commute, listing)
    if not _LISTED_LONG.search(listing):
        return listing
    are_early = iter(_early_uses(CodeObject(binary())).values())
    return _LISTED_LONG.sub(lambda line: line[0] + "\ts_nop 0\n" * next(are_early), listing)


def _commuted(instruction: Instruction) -> int:
    bits = instruction.bits
    for low, width in _PER_SOURCE:
        difference = instruction.field(low, width) ^ instruction.field(low + width, width)
        bits ^= difference << low | difference << low + width
    return bits


def _early_uses(code: CodeObject) -> dict[int, bool]:
    """By the end of each of the `_LONG_MFMAS`, whether its result may be used too early."""
    mfmas = (each for each in code.instructions.values() if each.vop3p in _LONG_MFMAS)
    return {mfma.end: _is_used_early(mfma, code.instructions) for mfma in mfmas}


def _is_used_early(mfma: Instruction, instructions: Mapping[int, Instruction]) -> bool:
    formats = mfma.field(8, 3), mfma.field(61, 3)  # CBSZ and BLGP
    if mfma.vop3p == _F8F6F4 and min(formats) >= _FIRST_NARROW_FORMAT:
        return False  # with no 8-bit operand, it takes 8 passes
    reached: list[set[int]] = [{mfma.end}, *(set() for _ in range(_UNSEEN))]  # by wait states
    for waited, places in enumerate(reached):
        for each in map(instructions.__getitem__, places & instructions.keys()):
            if waited + each.wait_states <= _UNSEEN:
                reached[waited + each.wait_states].update(each.successors)
    first = mfma.field(0, 8)
    result = range(first, first + _LONG_MFMAS[mfma.field(16, 7)])
    return any(instructions[at].may_touch(result) for at in reached[-1] & instructions.keys())
