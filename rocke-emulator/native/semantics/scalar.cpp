// The scalar ALU's integer and bit operations (sections 12.1 to 12.5).
#include <algorithm>

#include "base/fault.h"
#include "machine/wave.h"
#include "semantics/table.h"

namespace emu {
namespace {

// An operation is a function of SCC, which it may change, and of one or two sources.
template <auto Function, class Result, class... Sources>
Semantics derive(Result (*)(bool&, Sources...)) {
  const Handler run = [](Wave& wave, const Instruction& in) {
    const u64 a = wave.uniform(in.src[0]);
    if constexpr (sizeof...(Sources) == 1) {
      wave.set_uniform(in.dst, Function(wave.scc, a));
    } else {
      wave.set_uniform(in.dst, Function(wave.scc, a, wave.uniform(in.src[1])));
    }
  };
  return {.run = run, .kind = Kind::salu, .dst = kTypeOf<Result>, .src = {kTypeOf<Sources>...}};
}

template <auto Function>
Semantics salu() {
  return derive<Function>(+Function);
}

template <class T>
T nonzero(bool& scc, T result) {
  scc = result != 0;
  return result;
}

u32 carry(bool& scc, u64 wide) {
  scc = wide >> 32;
  return wide;
}

i32 overflow(bool& scc, i64 wide) {
  scc = wide != i32(wide);
  return wide;
}

template <class T>
T extract_bits(bool& scc, T value, u32 control) {
  constexpr u32 kBits = 8 * sizeof(T);
  const u32 width = std::min(field(control, 22, 16), kBits);
  const u64 bits = (value >> control % kBits) & low_bits(width);
  return nonzero<T>(scc, std::is_signed_v<T> ? sign_extend(bits, width) : bits);
}

template <auto Function>
void add_logic(Table& table, std::string_view name) {
  table.add(concat("s_", name, "_b32"),
            salu<[](bool& scc, u32 a, u32 b) { return nonzero<u32>(scc, Function(a, b)); }>());
  table.add(concat("s_", name, "_b64"),
            salu<[](bool& scc, u64 a, u64 b) { return nonzero<u64>(scc, Function(a, b)); }>());
  const Handler change_exec = [](Wave& wave, const Instruction& in) {
    const Operand exec{reg::exec, in.src[0].dwords};
    const u64 before = wave.uniform(exec), bits = low_bits(32 * exec.dwords),
              after = nonzero(wave.scc, Function(wave.uniform(in.src[0]), before) & bits);
    wave.set_uniform(in.dst, in.op->variant ? after : before);
    wave.set_uniform(exec, after);
  };
  for (const Type type : {Type::uint32, Type::uint64}) {
    const Semantics save{.run = change_exec, .kind = Kind::salu, .dst = type, .src = {type}};
    table.add(concat("s_", name, "_saveexec_b", 32 * dwords_of(type)), save);
    table.add(concat("s_", name, "_wrexec_b", 32 * dwords_of(type)), save.as_variant(1));
  }
}

// M0 is added to the number of the source register, or of the destination.
template <bool ToIndexed>
void move_relative(Wave& wave, const Instruction& in) {
  Operand source = in.src[0], destination = in.dst, &indexed = ToIndexed ? destination : source;
  const u32 index = wave.scalars[reg::m0];
  if (u64{indexed.reg} + index + indexed.dwords > reg::vcc)
    fail(FaultKind::illegal_instruction, "the register index ", index, " is out of range");
  indexed.reg += index;
  wave.set_uniform(destination, wave.uniform(source));
}

// Each group of `from` bits becomes a group of `to`, which are all set if any of the first is.
u64 regroup(u64 value, u32 from, u32 to) {
  u64 result = 0;
  for (const u32 index : SetBits{value}) result |= low_bits(to) << index / from * to;
  return result;
}

template <class T>
void add_bit_operations(Table& table) {
  using Signed = std::make_signed_t<T>;
  static constexpr u32 kBits = 8 * sizeof(T);
  const auto add = [&](std::string_view stem, const Semantics& op) {
    table.add(concat(stem, kBits), op);
  };
  add("s_mov_b", salu<[](bool&, T a) { return a; }>());
  add("s_cmov_b", salu<[](bool& scc, T a, T old) { return scc ? a : old; }>().with(kTied));
  Semantics relative = salu<[](bool&, T a) { return a; }>();
  relative.run = move_relative<false>;
  add("s_movrels_b", relative);
  relative.run = move_relative<true>;
  add("s_movreld_b", relative);
  add("s_wqm_b", salu<[](bool& scc, T a) { return nonzero<T>(scc, regroup(a, 4, 4)); }>());
  add("s_quadmask_b", salu<[](bool& scc, T a) { return nonzero<T>(scc, regroup(a, 4, 1)); }>());
  add("s_cselect_b", salu<[](bool& scc, T a, T b) { return scc ? a : b; }>());
  add("s_not_b", salu<[](bool& scc, T a) { return nonzero<T>(scc, ~a); }>());
  add("s_lshl_b", salu<[](bool& scc, T a, u32 n) { return nonzero<T>(scc, a << n % kBits); }>());
  add("s_lshr_b", salu<[](bool& scc, T a, u32 n) { return nonzero<T>(scc, a >> n % kBits); }>());
  add("s_ashr_i", salu<[](bool& scc, Signed a, u32 n) { return nonzero(scc, a >> n % kBits); }>());
  add("s_bfm_b",
      salu<[](bool&, u32 width, u32 at) { return T(low_bits(width % kBits) << at % kBits); }>());
  add("s_bfe_u", salu<extract_bits<T>>());
  add("s_bfe_i", salu<extract_bits<Signed>>());
  add("s_brev_b", salu<[](bool&, T a) { return T(reverse_bits(a, kBits)); }>());
  add("s_bcnt0_i32_b", salu<[](bool& scc, T a) { return nonzero(scc, std::popcount(T(~a))); }>());
  add("s_bcnt1_i32_b", salu<[](bool& scc, T a) { return nonzero(scc, std::popcount(a)); }>());
  add("s_ff0_i32_b", salu<[](bool&, T a) { return first_one_from_low<T>(~a); }>());
  add("s_ff1_i32_b", salu<[](bool&, T a) { return first_one_from_low(a); }>());
  add("s_flbit_i32_b", salu<[](bool&, T a) { return first_one_from_high(a); }>());
  table.add(kBits == 32 ? "s_flbit_i32" : "s_flbit_i32_i64",
            salu<[](bool&, Signed a) { return first_one_from_high<T>(a < 0 ? ~a : a); }>());
  add("s_bitset0_b",
      salu<[](bool&, u32 n, T old) { return old & ~(T{1} << n % kBits); }>().with(kTied));
  add("s_bitset1_b",
      salu<[](bool&, u32 n, T old) { return old | T{1} << n % kBits; }>().with(kTied));
  const Handler test_bit = [](Wave& wave, const Instruction& in) {
    wave.scc = bit(wave.uniform(in.src[0]), wave.uniform(in.src[1]) % kBits) == in.op->variant;
  };
  const Semantics test{.run = test_bit, .kind = Kind::salu, .src = {kTypeOf<T>, Type::uint32}};
  add("s_bitcmp0_b", test);
  add("s_bitcmp1_b", test.as_variant(1));
}

template <class T>
void add_comparisons(Table& table, std::string_view type) {
  const Handler compare = [](Wave& wave, const Instruction& in) {
    wave.scc = satisfies<T>(in.op->variant, wave.uniform(in.src[0]), wave.uniform(in.src[1]));
  };
  const Semantics op{.run = compare, .kind = Kind::salu, .src = {kTypeOf<T>, kTypeOf<T>}};
  for (u32 predicate = 1; predicate <= 6; ++predicate) {
    for (const char* family : {"s_cmp_", "s_cmpk_"}) {
      table.add(concat(family, kFloatPredicates[predicate], "_", type), op.as_variant(predicate));
    }
  }
}

template <u32 Shift>
u32 shift_and_add(bool& scc, u32 a, u32 b) {
  return carry(scc, (u64{a} << Shift) + b);
}

void add_arithmetic(Table& table) {
  const Semantics add = salu<[](bool& scc, i32 a, i32 b) { return overflow(scc, i64{a} + b); }>();
  const Semantics multiply = salu<[](bool&, i32 a, i32 b) { return i32(i64{a} * b); }>();
  table.add("s_add_i32", add);
  table.add("s_addk_i32", add);
  table.add("s_mul_i32", multiply);
  table.add("s_mulk_i32", multiply);
  table.add("s_movk_i32", salu<[](bool&, i32 a) { return a; }>());
  table.add("s_cmovk_i32", salu<[](bool& scc, i32 old, i32 a) { return scc ? a : old; }>());
  table.add("s_sub_i32", salu<[](bool& scc, i32 a, i32 b) { return overflow(scc, i64{a} - b); }>());
  table.add("s_add_u32", salu<shift_and_add<0>>());
  table.add("s_sub_u32", salu<[](bool& scc, u32 a, u32 b) { return carry(scc, u64{a} - b); }>());
  table.add("s_addc_u32",
            salu<[](bool& scc, u32 a, u32 b) { return carry(scc, u64{a} + b + scc); }>());
  table.add("s_subb_u32",
            salu<[](bool& scc, u32 a, u32 b) { return carry(scc, u64{a} - b - scc); }>());
  table.add("s_lshl1_add_u32", salu<shift_and_add<1>>());
  table.add("s_lshl2_add_u32", salu<shift_and_add<2>>());
  table.add("s_lshl3_add_u32", salu<shift_and_add<3>>());
  table.add("s_lshl4_add_u32", salu<shift_and_add<4>>());
  table.add("s_mul_hi_u32", salu<[](bool&, u32 a, u32 b) { return u32(u64{a} * b >> 32); }>());
  table.add("s_mul_hi_i32", salu<[](bool&, i32 a, i32 b) { return i32(i64{a} * b >> 32); }>());
  table.add("s_min_i32", salu<[](bool& scc, i32 a, i32 b) { return (scc = a < b) ? a : b; }>());
  table.add("s_min_u32", salu<[](bool& scc, u32 a, u32 b) { return (scc = a < b) ? a : b; }>());
  table.add("s_max_i32", salu<[](bool& scc, i32 a, i32 b) { return (scc = a >= b) ? a : b; }>());
  table.add("s_max_u32", salu<[](bool& scc, u32 a, u32 b) { return (scc = a >= b) ? a : b; }>());
  table.add("s_abs_i32",
            salu<[](bool& scc, i32 a) { return nonzero<u32>(scc, std::abs(i64{a})); }>());
  table.add(
      "s_absdiff_i32",
      salu<[](bool& scc, u32 a, u32 b) { return nonzero<u32>(scc, std::abs(i64{i32(a - b)})); }>());
  table.add("s_bitreplicate_b64_b32", salu<[](bool&, u32 a) { return regroup(a, 1, 2); }>());
  table.add("s_sext_i32_i8", salu<[](bool&, u32 a) { return i32{i8(a)}; }>());
  table.add("s_sext_i32_i16", salu<[](bool&, u32 a) { return i32{i16(a)}; }>());
  table.add("s_pack_ll_b32_b16",
            salu<[](bool&, u32 a, u32 b) { return (a & 0xffff) | b << 16; }>());
  table.add("s_pack_lh_b32_b16",
            salu<[](bool&, u32 a, u32 b) { return (a & 0xffff) | (b & ~0xffff); }>());
  table.add("s_pack_hl_b32_b16", salu<[](bool&, u32 a, u32 b) { return (a >> 16) | (b << 16); }>());
  table.add("s_add_u64", salu<[](bool&, u64 a, u64 b) { return a + b; }>());
  table.add("s_sub_u64", salu<[](bool&, u64 a, u64 b) { return a - b; }>());
  table.add("s_mul_u64", salu<[](bool&, u64 a, u64 b) { return a * b; }>());
  table.add("s_pack_hh_b32_b16",
            salu<[](bool&, u32 a, u32 b) { return (a >> 16) | (b & ~0xffff); }>());
}

}  // namespace

void add_scalar(Table& table) {
  add_logic<[](u64 a, u64 b) { return a & b; }>(table, "and");
  add_logic<[](u64 a, u64 b) { return a | b; }>(table, "or");
  add_logic<[](u64 a, u64 b) { return a ^ b; }>(table, "xor");
  add_logic<[](u64 a, u64 b) { return ~a & b; }>(table, "andn1");
  add_logic<[](u64 a, u64 b) { return a & ~b; }>(table, "andn2");
  add_logic<[](u64 a, u64 b) { return ~a | b; }>(table, "orn1");
  add_logic<[](u64 a, u64 b) { return a | ~b; }>(table, "orn2");
  add_logic<[](u64 a, u64 b) { return ~(a & b); }>(table, "nand");
  add_logic<[](u64 a, u64 b) { return ~(a | b); }>(table, "nor");
  add_logic<[](u64 a, u64 b) { return ~(a ^ b); }>(table, "xnor");
  add_bit_operations<u32>(table);
  add_bit_operations<u64>(table);
  add_comparisons<i32>(table, "i32");
  add_comparisons<u32>(table, "u32");
  add_comparisons<u64>(table, "u64");
  add_arithmetic(table);
}

}  // namespace emu
