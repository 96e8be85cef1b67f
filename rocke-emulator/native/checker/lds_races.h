// Finds accesses to the LDS that no wait and barrier put in order.
#pragma once

#include "base/fault.h"
#include "checker/clock.h"
#include "semantics/transfer.h"

namespace emu {

// Remembers, for each cell of the LDS, its last write and every wave's last read. Whichever of two
// unordered accesses runs second finds the other, so the order in which waves run does not matter.
//
// Cells start at 16 bytes, and are split when an access first covers only part of one.
class LdsShadow {
 public:
  LdsShadow(std::span<const Clock> clocks, std::span<const u8> lds, const Instruction* program);

  void clear();
  // Call before the access is made. Throws on a race.
  void record(Site site, Queue queue, const LdsAccess& access);
  bool reads_unwritten(const LdsAccess& access) const;
  bool is_written(u32 address) const { return writes_[address >> cell_shift_].stamp.present(); }

 private:
  // An operation's number in its queue, and its instruction's index in the program.
  struct Stamp {
    u64 number : 40 = 0, instruction : 24 = 0;
    bool present() const { return number != 0; }
  };

  struct Write {
    Stamp stamp;
    u8 wave = 0;
    Queue queue = kLdsQueue;
    bool atomic = false;
  };

  struct Attempt;

  void split_cells_for(const LdsAccess& access);
  void write_cell(const Attempt& attempt, u32 cell, const u8* data);
  [[noreturn]] void report(const Attempt& attempt, u32 cell, const Write& other,
                           bool other_reads) const;

  std::span<const Clock> clocks_;
  std::span<const u8> lds_;
  const Instruction* program_;
  u32 cell_shift_ = 0;
  std::vector<Write> writes_;
  std::vector<Stamp> reads_;  // By cell, and then by wave.
};

}  // namespace emu
