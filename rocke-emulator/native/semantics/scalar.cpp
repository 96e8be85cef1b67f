// The scalar ALU and control flow (sections 12.1 to 12.5).
#include <algorithm>

#include "base/fault.h"
#include "loader/code_object.h"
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
    const u64 before = wave.exec(),
              after = nonzero(wave.scc, Function(wave.uniform(in.src[0]), before));
    wave.set_uniform(in.dst, in.op->variant ? after : before);
    wave.set_pair(reg::exec, after);
  };
  const Semantics save{
      .run = change_exec, .kind = Kind::salu, .dst = Type::uint64, .src = {Type::uint64}};
  table.add(concat("s_", name, "_saveexec_b64"), save);
  table.add(concat("s_", name, "_wrexec_b64"), save.as_variant(1));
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
  table.add("s_pack_hh_b32_b16",
            salu<[](bool&, u32 a, u32 b) { return (a >> 16) | (b & ~0xffff); }>());
}

constexpr u32 kModeRegister = 1;

// The immediate of s_getreg and s_setreg names a register and a field of it.
u32 mode_field(const Instruction& in) {
  if (field(in.immediate, 5, 0) != kModeRegister) {
    fail(FaultKind::unsupported_instruction,
         "of the hardware registers, the emulator has only MODE, not number ",
         field(in.immediate, 5, 0));
  }
  return low_bits(field(in.immediate, 15, 11) + 1) << field(in.immediate, 10, 6);
}

void get_register(Wave& wave, const Instruction& in) {
  wave.set_uniform(in.dst, (wave.mode.bits & mode_field(in)) >> field(in.immediate, 10, 6));
}

void set_register(Wave& wave, const Instruction& in) {
  const u32 mask = mode_field(in), value = wave.uniform(in.src[0]) << field(in.immediate, 10, 6);
  wave.mode.bits = (wave.mode.bits & ~mask) | (value & mask);
  if (!wave.mode.rounds_to_nearest()) {
    fail(FaultKind::unsupported_instruction, "the emulator rounds only to nearest even");
  }
}

// Section 6.6: M0 holds the index, and which operands it applies to.
void set_index(Wave& wave, const Instruction& in) {
  u32& m0 = wave.scalars[reg::m0];
  m0 = (m0 & ~0xff) | (wave.uniform(in.src[0]) & 0xff);
}

void set_indexed_operands(Wave& wave, const Instruction& in) {
  u32& m0 = wave.scalars[reg::m0];
  m0 = (m0 & ~0xf000) | (in.immediate & 0xf) << 12;
}

void start_indexing(Wave& wave, const Instruction& in) {
  set_index(wave, in);
  set_indexed_operands(wave, in);
  wave.mode.bits |= 1 << 27;
}

void stop_indexing(Wave& wave, const Instruction&) { wave.mode.bits &= ~(1 << 27); }

u64 next_pc(const Wave& wave, const Instruction& in) {
  return wave.env->object->base() + in.address + in.size;
}

void go_to(Wave& wave, const Instruction* target) {
  if (!target) fail(FaultKind::illegal_instruction, "it jumps to where no instruction starts");
  wave.next = target;
}

// Calls and returns too.
void jump(Wave& wave, const Instruction& in) {
  const CodeObject& object = *wave.env->object;
  go_to(wave, in.op->has(kRelative) ? in.target
                                    : object.program().at(wave.uniform(in.src[0]) - object.base()));
  if (in.dst.present()) wave.set_uniform(in.dst, next_pc(wave, in));
}

template <bool Nonzero>
void branch_on(Wave& wave, const Instruction& in) {
  const bool condition = in.src[0].present() ? wave.uniform(in.src[0]) != 0 : wave.scc;
  if (condition == Nonzero) go_to(wave, in.target);
}

template <Wave::State State>
void enter(Wave& wave, const Instruction&) {
  wave.state = State;
}

void trap(Wave&, const Instruction& in) {
  constexpr i32 kDebugTrap = 3;  // With no debugger attached, it does nothing.
  if (in.immediate != kDebugTrap) fail(FaultKind::trap, "it raised trap ", in.immediate);
}

// Every access completes at once, so only the checker gives a wait any meaning.
void do_nothing(Wave&, const Instruction&) {}

void add_control(Table& table) {
  using enum Type;
  const auto branch = [](Handler run, u16 tested = reg::none) {
    return Semantics{.run = run,
                     .kind = Kind::branch,
                     .src = {tested == reg::none ? none : mask},
                     .traits = kRelative,
                     .variant = tested};
  };
  table.add("s_branch", branch(jump));
  table.add("s_cbranch_scc0", branch(branch_on<false>));
  table.add("s_cbranch_scc1", branch(branch_on<true>));
  table.add("s_cbranch_vccz", branch(branch_on<false>, reg::vcc));
  table.add("s_cbranch_vccnz", branch(branch_on<true>, reg::vcc));
  table.add("s_cbranch_execz", branch(branch_on<false>, reg::exec));
  table.add("s_cbranch_execnz", branch(branch_on<true>, reg::exec));
  table.add("s_call_b64", {.run = jump, .kind = Kind::branch, .dst = uint64, .traits = kRelative});
  table.add("s_setpc_b64", {.run = jump, .kind = Kind::branch, .src = {uint64}});
  table.add("s_swappc_b64", {.run = jump, .kind = Kind::branch, .dst = uint64, .src = {uint64}});
  const Handler get_pc = [](Wave& wave, const Instruction& in) {
    wave.set_uniform(in.dst, next_pc(wave, in));
  };
  table.add("s_getpc_b64", {.run = get_pc, .kind = Kind::salu, .dst = uint64});
  table.add("s_endpgm", {enter<Wave::State::ended>, Kind::branch});
  table.add("s_trap", {trap, Kind::branch});
  table.add("s_barrier", {enter<Wave::State::at_barrier>, Kind::barrier});
  table.add("s_waitcnt", {do_nothing, Kind::wait});
  for (const char* hint : {"s_nop", "s_sleep", "s_wakeup", "s_setprio", "s_icache_inv",
                           "s_incperflevel", "s_decperflevel", "s_ttracedata"}) {
    table.add(hint, {do_nothing, Kind::salu});
  }
  const Semantics set{.run = set_register, .kind = Kind::salu, .src = {uint32, uint32}};
  table.add("s_getreg_b32", {.run = get_register, .kind = Kind::salu, .dst = uint32});
  table.add("s_setreg_b32", set);
  table.add("s_setreg_imm32_b32", set.with(kLiteralSecond));
  table.add("s_set_gpr_idx_on", {.run = start_indexing, .kind = Kind::salu, .src = {uint32}});
  table.add("s_set_gpr_idx_idx", {.run = set_index, .kind = Kind::salu, .src = {uint32}});
  table.add("s_set_gpr_idx_mode", {set_indexed_operands, Kind::salu});
  table.add("s_set_gpr_idx_off", {stop_indexing, Kind::salu});
  table.add("v_nop", {do_nothing, Kind::valu});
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
  add_control(table);
}

}  // namespace emu
