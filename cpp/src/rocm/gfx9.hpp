// As much of gfx9's encodings as the repairs need (CDNA 4's manual, "Microcode Formats").

#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <vector>

namespace rocke::gfx9 {

constexpr uint32_t kNop = 0xBF800000;

enum : int { kSop1 = 0x17D, kSopc = 0x17E, kSopp = 0x17F, kVop3p = 0x1A7 };  // the top 9 bits
enum : int { kSopk = 0xB, kVop3 = 0x34, kSmem = 0x30 };                      // the top 4, 6 and 6
enum : int { kSdwa = 249, kDpp = 250, kLiteral = 255, kFirstVgpr = 256 };
enum : int { kSetregImm32 = 20, kGetPc = 28, kSetPc = 29 };
enum : int { kEndProgram = 1, kBranch = 2, kFirstConditional = 4, kLastConditional = 9 };
enum : int { kLoadScale = 44, kPkFmaF32 = 48, kPkAddF32 = 50, kPkMovB32 = 51 };

// Of a scaled MFMA, `bits` is the second half, and `scales` the first.
struct Instruction {
  int field(int low, int width) const { return bits >> low & ((1u << width) - 1); }

  // Its opcode if it has that format, or else -1.
  int vop3p() const { return field(23, 9) == kVop3p ? field(16, 7) : -1; }
  int sopp() const { return field(23, 9) == kSopp ? field(16, 7) : -1; }
  int sop1() const { return field(23, 9) == kSop1 ? field(8, 8) : -1; }

  int wait_states() const { return sopp() == 0 ? field(0, 4) + 1 : 1; }

  bool has_second_word() const {
    if (!field(31, 1)) {
      const int source = field(0, 9), opcode = field(25, 6);
      const bool has_constant = opcode == 23 || opcode == 24 || opcode == 36 || opcode == 37;
      return has_constant || source == kSdwa || source == kDpp || source == kLiteral;
    }
    if (field(30, 2) == 3) return true;
    if (sopp() >= 0) return false;
    if (sop1() >= 0) return field(0, 8) == kLiteral;
    if (field(28, 4) == kSopk && field(23, 9) != kSopc) return field(23, 5) == kSetregImm32;
    return field(0, 8) == kLiteral || field(8, 8) == kLiteral;
  }

  // Where it branches to.
  std::optional<int64_t> target() const {
    const bool is_conditional = sopp() >= kFirstConditional && sopp() <= kLastConditional;
    if (sopp() != kBranch && !is_conditional) return {};
    return end + 4 * static_cast<int16_t>(bits);
  }

  bool falls_through() const {
    return sopp() != kEndProgram && sopp() != kBranch && sop1() != kSetPc;
  }

  // Never falsely no. It tells neither AGPRs from VGPRs, nor which fields an opcode uses.
  bool may_touch(int first, int count) const {
    std::vector<int> firsts;
    int widest = 4;
    if (!field(31, 1)) {  // VOP1, VOP2 and VOPC
      const bool is_extended = field(0, 9) == kSdwa || field(0, 9) == kDpp;
      firsts = {is_extended ? field(32, 8) : field(0, 9) - kFirstVgpr, field(9, 8), field(17, 8)};
    } else if (field(26, 6) == kVop3) {  // and VOP3P
      firsts.push_back(field(0, 8));
      for (const uint64_t half : {bits, scales}) {
        for (const int low : {32, 41, 50}) firsts.push_back(int(half >> low & 511) - kFirstVgpr);
      }
      if (vop3p() > kLoadScale && (vop3p() < kPkFmaF32 || vop3p() > kPkMovB32)) widest = 32;
    } else if (field(30, 2) == 3 && field(26, 6) != kSmem) {  // LDS and global memory
      firsts = {field(32, 8), field(40, 8), field(48, 8), field(56, 8)};
    }
    const int lowest = std::max(0, first - widest + 1);
    return std::ranges::any_of(firsts, [&](int n) { return lowest <= n && n < first + count; });
  }

  int64_t at, end;
  uint64_t bits, scales = 0;
};

}  // namespace rocke::gfx9
