// What a wave's waits and barriers prove about its memory operations (section 4.4).
//
// The emulator completes every access at once. The checker ignores that, and takes an operation as
// complete only when a wait has covered it, and as visible to other waves only after a barrier
// that follows the wait.
#pragma once

#include <algorithm>

#include "isa/instruction.h"

namespace emu {

// A wave's operations are numbered from 1 in each queue. Scalar loads may complete in any order,
// and the others complete in the order of their issue.
enum Queue : u8 { kVectorQueue, kLdsQueue, kScalarQueue, kQueues };

struct Clock {
  using Counts = std::array<u64, kQueues>;
  Counts issued = {}, completed = {}, published = {};

  void wait(u32 vmcnt, u32 lgkmcnt) {
    leave_outstanding(kVectorQueue, vmcnt);
    // Scalar loads share this counter, but whichever of them are outstanding, no more than
    // `lgkmcnt` LDS operations are.
    leave_outstanding(kLdsQueue, lgkmcnt);
    if (lgkmcnt == 0) leave_outstanding(kScalarQueue, 0);
  }

  void leave_outstanding(Queue queue, u64 count) {
    completed[queue] = std::max(completed[queue], issued[queue] - std::min(issued[queue], count));
  }
};

}  // namespace emu
