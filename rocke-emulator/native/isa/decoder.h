// What the decoders of all generations share: operands, and the encodings that have not changed.
#pragma once

#include <span>

#include "base/target.h"
#include "isa/opcodes.h"

namespace emu {

constexpr Part half_of(bool high) { return high ? Part::high : Part::low; }

class DecoderBase {
 protected:
  // Codes of a source.
  static constexpr u32 kNull = 124, kDpp = 250, kLiteral64 = 254, kLiteral = 255;

  // `code` starts with the instruction, and holds at least four bytes.
  DecoderBase(const Target& target, std::span<const u8> code);
  Instruction finish();

  // One function an encoding. Each does nothing more if select() fails.
  void sop2();
  void sopk();
  void sop1();
  void sopc();
  bool sopp();
  void ds(u32 opcode, bool global_share, bool accumulator);
  void memory_data(u32 data, u32 result, bool accumulator, bool atomic_returns);
  void wait_for_lgkm(u32 count);

  bool select(Space space, u32 opcode);
  // The instruction is illegal,
  void reject(const char* problem);
  // or it is legal, and the emulator cannot run it in this form.
  void lack(const char* form);
  u32 dword(u32 index);
  // Makes the instruction 64 bits long, and returns them.
  u64 wide() { return in_.encoding = join(dword(0), dword(1)); }
  // Takes in the literal that a source names, so that even an unknown opcode has its right size.
  void size_for(u32 code);

  Operand source(u32 code, Type type);
  Operand literal(Type type, bool has_64_bits = false);
  Operand scalars(u32 first, u32 dwords, Type type = Type::uint32);
  Operand scalar_result(u32 first, Type type);
  Operand vectors(u32 index, u32 dwords, bool accumulator = false, Type type = Type::uint32);
  Operand constant(u64 value, Type type) const;
  static bool is_inline_float(u32 code) { return code >= 240 && code <= 248; }

  const Target& target_;
  Instruction in_;
  const Semantics* op_ = nullptr;
  bool allows_literal_ = true;
  u32 literal_at_ = 1;  // The dword after the encoding's own.

 private:
  u32 size_of(Type type) const { return type == Type::mask ? target_.lanes / 32 : dwords_of(type); }
  Operand special_source(u32 code, Type type);
  Queue queue() const;

  std::span<const u8> code_;
  const char* lacked_ = nullptr;
};

}  // namespace emu
