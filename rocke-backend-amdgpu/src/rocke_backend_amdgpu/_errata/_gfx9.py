"""As much of gfx9's encodings as the repairs need (CDNA 4's manual, "Microcode Formats")."""

from __future__ import annotations

import struct
from typing import NamedTuple

S_NOP = 0xBF800000

_SOP1, _SOPC, _SOPP, _VOP3P = 0x17D, 0x17E, 0x17F, 0x1A7  # the top 9 bits
_SOPK, _VOP3, _SMEM = 0xB, 0x34, 0x30  # the top 4, 6 and 6
_SDWA, _DPP, _LITERAL, _FIRST_VGPR = 249, 250, 255, 256
_VOP2_WITH_CONSTANT = (23, 24, 36, 37)
_S_SETREG_IMM32, _S_GETPC, _S_SETPC = 20, 28, 29
_S_ENDPGM, _S_BRANCH, _S_CBRANCHES = 1, 2, range(4, 10)
_LOAD_SCALE = 44
_PACKED_F32 = range(48, 52)  # fma, mul, add and mov


class Instruction(NamedTuple):
    """Of a scaled MFMA, `bits` is the second half, and `scales` the first."""

    at: int
    end: int
    bits: int
    scales: int = 0

    def field(self, low: int, width: int) -> int:
        return self.bits >> low & (1 << width) - 1

    @property
    def vop3p(self) -> int | None:
        """Its opcode, if it has that format."""
        return self.field(16, 7) if self.field(23, 9) == _VOP3P else None

    @property
    def _sopp(self) -> int | None:
        return self.field(16, 7) if self.field(23, 9) == _SOPP else None

    @property
    def _sop1(self) -> int | None:
        return self.field(8, 8) if self.field(23, 9) == _SOP1 else None

    @property
    def reads_pc(self) -> bool:
        return self._sop1 == _S_GETPC

    @property
    def wait_states(self) -> int:
        return self.field(0, 4) + 1 if self._sopp == 0 else 1

    @property
    def target(self) -> int | None:
        """Where it branches to."""
        if self._sopp != _S_BRANCH and self._sopp not in _S_CBRANCHES:
            return None
        return self.end + 4 * (self.field(0, 15) - (self.bits & 0x8000))

    @property
    def successors(self) -> list[int]:
        """But for a far jump's, which takes several instructions more than LLVM counted."""
        stops = self._sopp in (_S_ENDPGM, _S_BRANCH) or self._sop1 == _S_SETPC
        return [at for at in (None if stops else self.end, self.target) if at is not None]

    def may_touch(self, registers: range) -> bool:
        """Never falsely no. It tells neither AGPRs from VGPRs, nor which fields an opcode uses."""
        field, widest = self.field, 4
        if not field(31, 1):  # VOP1, VOP2 and VOPC
            is_extended = field(0, 9) in (_SDWA, _DPP)
            source = field(32, 8) if is_extended else field(0, 9) - _FIRST_VGPR
            firsts = [source, field(9, 8), field(17, 8)]
        elif field(26, 6) == _VOP3:  # and VOP3P
            sources = (
                bits >> low & 511 for bits in (self.bits, self.scales) for low in (32, 41, 50)
            )
            firsts = [field(0, 8), *(source - _FIRST_VGPR for source in sources)]
            if (self.vop3p or 0) > _LOAD_SCALE and self.vop3p not in _PACKED_F32:
                widest = 32
        elif field(30, 2) == 3 and field(26, 6) != _SMEM:  # LDS and global memory
            firsts = [field(low, 8) for low in (32, 40, 48, 56)]
        else:
            return False
        return any(max(0, registers.start - widest + 1) <= n < registers.stop for n in firsts)


def _has_second_word(word: int) -> bool:
    if not word >> 31:
        return word & 511 in (_SDWA, _DPP, _LITERAL) or word >> 25 in _VOP2_WITH_CONSTANT
    if word >> 30 == 3:
        return True
    if word >> 23 == _SOPP:
        return False
    if word >> 23 == _SOP1:
        return word & 255 == _LITERAL
    if word >> 28 == _SOPK and word >> 23 != _SOPC:
        return word >> 23 & 31 == _S_SETREG_IMM32
    return _LITERAL in (word & 255, word >> 8 & 255)


def decode(image: bytes | bytearray, code: range) -> dict[int, Instruction]:
    """The instructions in those bytes, by their offsets."""
    found, at = {}, code.start
    while at < code.stop:
        (word,) = struct.unpack_from("<I", image, at)
        if word >> 16 == _VOP3P << 7 | _LOAD_SCALE:
            scales, bits = struct.unpack_from("<QQ", image, at)
            found[at] = Instruction(at, at + 16, bits, scales)
        elif _has_second_word(word):
            found[at] = Instruction(at, at + 8, *struct.unpack_from("<Q", image, at))
        else:
            found[at] = Instruction(at, at + 4, word)
        at = found[at].end
    return found
