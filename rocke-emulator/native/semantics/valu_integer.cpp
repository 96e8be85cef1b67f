// The vector ALU's integer and bit operations.
#include <algorithm>
#include <limits>

#include "base/fault.h"
#include "semantics/valu.h"

namespace emu {
namespace {

using enum Type;

template <class T>
T saturate(i64 value) {
  return std::clamp<i64>(value, std::numeric_limits<T>::min(), std::numeric_limits<T>::max());
}

// An operation whose exact result is wrapped, or under CLAMP is saturated.
template <class T, auto Exact, class... Sources>
Semantics clampable() {
  Semantics op = valu<[](Sources... sources) { return T(Exact(sources...)); }>();
  op.saturating = valu<[](Sources... sources) { return saturate<T>(Exact(sources...)); }>().kernel;
  return op;
}

i64 plus(i64 a, i64 b) { return a + b; }
i64 minus(i64 a, i64 b) { return a - b; }
i64 minus_reversed(i64 a, i64 b) { return b - a; }
i64 multiply_add(i64 a, i64 b, i64 c) { return u64(a) * u64(b) + u64(c); }

template <class T, u32 Width>
i64 element(u32 word, u32 index = 0) {
  const u32 up = 32 - Width * (index + 1);
  return T(word << up) >> (32 - Width);
}

template <class T>
i64 multiply_24(T a, T b) {
  return element<T, 24>(a) * element<T, 24>(b);
}

template <class T>
i64 multiply_add_24(T a, T b, T c) {
  return multiply_24(a, b) + c;
}

template <class T, u32 Width>
i64 dot(u32 a, u32 b, T sum) {
  i64 exact = sum;
  for (u32 i = 0; i < 32 / Width; ++i) exact += element<T, Width>(a, i) * element<T, Width>(b, i);
  return exact;
}

template <u32 Width>
i64 sum_of_differences(u32 a, u32 b, u32 sum) {
  i64 exact = sum;
  for (u32 i = 0; i < 32 / Width; ++i)
    exact += std::abs(element<u32, Width>(a, i) - element<u32, Width>(b, i));
  return exact;
}

// Leaves out the bytes at which `reference` is zero.
i64 masked_sum_of_differences(u32 a, u32 reference, u32 sum) {
  for (u32 byte = 0xff; byte; byte <<= 8) a &= reference & byte ? ~0u : ~byte;
  return sum_of_differences<8>(a, reference, sum);
}

i64 high_sum_of_differences(u32 a, u32 b, u32 sum) {
  return (sum_of_differences<8>(a, b, 0) << 16) + sum;
}

u32 average_bytes(u32 a, u32 b, u32 round_up) {
  return (a & b) + ((a ^ b) >> 1 & 0x7f7f7f7f) + ((a ^ b) & round_up & 0x01010101);
}

// Each byte of the selector picks a byte of {high, low}, a sign, or a constant.
u32 permute_bytes(u32 high, u32 low, u32 selector) {
  const u64 bytes = join(low, high);
  u32 result = 0;
  for (u32 shift = 0; shift < 32; shift += 8) {
    const u32 choice = u8(selector >> shift);
    const u8 byte = choice < 8    ? bytes >> 8 * choice
                    : choice < 12 ? -u32{bit(bytes, 16 * (choice - 8) + 15)}
                                  : -u32{choice > 12};
    result |= u32{byte} << shift;
  }
  return result;
}

u32 truth_table(Context context, u32 a, u32 b, u32 c) {
  u32 result = 0;
#pragma GCC unroll 8
  for (u32 row = 0; row < 8; ++row) {
    const u32 matches = (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
    result |= matches & -u32{bit(context.immediate, row)};
  }
  return result;
}

void add_bit_operations(Table& table) {
  const Semantics move = valu<[](u32 a) { return a; }>();
  table.add("v_mov_b32", move);
  table.add("v_accvgpr_read_b32", move.with(kReadsAccumulator));
  table.add("v_accvgpr_write_b32", move.with(kWritesAccumulator));
  table.add("v_accvgpr_mov_b32", move.with(kReadsAccumulator | kWritesAccumulator));
  table.add("v_mov_b64", valu<[](u64 a) { return a; }>());
  table.add("v_cndmask_b32", valu<[](u32 a, u32 b, bool pick_b) { return pick_b ? b : a; }>());
  table.add("v_not_b32", valu<[](u32 a) { return ~a; }>());
  table.add("v_and_b32", valu<[](u32 a, u32 b) { return a & b; }>());
  table.add("v_or_b32", valu<[](u32 a, u32 b) { return a | b; }>());
  table.add("v_xor_b32", valu<[](u32 a, u32 b) { return a ^ b; }>());
  table.add("v_xnor_b32", valu<[](u32 a, u32 b) { return ~(a ^ b); }>());
  table.add("v_or3_b32", valu<[](u32 a, u32 b, u32 c) { return a | b | c; }>());
  table.add("v_and_or_b32", valu<[](u32 a, u32 b, u32 c) { return (a & b) | c; }>());
  table.add("v_bfi_b32", valu<[](u32 mask, u32 a, u32 b) { return (mask & a) | (~mask & b); }>());
  table.add("v_bitop3_b32", valu<truth_table>().with(kTruthTable));
  table.add("v_bitop3_b16", half(valu<truth_table>()).with(kTruthTable | kKeepsHalf));
  table.add("v_perm_b32", fast_valu<permute_bytes>());
  table.add("v_bfm_b32",
            valu<[](u32 width, u32 at) { return u32(low_bits(width % 32) << at % 32); }>());
  table.add(
      "v_bfe_u32",
      valu<[](u32 a, u32 at, u32 width) { return (a >> at % 32) & ((1u << width % 32) - 1); }>());
  table.add(
      "v_bfe_i32",
      valu<[](i32 a, u32 at, u32 width) { return i32(sign_extend(a >> at % 32, width % 32)); }>());
  table.add("v_alignbit_b32",
            valu<[](u32 high, u32 low, u32 n) { return u32(join(low, high) >> n % 32); }>());
  table.add("v_alignbyte_b32",
            valu<[](u32 high, u32 low, u32 n) { return u32(join(low, high) >> n % 4 * 8); }>());
  table.add("v_bfrev_b32", valu<[](u32 a) { return u32(reverse_bits(a, 32)); }>());
  table.add("v_ffbl_b32", valu<first_one_from_low<u32>>());
  table.add("v_ffbh_u32", valu<first_one_from_high<u32>>());
  table.add("v_ffbh_i32", valu<[](i32 a) { return first_one_from_high<u32>(a < 0 ? ~a : a); }>());
  table.add("v_bcnt_u32_b32", valu<[](u32 a, u32 sum) { return std::popcount(a) + sum; }>());
  table.add("v_mbcnt_lo_u32_b32", valu<[](Context context, u32 mask, u32 sum) {
              return std::popcount(mask & low_bits(context.lane)) + sum;
            }>());
  table.add("v_mbcnt_hi_u32_b32", valu<[](Context context, u32 mask, u32 sum) {
              return std::popcount(mask & low_bits(context.lane) >> 32) + sum;
            }>());
}

template <class T, u32 Bits>
T shift_left(u32 count, T value) {
  return value << count % Bits;
}

template <class T, u32 Bits>
T shift_right(u32 count, T value) {
  return value >> count % Bits;
}

// Adds the 16-bit form of an operation, and the packed one.
void add_halves(Table& table, std::string_view name, const Semantics& op) {
  table.add(concat("v_", name), half(op));
  table.add(concat("v_pk_", name), packed(half(op)));
}

void add_shifts(Table& table) {
  table.add("v_lshlrev_b32", fast_valu<shift_left<u32, 32>>());
  table.add("v_lshrrev_b32", fast_valu<shift_right<u32, 32>>());
  table.add("v_ashrrev_i32", fast_valu<shift_right<i32, 32>>());
  table.add("v_lshlrev_b64", valu<shift_left<u64, 64>>());
  table.add("v_lshrrev_b64", valu<shift_right<u64, 64>>());
  table.add("v_ashrrev_i64", valu<shift_right<i64, 64>>());
  add_halves(table, "lshlrev_b16", valu<shift_left<u32, 16>>());
  add_halves(table, "lshrrev_b16", valu<shift_right<u32, 16>>());
  add_halves(table, "ashrrev_i16", valu<shift_right<i32, 16>>());
  table.add("v_lshl_add_u32", fast_valu<[](u32 a, u32 n, u32 c) { return (a << n % 32) + c; }>());
  table.add("v_lshl_or_b32", fast_valu<[](u32 a, u32 n, u32 c) { return (a << n % 32) | c; }>());
  table.add("v_add_lshl_u32", fast_valu<[](u32 a, u32 b, u32 n) { return (a + b) << n % 32; }>());
  table.add("v_lshl_add_u64", fast_valu<[](u64 a, u32 n, u64 c) { return (a << n % 8) + c; }>());
}

template <auto Exact>
Flagged<u32> with_carry(u32 a, u32 b, bool carry) {
  const i64 exact = Exact(a, b) + (Exact == plus ? carry : -i64{carry});
  return {u32(exact), exact != u32(exact)};
}

template <auto Exact>
void add_additive(Table& table, std::string_view name, std::string_view name_with_carry) {
  const Semantics op = clampable<u32, Exact, u32, u32>();
  table.add(concat("v_", name, "_u32"), op);
  add_halves(table, concat(name, "_u16"), op);
  Semantics carrying = valu<[](u32 a, u32 b) { return with_carry<Exact>(a, b, false); }>();
  carrying.saturating =
      valu<[](u32 a, u32 b) {
        return Flagged{saturate<u32>(Exact(a, b)), with_carry<Exact>(a, b, false).flag};
      }>()
          .kernel;
  table.add(concat("v_", name, "_co_u32"), carrying);
  table.add(concat("v_", name_with_carry, "_co_u32"), valu<with_carry<Exact>>());
  const Semantics with_sign = clampable<i32, Exact, i32, i32>();
  table.add(concat("v_", name, "_i32"), with_sign);
  add_halves(table, concat(name, "_i16"), with_sign.with(kKeepsHalf));
}

// The operations that exist for both signed and unsigned operands.
template <class T>
void add_for_signedness(Table& table, std::string_view sign) {
  using Wide = std::conditional_t<std::is_signed_v<T>, i64, u64>;
  const std::string t16 = concat(sign, 16), t32 = concat(sign, 32),
                    t24 = concat(t32, "_", sign, 24);
  const auto add_sizes = [&](std::string_view stem, const Semantics& op) {
    table.add(concat("v_", stem, t32), op);
    add_halves(table, concat(stem, t16), op);
  };
  add_sizes("min_", valu<[](T a, T b) { return std::min(a, b); }>());
  add_sizes("max_", valu<[](T a, T b) { return std::max(a, b); }>());
  add_sizes("min3_",
            valu<[](T a, T b, T c) { return std::min(std::min(a, b), c); }>().with(kKeepsHalf));
  add_sizes("max3_",
            valu<[](T a, T b, T c) { return std::max(std::max(a, b), c); }>().with(kKeepsHalf));
  add_sizes(
      "med3_",
      valu<[](T a, T b, T c) { return std::max(std::min(a, b), std::min(std::max(a, b), c)); }>()
          .with(kKeepsHalf));

  table.add(concat("v_mul_", t24), clampable<T, multiply_24<T>, T, T>());
  table.add(concat("v_mad_", t24), clampable<T, multiply_add_24<T>, T, T, T>());
  table.add(concat("v_mul_hi_", t24), valu<[](T a, T b) { return T(multiply_24(a, b) >> 32); }>());
  table.add(concat("v_mul_hi_", t32), valu<[](T a, T b) { return T(Wide{a} * b >> 32); }>());
  table.add(concat("v_mad_", sign, "64_", t32), valu<[](T a, T b, Wide c) {
              const __int128 exact = __int128{a} * b + c;
              return Flagged{Wide(exact), bool(exact >> 64 & 1)};
            }>());

  const Semantics mad = clampable<T, multiply_add, T, T, T>();
  Semantics mad16 = half(mad);
  // An unsigned product can pass 2^31, where narrowing would take it for a negative number.
  mad16.saturating =
      valu<[](T a, T b, T c) { return saturate<i32>(multiply_add(a, b, c)); }>().kernel;
  table.add(concat("v_mad_", t16), mad16.with(kKeepsHalf));
  table.add(concat("v_mad_legacy_", t16), mad16);
  table.add(concat("v_pk_mad_", t16), packed(mad16));
  table.add(concat("v_mad_", t32, "_", t16), typed(mad, mad.dst, {mad16.dst, mad16.dst, mad.dst}));

  const auto add_dot = [&](u32 count, const Semantics& op) {
    table.add(concat("v_dot", count, "_", t32, "_", sign, 32 / count), op.with(kDot));
    table.add(concat("v_dot", count, "c_", t32, "_", sign, 32 / count), op.with(kDot | kTied));
  };
  add_dot(2, clampable<T, dot<T, 16>, u32, u32, T>());
  add_dot(4, clampable<T, dot<T, 8>, u32, u32, T>());
  add_dot(8, clampable<T, dot<T, 4>, u32, u32, T>());

  add_comparisons(table, t16, half(valu<compare<T>>()), kIntegerPredicates);
  add_comparisons(table, t32, valu<compare<T>>(), kIntegerPredicates);
  add_comparisons(table, concat(sign, 64), valu<compare<Wide>>(), kIntegerPredicates);
}

template <class Byte>
u32 shift_and_pack(i32 a, i32 b, u32 count) {
  return u8(saturate<Byte>(a >> count % 32)) | u8(saturate<Byte>(b >> count % 32)) << 8;
}

void add_packing(Table& table) {
  table.add("v_cvt_pk_u16_u32",
            valu<[](u32 a, u32 b) { return saturate<u16>(a) | u32{saturate<u16>(b)} << 16; }>());
  table.add(
      "v_cvt_pk_i16_i32",
      valu<[](i32 a, i32 b) { return u16(saturate<i16>(a)) | u32(saturate<i16>(b)) << 16; }>());
  table.add("v_sat_pk_u8_i16",
            valu<[](i32 a) { return saturate<u8>(i16(a)) | saturate<u8>(a >> 16) << 8; }>());
  table.add("v_ashr_pk_i8_i32",
            typed(valu<shift_and_pack<i8>>(), uint16, {int32, int32, uint32}).with(kKeepsHalf));
  table.add("v_ashr_pk_u8_i32",
            typed(valu<shift_and_pack<u8>>(), uint16, {int32, int32, uint32}).with(kKeepsHalf));
}

}  // namespace

void add_valu_integer(Table& table) {
  add_bit_operations(table);
  add_shifts(table);
  add_packing(table);
  add_additive<plus>(table, "add", "addc");
  add_additive<minus>(table, "sub", "subb");
  add_additive<minus_reversed>(table, "subrev", "subbrev");
  add_for_signedness<u32>(table, "u");
  add_for_signedness<i32>(table, "i");
  const Semantics multiply = fast_valu<[](u32 a, u32 b) { return a * b; }>();
  table.add("v_mul_lo_u32", multiply);
  add_halves(table, "mul_lo_u16", multiply);
  table.add("v_add3_u32", valu<[](u32 a, u32 b, u32 c) { return a + b + c; }>());
  table.add("v_xad_u32", valu<[](u32 a, u32 b, u32 c) { return (a ^ b) + c; }>());
  table.add("v_sad_u8", clampable<u32, sum_of_differences<8>, u32, u32, u32>());
  table.add("v_sad_hi_u8", clampable<u32, high_sum_of_differences, u32, u32, u32>());
  table.add("v_msad_u8", clampable<u32, masked_sum_of_differences, u32, u32, u32>());
  table.add("v_lerp_u8", valu<average_bytes>());
  table.add("v_prng_b32", valu<[](u32 a) { return a << 1 ^ (bit(a, 31) ? 197 : 0); }>());
  table.add("v_sad_u16", clampable<u32, sum_of_differences<16>, u32, u32, u32>());
  table.add("v_sad_u32", clampable<u32, sum_of_differences<32>, u32, u32, u32>());
}

}  // namespace emu
