// CDNA does not stall for the results of its matrix and dot instructions: the code itself must put
// enough instructions between (section 7.5 of the CDNA3 ISA, and 7.6 of CDNA4's).
#pragma once

#include <vector>

#include "base/fault.h"
#include "base/target.h"
#include "isa/instruction.h"

namespace emu {

// Of one wave. Every instruction is one wait state, and `s_nop n` is n + 1.
class WaitStates {
 public:
  WaitStates(const Target& target, u32 wave);

  // Call for each instruction that the wave executes. Throws if it comes too soon.
  void step(const Instruction& in);
  // Lets every hazard lapse.
  void settle();

 private:
  struct Use {
    const Instruction* instruction = nullptr;
    u64 end = 0;      // The time at which it had been issued.
    u64 settled = 0;  // From this time on, nothing can be too soon after it.
  };
  // A vector register's last write by the vector ALU, and its last read as an MFMA's addend.
  struct History {
    Use write, addend;
  };

  void check_read(const Instruction& in, u32 source) const;
  void check_write(const Instruction& in, const Operand& operand) const;
  void require(const Use& first, u32 needed, const char* what, u32 number) const;
  void note(const Instruction& in, const Operand& operand, Use History::* use, u32 lasting);

  const Target& target_;
  u32 wave_;
  u64 now_ = 0;
  u64 quiet_ = 0;  // From this time on, no matrix or dot instruction is in flight.
  Use exec_write_;
  std::vector<History> registers_;
};

}  // namespace emu
