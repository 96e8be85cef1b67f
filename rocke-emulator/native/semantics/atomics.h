// The read-modify-write operations, which LDS and global memory share.
#pragma once

#include <span>

#include "isa/instruction.h"

namespace emu {

struct Atomic {
  // "ds_" + lds_name + "_" + lds_type, and "global_atomic_" + global_name, which is null if GFX9
  // has none. Later generations name their global atomics as the LDS does.
  const char *lds_name, *lds_type, *global_name;
  u32 bytes;
  AtomicUpdate update;
  bool two_values = false;

  Semantics semantics(Handler run, Kind kind) const {
    const u32 traits = kStores | (two_values ? u32{kTwoValues} : 0);
    return {.run = run, .kind = kind, .traits = traits, .bytes = bytes, .update = update};
  }
};

std::span<const Atomic> atomics();

}  // namespace emu
