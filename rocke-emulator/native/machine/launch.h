// Runs a grid of workgroups on the CPU's threads.
#pragma once

#include <atomic>

#include "loader/code_object.h"
#include "machine/global_memory.h"
#include "machine/wave.h"

namespace emu {

using Dimensions = std::array<u32, 3>;

struct Launch {
  const CodeObject& object;
  const Kernel& kernel;
  Dimensions grid, block;  // In workgroups, and in work-items.
  u32 dynamic_lds_bytes;
  std::vector<u8> arguments;  // The explicit ones, laid out as the kernel expects.
  AddressSpace memory;
  bool checking;
  bool workgroups_may_race;  // Even while checking.
  u64 instruction_limit;
  const std::atomic<bool>& interrupted;

  u32 workgroup_size() const { return block[0] * block[1] * block[2]; }
  u32 lds_bytes() const { return kernel.descriptor.lds_bytes + dynamic_lds_bytes; }
};

// What a runtime puts in memory for a kernel to read.
struct Dispatch {
  Bytes kernarg, packet;
};

// Returns when the grid has finished. Of several faults, it throws the lowest workgroup's.
Counters run(Launch launch);

}  // namespace emu
