// What a wave's waits and barriers prove about its memory operations (section 4.4).
//
// The emulator completes every access at once. The checker ignores that, and takes an operation as
// complete only when a wait has covered it, and as visible to other waves only after a barrier
// that follows the wait. Of a split barrier, the signal must follow the wait.
#pragma once

#include <algorithm>

#include "base/target.h"
#include "isa/instruction.h"

namespace emu {

struct Clock {
  using Counts = std::array<u64, kQueues>;
  Counts issued = {}, completed = {}, published = {};
  Counts signalled = {};  // What had completed at the wave's last s_barrier_signal.

  void wait(const Waits& waits) {
    for (u32 queue = 0; queue < kQueues; ++queue) {
      if (waits[queue] == kNoWait || waits[queue] > issued[queue]) continue;
      completed[queue] = std::max(completed[queue], issued[queue] - waits[queue]);
    }
  }
};

inline const char* counter_of(const Target& target, Queue queue) {
  constexpr const char* kSplit[] = {"loadcnt", "dscnt", "asynccnt", "kmcnt", "storecnt"};
  if (target.since(Generation::gfx12)) return kSplit[queue];
  return queue == kVectorQueue ? "vmcnt" : queue == kStoreQueue ? "vscnt" : "lgkmcnt";
}

}  // namespace emu
