// The shapes of the matrix instructions, which the decoder needs to size their operands.
#pragma once

#include "isa/instruction.h"

namespace emu {

// With f8f6f4, the instruction's CBSZ and BLGP fields choose the formats of A and B.
enum class Element : u8 { f16, bf16, f32, xf32, f64, int8, fp8, bf8, f8f6f4 };

// D = A B + C for `blocks` independent products, where A is size x depth and B is depth x size.
struct MatrixShape {
  u32 size, depth, blocks;
  Element a, b;

  // How many consecutive k each lane holds: K_L in section 7.1.4.1.
  u32 items() const { return depth * size * blocks / 64; }
  u32 result_dwords() const { return size * size * blocks / 64 * (a == Element::f64 ? 2 : 1); }
};

// Of A (0) or B (1).
u32 input_dwords(const MatrixShape& shape, const Instruction& in, u32 input);

// What is wrong with the CBSZ, ABID and BLGP fields, or null.
const char* check_modifiers(const MatrixShape& shape, const Instruction& in);

}  // namespace emu
