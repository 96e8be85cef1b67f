// The decoder of the GFX9 encodings, which CDNA uses (chapter 13 of the CDNA4 ISA).
#pragma once

#include <span>

#include "base/target.h"
#include "isa/instruction.h"

namespace emu::gfx9 {

// Decodes the instruction at the start of `code`, which holds at least four bytes.
Instruction decode(const Target& target, std::span<const u8> code);

// The spaces in which opcodes are numbered. VOP1, VOP2 and VOPC lie within VOP3's.
enum class Space {
  sop2,
  sopk,
  sop1,
  sopc,
  sopp,
  smem,
  vop3,
  vop3p,
  ds,
  buffer,
  flat,
  scratch,
  global
};

struct Opcode {
  std::string mnemonic;  // Empty if no target has the opcode.
  std::string_view only_on;
  const Semantics* semantics = nullptr;
};

const Opcode& find_opcode(Space space, u32 number);

class Decoder {
 public:
  Decoder(const Target& target, std::span<const u8> code);
  Instruction decode();

 private:
  // One function an encoding. Each does nothing more if select() fails.
  void dispatch();
  void sop2();
  void sopk();
  void sop1();
  void sopc();
  void sopp();
  void smem();
  void ds();
  void mubuf();
  void flat();
  void vop(u32 opcode, bool has_destination);
  void vop3();
  void vop3p();
  void mfma();
  void scaled_mfma();

  void sdwa(bool is_compare);
  void dpp();
  void vector_destination(u32 index);
  void memory_data(u32 data, u32 result, bool accumulator, bool atomic_returns);

  bool select(Space space, u32 opcode);
  void reject(const char* problem);
  u32 dword(u32 index);
  // Makes the instruction 64 bits long, and returns them.
  u64 wide() { return in_.encoding = join(dword(0), dword(1)); }

  Operand source(u32 code, Type type);
  Operand literal(Type type);
  Operand scalars(u32 first, u32 dwords, Type type = Type::uint32);
  Operand scalar_result(u32 first, Type type) { return scalars(first, dwords_of(type), type); }
  Operand vectors(u32 index, u32 dwords, bool accumulator = false, Type type = Type::uint32);

  const Target& target_;
  std::span<const u8> code_;
  Instruction in_;
  const Semantics* op_ = nullptr;
  bool allows_literal_ = true;
};

}  // namespace emu::gfx9
