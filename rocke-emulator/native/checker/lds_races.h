// Finds accesses to the LDS that no wait and barrier put in order.
#pragma once

#include <map>
#include <set>

#include "base/fault.h"
#include "checker/clock.h"
#include "semantics/transfer.h"

namespace emu {

// Remembers, for each cell of the LDS, its last write and every wave's last read. Whichever of two
// unordered accesses runs second finds the other, so the order in which waves run does not matter.
//
// Some writes commute: atomics, and plain writes of one value. While a cell's latest writes do, it
// keeps every wave's, and the last access before them that did not.
//
// Cells start at 16 bytes, and are split when an access first covers only part of one.
class LdsShadow {
 public:
  LdsShadow(const Target& target, std::span<const Clock> clocks, std::span<const u8> lds,
            const Instruction* program);

  void clear();
  // Call before the access is made. Throws on a race.
  void record(Site site, Queue queue, const LdsAccess& access);
  // A race that `record` held back, and that has not been excused since; or null.
  const Fault* unexcused_race() const;
  bool reads_unwritten(const LdsAccess& access) const;
  bool is_written(u32 address) const { return cells_[address >> cell_shift_].last.present(); }

 private:
  struct Access {
    u64 number : 33 = 0;       // In its queue.
    u64 instruction : 23 = 0;  // An index in the program.
    u64 wave : 5 = 0;
    u64 queue : 2 = kLdsQueue;
    u64 atomic : 1 = false;

    bool present() const { return number != 0; }
  };

  struct Cell {
    Access last;
    u32 peers = 0;              // The waves with a write that commutes with the last.
    bool has_obstacle = false;  // Whether an access that did not commute may still be unordered.
    bool obstacle_reads = false;
  };

  struct Attempt;

  bool is_published(Access access) const {
    return access.number <= clocks_[access.wave].published[access.queue];
  }
  void split_cells_for(const LdsAccess& access);
  Access* history(u32 cell);
  Access write_by(u32 wave, u32 cell);
  Access unordered_write(const Attempt& attempt, u32 cell);
  void read_cell(const Attempt& attempt, u32 cell);
  void write_cell(const Attempt& attempt, u32 cell, const u8* data);
  bool order_after_writes(const Attempt& attempt, u32 cell, const u8* data);
  void set_obstacle(u32 cell, Access access, bool reads);
  void suspect(const Attempt& attempt, u32 cell, Access other, bool other_reads);
  Fault race(const Attempt& attempt, u32 cell, Access other, bool other_reads) const;

  const Target& target_;
  std::span<const Clock> clocks_;
  std::span<const u8> lds_;
  const Instruction* program_;
  u32 cell_shift_ = 0;
  std::vector<Cell> cells_;
  std::vector<Access> reads_;    // By cell, and then by wave.
  std::vector<Access> history_;  // By cell: each wave's write, then the obstacle. Made on demand.
  // A compare-and-swap loop starts with a plain read, which may be stale. So a read that races with
  // an atomic is only suspected, until no such loop has claimed it. Both are by reading
  // instruction.
  std::map<u32, Fault> suspects_;
  std::set<u32> first_guesses_;
};

}  // namespace emu
