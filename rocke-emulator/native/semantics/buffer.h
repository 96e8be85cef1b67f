// The buffer resource, and its range check. Each generation has changed both.
#pragma once

#include <algorithm>

#include "base/fault.h"
#include "machine/wave.h"

namespace emu {

// Section 9.1.8 of the CDNA4 ISA, and 9.6 of the later ones.
class Resource {
 public:
  u64 base, records;
  u32 stride;

  Resource(const Wave& wave, const Operand& operand) : generation_(wave.env->target->generation) {
    constexpr u32 kStrideScales[] = {1, 4, 8, 32};
    const u64 low = wave.pair(operand.reg), high = wave.pair(operand.reg + 2);
    bool swizzled;
    if (generation_ == Generation::gfx1250) {
      base = low & low_bits(57);
      records = (low >> 57 | high << 7) & low_bits(45);
      stride = field(high, 57, 44);
      stride_scale_ = kStrideScales[field(high, 59, 58)];
      check_ = bit(high, 61);
      swizzled = bit(high, 60);
    } else {
      base = low & low_bits(48);
      records = u32(high);
      stride = field(low, 61, 48);
      if (generation_ == Generation::gfx12) stride_scale_ = kStrideScales[field(high, 51, 50)];
      check_ = field(high, 61, 60);
      unbound_ = field(high, 49, 44) == 0;
      swizzled = bit(low, 63) || bit(high, 55) || (bit(low, 62) && generation_ != Generation::gfx9);
    }
    if (swizzled) {
      fail(FaultKind::unsupported_instruction,
           "the emulator has no swizzled or per-lane (ADD_TID) buffers");
    }
    if (generation_ != Generation::gfx9 && field(high, 63, 62) != 0) {
      fail(FaultKind::illegal_instruction, "its resource has type ", field(high, 63, 62),
           ", and a buffer's is 0");
    }
  }

  // What a vector access multiplies its index by.
  u64 record_bytes() const { return stride * stride_scale_; }

  // After GFX9 (section 9.4.1): how many bytes are in range from there on; negative if none are.
  i64 room(u32 index, i64 offset, u32 scalar_offset) const {
    constexpr i64 kUnchecked = 16;
    const i64 record = record_bytes(), left = i64(records) - scalar_offset - offset;
    if (generation_ == Generation::gfx1250) {
      const i64 in_buffer = left - index * record;
      return check_ ? std::min(in_buffer, record - scalar_offset - offset) : in_buffer;
    }
    if (unbound_) return 0;
    switch (check_) {
      case 0: return index < records ? record - offset : 0;
      case 1: return index < records ? kUnchecked : 0;
      case 2: return records ? kUnchecked : 0;
      default: return left;
    }
  }

 private:
  Generation generation_;
  u32 stride_scale_ = 1;
  u32 check_;             // OOB_SELECT
  bool unbound_ = false;  // Its format is INVALID.
};

}  // namespace emu
