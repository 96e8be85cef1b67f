// The decoded instructions of a code object.
#pragma once

#include <span>
#include <vector>

#include "base/target.h"
#include "isa/instruction.h"

namespace emu {

class Program {
 public:
  // What cannot be decoded is kept, and faults only if a wave reaches it.
  Program(const Target& target, std::span<const u8> code, u64 address);
  Program(const Program&) = delete;

  std::span<const Instruction> instructions() const {
    return std::span(instructions_).first(instructions_.size() - 1);
  }
  // The instruction that starts at an address of the ELF file, or null.
  const Instruction* at(u64 address) const;

  // How many VGPRs and AGPRs the instructions name.
  u32 vgprs() const { return vgprs_; }
  u32 agprs() const { return agprs_; }

 private:
  void note_registers(const Target& target, const Operand& operand);

  std::vector<Instruction> instructions_;  // The last one stands for the end of the code.
  u32 vgprs_ = 1, agprs_ = 0;
};

}  // namespace emu
