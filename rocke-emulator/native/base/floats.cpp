// Rounding to, and decoding of, the narrow floating-point formats.
#include "base/floats.h"

#include <algorithm>

namespace emu {

using enum Minifloat::Specials;

const Minifloat kE4M3{4, 3, 7, all_ones};
const Minifloat kE5M2{5, 2, 15, ieee};
const Minifloat kE4M3Fnuz{4, 3, 8, negative_zero};
const Minifloat kE5M2Fnuz{5, 2, 16, negative_zero};
const Minifloat kE2M3{2, 3, 1, none};
const Minifloat kE3M2{3, 2, 3, none};
const Minifloat kE2M1{2, 1, 1, none};

u32 to_f16_toward_zero(float value) {
  const u32 nearest = to_f16(value);
  return nearest - (std::fabs(from_f16(nearest)) > std::fabs(value));
}

float to_f32_sticky(double value) {
  const float nearest = float(value);
  if (nearest == value || !std::isfinite(nearest)) return nearest;
  const u32 toward_zero = bit_cast<u32>(nearest) - (std::fabs(nearest) > std::fabs(value));
  return bit_cast<float>(toward_zero | 1);
}

Minifloat::Minifloat(u32 exponent_bits, u32 mantissa_bits, i32 bias, Specials specials)
    : width_(1 + exponent_bits + mantissa_bits),
      mantissa_bits_(mantissa_bits),
      bias_(bias),
      specials_(specials) {
  const u32 sign = 1u << (width_ - 1);
  for (u32 code = 0; code < sign; ++code) {
    const u32 exponent = code >> mantissa_bits, mantissa = code & low_bits(mantissa_bits);
    const u32 significand = exponent ? mantissa | 1u << mantissa_bits : mantissa;
    float value = std::ldexp(float(significand), std::max<i32>(exponent, 1) - bias - mantissa_bits);
    if (specials == ieee && exponent == low_bits(exponent_bits)) value = mantissa ? NAN : INFINITY;
    if (specials == all_ones && code == sign - 1) value = NAN;
    if (std::isfinite(value)) largest_ = code;
    values_[code] = value;
    values_[code | sign] = -value;
  }
  if (specials == negative_zero) values_[sign] = NAN;
}

u32 Minifloat::encode(double value, bool saturate) const {
  const u32 sign_bit = 1u << (width_ - 1), sign = std::signbit(value) ? sign_bit : 0;
  const u32 nan = specials_ == negative_zero ? sign_bit : sign | (sign_bit - 1);
  if (std::isnan(value)) return nan;

  const double magnitude = std::min(std::fabs(value), 0x1p20);
  const i32 exponent = std::max(magnitude ? std::ilogb(magnitude) : -bias_, 1 - bias_);
  const u32 steps = std::nearbyint(std::ldexp(magnitude, i32(mantissa_bits_) - exponent));
  // A significand that rounds up to the next power of two carries into the exponent.
  const u32 code = (u32(exponent + bias_ - 1) << mantissa_bits_) + steps;
  if (code > largest_) {
    if (saturate || specials_ == none) return sign | largest_;
    return specials_ == ieee ? sign | (largest_ + 1) : nan;
  }
  return code == 0 && specials_ == negative_zero ? 0 : sign | code;
}

}  // namespace emu
