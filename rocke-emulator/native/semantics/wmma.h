// The shapes of the wave32 matrix instructions, which the decoder needs to size their operands.
#pragma once

#include "base/target.h"
#include "isa/instruction.h"

namespace emu {

// NEG says whether an integer input is signed. With f8f6f4, OPSEL chooses the formats.
enum class WmmaElement : u8 { f16, bf16, f32, iu8, iu4, fp8, bf8, f8f6f4 };

// D = A B + C, where A is 16 x depth and B is depth x 16.
struct WmmaShape {
  u32 depth;
  WmmaElement a, b;
  Type c, d;
};

// Of A (0) or B (1).
u32 input_dwords(const Target& target, const WmmaShape& shape, const Instruction& in, u32 input);

// Of C or D. GFX11 gives a 16-bit sum a register to itself.
inline u32 sum_dwords(const Target& target, Type type) {
  return is_16_bit(type) && target.since(Generation::gfx12) ? 4 : 8;
}

// Whether the instruction's NEG and CLAMP fields hold only what its types give a meaning.
bool takes_modifiers(const WmmaShape& shape, const Instruction& in);

}  // namespace emu
