// Fixed-width integers, bit fields and unaligned memory.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>

namespace emu {

static_assert(std::endian::native == std::endian::little, "the GPU's memory is used in place");

using u8 = std::uint8_t;
using u16 = std::uint16_t;
using u32 = std::uint32_t;
using u64 = std::uint64_t;
using i8 = std::int8_t;
using i16 = std::int16_t;
using i32 = std::int32_t;
using i64 = std::int64_t;
using std::bit_cast;
using std::size_t;

constexpr u64 low_bits(u32 count) { return count >= 64 ? ~u64{0} : (u64{1} << count) - 1; }

// word[high:low], as the ISA manuals write it.
constexpr u32 field(u64 word, u32 high, u32 low) {
  return (word >> low) & low_bits(high - low + 1);
}

constexpr bool bit(u64 word, u32 index) { return (word >> index) & 1; }

constexpr i64 sign_extend(u64 value, u32 width) {
  return width == 0 ? 0 : i64(value << (64 - width)) >> (64 - width);
}

constexpr u64 join(u32 low, u32 high) { return low | u64{high} << 32; }

constexpr u64 reverse_bits(u64 value, u32 width) {
  u64 reversed = 0;
  for (u32 i = 0; i < width; ++i) reversed |= u64{bit(value, i)} << (width - 1 - i);
  return reversed;
}

// The GPU's bit searches give -1 when they find nothing.
template <class T>
constexpr i32 first_one_from_low(T value) {
  return value ? std::countr_zero(value) : -1;
}

template <class T>
constexpr i32 first_one_from_high(T value) {
  return value ? std::countl_zero(value) : -1;
}

template <class T>
T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

// The indices of a mask's set bits, lowest first: `for (u32 lane : SetBits{exec})`.
struct SetBits {
  u64 mask;
  SetBits begin() const { return *this; }
  SetBits end() const { return {0}; }
  u32 operator*() const { return std::countr_zero(mask); }
  void operator++() { mask &= mask - 1; }
  bool operator==(const SetBits&) const = default;
};

}  // namespace emu
