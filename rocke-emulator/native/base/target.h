// The GPUs that can be emulated.
#pragma once

#include <span>
#include <string_view>

#include "base/bits.h"

namespace emu {

class Minifloat;

// Lanes that use the LDS in the same cycle, and so can conflict. The masks cover lanes 0 to 63.
struct BankRule {
  u32 banks;
  std::span<const u64> phases;
};

// In order of age. Each one encodes instructions, counts waits and describes buffers in its own
// way.
enum class Generation { gfx9, gfx11, gfx12, gfx1250 };

struct Target {
  std::string_view name;
  u32 elf_machine;  // EF_AMDGPU_MACH
  Generation generation;
  u32 major, minor;
  u32 lanes;             // Of a wave.
  u32 vector_registers;  // That a wave can name, with the AGPRs.
  u32 compute_units;
  u32 lds_bytes;
  u32 widest_load_to_lds;  // In bytes a lane.
  const Minifloat* fp8;
  const Minifloat* bf8;
  BankRule lds_reads[4], lds_writes[4];  // By dwords a lane, less one.

  bool is_gfx9() const { return generation == Generation::gfx9; }
  bool is_gfx950() const { return is_gfx9() && minor == 5; }
  bool is_gfx1250() const { return generation == Generation::gfx1250; }
  bool since(Generation first) const { return generation >= first; }
};

inline constexpr u32 kMaxWorkgroupSize = 1024;

// In the order of the HIP devices.
std::span<const Target> targets();

}  // namespace emu
