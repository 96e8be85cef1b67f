// Control flow, barriers, waits and the hardware registers.
#include "base/fault.h"
#include "loader/code_object.h"
#include "machine/wave.h"
#include "semantics/table.h"

namespace emu {
namespace {

constexpr u32 kModeRegister = 1, kScheduleRegister = 26, kClusterRegister = 28;

// The immediate of s_getreg and s_setreg names a register and a field of it.
u32 mode_field(const Instruction& in) {
  if (field(in.immediate, 5, 0) != kModeRegister) {
    fail(FaultKind::unsupported_instruction,
         "of the hardware registers, the emulator has only MODE, not number ",
         field(in.immediate, 5, 0));
  }
  return low_bits(field(in.immediate, 15, 11) + 1) << field(in.immediate, 10, 6);
}

void write_mode(Wave& wave, u32 mask, u32 value) {
  const Target& target = *wave.env->target;
  // Later generations have dropped VGPR indexing, and then the choice of clamping and IEEE modes.
  if (!target.is_gfx9()) mask &= ~(1 << 27);
  if (target.since(Generation::gfx12)) mask &= ~0xfff00;
  wave.mode.bits = (wave.mode.bits & ~mask) | (value & mask);
  if (!wave.mode.rounds_to_nearest()) {
    fail(FaultKind::unsupported_instruction, "the emulator rounds only to nearest even");
  }
}

void get_register(Wave& wave, const Instruction& in) {
  const Target& target = *wave.env->target;
  if (target.is_gfx1250() && field(in.immediate, 5, 0) == kClusterRegister)
    return wave.set_uniform(in.dst, 0);  // No workgroup is in a cluster.
  u32 mode = wave.mode.bits;
  if (target.since(Generation::gfx12)) mode = (mode & ~0xfff00) | in.vgpr_banks << 12;
  wave.set_uniform(in.dst, (mode & mode_field(in)) >> field(in.immediate, 10, 6));
}

void set_register(Wave& wave, const Instruction& in) {
  // This one says only which hazards the hardware resolves for itself.
  if (wave.env->target->since(Generation::gfx12) && field(in.immediate, 5, 0) == kScheduleRegister)
    return;
  write_mode(wave, mode_field(in), wave.uniform(in.src[0]) << field(in.immediate, 10, 6));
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

void go_to(Wave& wave, const Instruction& from, const Instruction* target) {
  if (!target) fail(FaultKind::illegal_instruction, "it jumps to where no instruction starts");
  if (target->vgpr_banks != from.vgpr_banks) {
    fail(FaultKind::unsupported_instruction,
         "the emulator needs s_set_vgpr_msb to be the same at a jump as in the code before its "
         "target");
  }
  wave.next = target;
}

// Calls and returns too.
void jump(Wave& wave, const Instruction& in) {
  const CodeObject& object = *wave.env->object;
  go_to(wave, in,
        in.op->has(kRelative) ? in.target
                              : object.program().at(wave.uniform(in.src[0]) - object.base()));
  if (in.dst.present()) wave.set_uniform(in.dst, next_pc(wave, in));
}

template <bool Nonzero>
void branch_on(Wave& wave, const Instruction& in) {
  const bool condition = in.src[0].present() ? wave.uniform(in.src[0]) != 0 : wave.scc;
  if (condition == Nonzero) go_to(wave, in, in.target);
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

// Whether an instruction's barrier is the workgroup's, and has more than one wave to order. Outside
// a cluster, the cluster's barrier does nothing.
bool is_workgroup_barrier(const Wave& wave, i32 number) {
  constexpr i32 kWorkgroup = -1, kCluster = -3;
  if (number != kWorkgroup && number != kCluster)
    fail(FaultKind::unsupported_instruction, "the emulator has no named or trap barriers");
  return number == kWorkgroup && wave.env->waves > 1;
}

void signal_barrier(Wave& wave, const Instruction& in) {
  if (!is_workgroup_barrier(wave, in.src[0].is_register() ? 0 : in.src[0].value)) return;
  if (wave.has_signalled) {
    fail(
        FaultKind::illegal_instruction,
        "it signals the barrier twice with no s_barrier_wait between, and so counts for two waves");
  }
  wave.has_signalled = true;
}

void wait_at_barrier(Wave& wave, const Instruction& in) {
  if (is_workgroup_barrier(wave, in.immediate)) wave.state = Wave::State::at_barrier;
}

void send_message(Wave&, const Instruction& in) {
  constexpr i32 kReleaseVgprs = 3;
  if (in.immediate != kReleaseVgprs)
    fail(FaultKind::unsupported_instruction, "the emulator cannot send message ", in.immediate);
}

// The variant is the first of the four bits of MODE.
void set_float_mode(Wave& wave, const Instruction& in) {
  write_mode(wave, 0xf << in.op->variant, in.immediate << in.op->variant);
}

void add_gfx11_control(Table& table) {
  table.add("s_barrier_signal",
            {.run = signal_barrier, .kind = Kind::barrier, .src = {Type::int32}});
  table.add("s_barrier_wait", {wait_at_barrier, Kind::wait});
  for (const char* counter : {"vscnt", "vmcnt", "expcnt", "lgkmcnt"})
    table.add(concat("s_waitcnt_", counter), {do_nothing, Kind::wait});
  for (const char* counter :
       {"idle", "loadcnt", "storecnt", "samplecnt", "bvhcnt", "expcnt", "xcnt", "dscnt", "kmcnt",
        "loadcnt_dscnt", "storecnt_dscnt", "asynccnt", "tensorcnt"}) {
    table.add(concat("s_wait_", counter), {do_nothing, Kind::wait});
  }
  // The decoder has already applied s_set_vgpr_msb.
  for (const char* hint :
       {"s_clause", "s_delay_alu", "s_wait_alu", "s_waitcnt_depctr", "s_version",
        "s_set_inst_prefetch_distance", "s_setprio_inc_wg", "s_ttracedata_imm", "s_set_vgpr_msb"}) {
    table.add(hint, {do_nothing, Kind::salu});
  }
  table.add("s_sleep_var", {.run = do_nothing, .kind = Kind::salu, .src = {Type::uint32}});
  table.add("v_pipeflush", {do_nothing, Kind::valu});
  table.add("s_sendmsg@gfx11", {send_message, Kind::salu});
  const Handler refuse = [](Wave&, const Instruction&) {
    fail(FaultKind::illegal_instruction, "execution ran into the padding after the code");
  };
  table.add("s_code_end", {refuse, Kind::branch});
  table.add("s_round_mode", {set_float_mode, Kind::salu});
  table.add("s_denorm_mode", {.run = set_float_mode, .kind = Kind::salu, .variant = 4});
  const Handler add_to_pc = [](Wave& wave, const Instruction& in) {
    go_to(wave, in, wave.env->object->program().at(in.address + in.size + wave.uniform(in.src[0])));
  };
  table.add("s_add_pc_i64", {.run = add_to_pc, .kind = Kind::branch, .src = {Type::int64}});
}

}  // namespace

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
  table.add("s_nop", {.run = do_nothing, .kind = Kind::salu, .traits = kNop});
  for (const char* hint : {"s_sleep", "s_wakeup", "s_setprio", "s_icache_inv", "s_incperflevel",
                           "s_decperflevel", "s_ttracedata"}) {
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
  add_gfx11_control(table);
}

}  // namespace emu
