// The table of atomic operations (sections 12.13 and 12.15).
#include "semantics/atomics.h"

#include <algorithm>

#include "base/floats.h"

namespace emu {
namespace {

// Operands arrive zero-extended, and the result is truncated, so most serve both widths.
u64 add(u64 old, u64 data, u64) { return old + data; }
u64 subtract(u64 old, u64 data, u64) { return old - data; }
u64 subtract_from(u64 old, u64 data, u64) { return data - old; }
u64 increment(u64 old, u64 limit, u64) { return old >= limit ? 0 : old + 1; }
u64 decrement(u64 old, u64 limit, u64) { return old == 0 || old > limit ? limit : old - 1; }
u64 bit_and(u64 old, u64 data, u64) { return old & data; }
u64 bit_or(u64 old, u64 data, u64) { return old | data; }
u64 bit_xor(u64 old, u64 data, u64) { return old ^ data; }
u64 mask_or(u64 old, u64 mask, u64 data) { return (old & ~mask) | data; }
u64 exchange(u64, u64 data, u64) { return data; }
u64 subtract_if_enough(u64 old, u64 data, u64) { return old >= data ? old - data : old; }
u64 subtract_to_zero(u64 old, u64 data, u64) { return old >= data ? old - data : 0; }
// On GFX9, the two memories take these operands in opposite orders.
u64 compare_store(u64 old, u64 expected, u64 data) { return old == expected ? data : old; }
u64 compare_swap(u64 old, u64 data, u64 expected) { return old == expected ? data : old; }

template <class T>
u64 minimum(u64 old, u64 data, u64) {
  return std::min(T(old), T(data));
}

template <class T>
u64 maximum(u64 old, u64 data, u64) {
  return std::max(T(old), T(data));
}

template <class T, auto Function>
u64 on_floats(u64 old, u64 data, u64) {
  u64 result = 0;
  store<T>(&result, Function(load<T>(&old), load<T>(&data)));
  return result;
}

constexpr auto kPlus = [](auto a, auto b) { return a + b; };
constexpr auto kMin = [](auto a, auto b) { return std::fmin(a, b); };
constexpr auto kMax = [](auto a, auto b) { return std::fmax(a, b); };

template <auto Widen, auto Narrow>
u64 add_halves(u64 old, u64 data, u64) {
  return Narrow(Widen(old) + Widen(data)) | Narrow(Widen(old >> 16) + Widen(data >> 16)) << 16;
}

constexpr Atomic kAtomics[] = {
    {"add", "u32", "add", 4, add},
    {"add", "u64", "add_x2", 8, add},
    {"sub", "u32", "sub", 4, subtract},
    {"sub", "u64", "sub_x2", 8, subtract},
    {"rsub", "u32", nullptr, 4, subtract_from},
    {"rsub", "u64", nullptr, 8, subtract_from},
    {"cond_sub", "u32", nullptr, 4, subtract_if_enough},
    {"sub_clamp", "u32", nullptr, 4, subtract_to_zero},
    {"inc", "u32", "inc", 4, increment},
    {"inc", "u64", "inc_x2", 8, increment},
    {"dec", "u32", "dec", 4, decrement},
    {"dec", "u64", "dec_x2", 8, decrement},
    {"min", "i32", "smin", 4, minimum<i32>},
    {"min", "i64", "smin_x2", 8, minimum<i64>},
    {"min", "u32", "umin", 4, minimum<u32>},
    {"min", "u64", "umin_x2", 8, minimum<u64>},
    {"max", "i32", "smax", 4, maximum<i32>},
    {"max", "i64", "smax_x2", 8, maximum<i64>},
    {"max", "u32", "umax", 4, maximum<u32>},
    {"max", "u64", "umax_x2", 8, maximum<u64>},
    {"and", "b32", "and", 4, bit_and},
    {"and", "b64", "and_x2", 8, bit_and},
    {"or", "b32", "or", 4, bit_or},
    {"or", "b64", "or_x2", 8, bit_or},
    {"xor", "b32", "xor", 4, bit_xor},
    {"xor", "b64", "xor_x2", 8, bit_xor},
    {"wrxchg", "b32", "swap", 4, exchange},
    {"wrxchg", "b64", "swap_x2", 8, exchange},
    {"mskor", "b32", nullptr, 4, mask_or, true},
    {"mskor", "b64", nullptr, 8, mask_or, true},
    {"cmpst", "b32", nullptr, 4, compare_store, true},
    {"cmpst", "b64", nullptr, 8, compare_store, true},
    {"cmpstore", "b32", "cmpswap", 4, compare_swap, true},
    {"cmpstore", "b64", "cmpswap_x2", 8, compare_swap, true},
    {"add", "f32", "add_f32", 4, on_floats<float, kPlus>},
    {"add", "f64", "add_f64", 8, on_floats<double, kPlus>},
    {"min", "f32", nullptr, 4, on_floats<float, kMin>},
    {"min", "f64", "min_f64", 8, on_floats<double, kMin>},
    {"max", "f32", nullptr, 4, on_floats<float, kMax>},
    {"max", "f64", "max_f64", 8, on_floats<double, kMax>},
    {"pk_add", "f16", "pk_add_f16", 4, add_halves<from_f16, to_f16>},
    {"pk_add", "bf16", "pk_add_bf16", 4, add_halves<from_bf16, to_bf16>},
};

}  // namespace

std::span<const Atomic> atomics() { return kAtomics; }

}  // namespace emu
