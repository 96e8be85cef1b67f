// Finds accesses to global memory, by two waves of one workgroup, that no barrier puts in order.
#pragma once

#include <optional>
#include <unordered_map>

#include "base/fault.h"
#include "checker/clock.h"
#include "semantics/transfer.h"

namespace emu {

// Most kernels read much, and write it nowhere. So only writes are indexed by address. A read is
// compared with the earlier writes at once, and is logged to be compared with the later ones when
// the waves next meet.
class GlobalShadow {
 public:
  GlobalShadow(const Target& target, std::span<const Clock> clocks);

  void clear();
  // Call before the access is made. Throws on a race that is already plain.
  void record(Site site, Queue queue, const GlobalAccess& access);
  // A logged read that a later write races with.
  std::optional<Fault> overwritten_read() const;
  // Call once the clocks show the barrier.
  void pass_barrier();
  std::span<const Clock::Counts> ordered() const { return ordered_; }

 private:
  static constexpr u32 kLineBytes = 64;

  // The bytes of one line that one instruction accessed.
  struct Touch {
    u64 line, bytes;
    u64 number;  // In its queue.
    Site site;
    Queue queue;
    LdsAccess::Action action;
  };

  bool is_ordered(const Touch& touch) const {
    return touch.number <= ordered_[touch.site.wave][touch.queue];
  }
  bool may_be_written(u64 line) const { return line >= first_line_ && line <= last_line_; }
  const Touch* rival(const Touch& touch) const;
  void read(Touch touch);
  void write(const Touch& touch, const u8* data);
  Fault race(const Touch& earlier, const Touch& later, const char* hazard) const;

  const Target& target_;
  std::span<const Clock> clocks_;
  std::vector<Clock::Counts> ordered_;  // By wave: what precedes the others' accesses from now on.
  std::vector<Touch> reads_;
  std::unordered_multimap<u64, Touch> writes_;  // By line. Some may have been ordered since.
  u64 first_line_ = ~u64{0}, last_line_ = 0;
  size_t writes_kept_ = 0;  // By the last sweep.
};

}  // namespace emu
