// Lets Ctrl-C stop a launch, in a host such as Python whose own handler only takes a note.
#pragma once

#include <atomic>

#include "base/bits.h"

namespace emu {

// Only one thread's launches are stopped, so that no two change the signal's handler at once.
void set_interruptible_thread(u64 thread);

// While it lives on that thread, SIGINT raises its flag, and then goes to the host's handler.
class InterruptWatch {
 public:
  InterruptWatch();
  InterruptWatch(const InterruptWatch&) = delete;
  ~InterruptWatch();

  const std::atomic<bool>& flag() const;

 private:
  bool watching_ = false;
};

}  // namespace emu
