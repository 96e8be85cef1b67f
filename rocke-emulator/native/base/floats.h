// The floating-point formats narrower than 32 bits.
#pragma once

#include <array>
#include <cmath>

#include "base/bits.h"

namespace emu {

// The 16-bit conversions have no branches, so that loops over lanes vectorise.

inline float from_f16(u32 half) {
  const u32 shifted = (half & 0x7fff) << 13;
  const u32 normal = shifted + (shifted >= 0x0f800000 ? 0x70000000 : 0x38000000);
  const u32 subnormal = bit_cast<u32>(bit_cast<float>(shifted + 0x38800000) - 0x1p-14f);
  return bit_cast<float>((shifted < 0x00800000 ? subnormal : normal) | (half & 0x8000) << 16);
}

inline u32 to_f16(float value) {
  const u32 bits = bit_cast<u32>(value), magnitude = bits & 0x7fffffff;
  const u32 normal = (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
  // Adding one half leaves the value, rounded to a multiple of 2^-24, in the low bits.
  const u32 subnormal = bit_cast<u32>(bit_cast<float>(magnitude) + 0.5f) - 0x3f000000;
  const u32 special = magnitude > 0x7f800000 ? 0x7e00 | (magnitude >> 13 & 0x3ff) : 0x7c00;
  const u32 finite = magnitude < 0x38800000 ? subnormal : normal;
  return (magnitude >= 0x47800000 ? special : finite) | (bits >> 16 & 0x8000);
}

inline float from_bf16(u32 half) { return bit_cast<float>(half << 16); }

inline u32 to_bf16(float value) {
  const u32 bits = bit_cast<u32>(value);
  return value != value ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline float flush_subnormal(float value) {
  const u32 bits = bit_cast<u32>(value);
  return bit_cast<float>(bits & 0x7f800000 ? bits : bits & 0x80000000);
}

u32 to_f16_toward_zero(float value);

// Rounds to odd, so that rounding the result again to 16 bits is as good as rounding once.
float to_f32_sticky(double value);

// The power of two that an E8M0 block scale stands for.
inline float from_e8m0(u32 scale) {
  return scale == 255 ? NAN : std::ldexp(1.0f, i32(scale) - 127);
}

// A format of 8 bits or fewer.
class Minifloat {
 public:
  enum class Specials {
    none,           // Every pattern is a number.
    ieee,           // The top exponent holds infinity and NaN.
    all_ones,       // No infinity; one NaN of each sign.
    negative_zero,  // FNUZ: no infinity, and the pattern of -0 is NaN.
  };

  Minifloat(u32 exponent_bits, u32 mantissa_bits, i32 bias, Specials specials);

  u32 width() const { return width_; }
  float decode(u32 code) const { return values_[code & 0xff]; }
  // Rounds to nearest even. What is too large saturates if asked, or else is infinity or NaN.
  u32 encode(double value, bool saturate) const;

 private:
  u32 width_, mantissa_bits_;
  i32 bias_;
  Specials specials_;
  u32 largest_ = 0;  // The code of the largest finite value.
  std::array<float, 256> values_{};
};

extern const Minifloat kE4M3, kE5M2, kE4M3Fnuz, kE5M2Fnuz, kE2M3, kE3M2, kE2M1;

}  // namespace emu
