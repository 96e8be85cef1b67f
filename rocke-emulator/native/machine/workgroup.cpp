// The initial state of a wave (section 3.12, and LLVM's AMDGPUUsage), and the interpreter's loop.
#include "machine/workgroup.h"

#include <algorithm>

#include "loader/line_table.h"

namespace emu {
namespace {

constexpr u32 kDynamicStackBytes = 16 << 10;
// A wave gives way to the others at its first backward branch after this many instructions.
constexpr u64 kSlice = 4096;
constexpr u64 kFirstStallProbe = 1 << 16;
constexpr u32 kProbeRounds = 16;

Dimensions position_of(const Launch& launch, u64 number) {
  const Dimensions& grid = launch.grid;
  return {u32(number % grid[0]), u32(number / grid[0] % grid[1]), u32(number / grid[0] / grid[1])};
}

std::string name_of(const Dimensions& position) {
  return concat("workgroup (", position[0], ", ", position[1], ", ", position[2], ")");
}

std::string describe(const Launch& launch, Site site) {
  const Instruction& in = *site.instruction;
  const std::string line = source_line(launch.object.elf(), in.address);
  return concat("wave ", site.wave, ": ", in.mnemonic, " at ", Hex{in.address},
                line.empty() ? "" : concat(" (", line, ")"));
}

}  // namespace

Workgroup::Workgroup(const Launch& launch, const Dispatch& dispatch, GridLog* log)
    : launch_(launch),
      dispatch_(dispatch),
      waves_((launch.workgroup_size() - 1) / launch.object.target().lanes + 1),
      lds_(launch.lds_bytes()),
      global_(launch.memory),
      environment_{&launch.object.target(), &launch.object, lds_, &global_, &counters_, nullptr,
                   u32(waves_.size())} {
  if (launch.checking)
    checker_ = std::make_unique<Checker>(waves_, environment_, log ? &log->time : nullptr);
  environment_.checker = checker_.get();
}

void Workgroup::start(u64 number) {
  position_ = position_of(launch_, number);
  counters_ = {.workgroups = 1, .waves = waves_.size()};
  executed_ = executed_at_advance_ = 0;
  progress_.clear();
  std::ranges::fill(lds_, kPoison);
  for (Wave& wave : waves_) start_wave(wave);
  if (checker_) checker_->start();
}

void Workgroup::start_wave(Wave& wave) {
  const Descriptor& descriptor = launch_.kernel.descriptor;
  const Program& program = launch_.object.program();
  const Target& target = launch_.object.target();
  wave.vectors.count = target.vector_registers;
  wave.all_lanes = low_bits(target.lanes);
  wave.has_signalled = false;
  wave.index = &wave - waves_.data();
  wave.env = &environment_;
  wave.state = Wave::State::running;
  wave.next = launch_.kernel.entry;
  wave.scc = false;
  wave.mode.bits = field(descriptor.rsrc1, 19, 12) | bit(descriptor.rsrc1, 21) << 8 |
                   bit(descriptor.rsrc1, 23) << 9 | bit(descriptor.rsrc1, 26) << 23;
  // GFX12 always clamps NaN to zero, and has no IEEE mode.
  if (target.since(Generation::gfx12)) wave.mode.bits = (wave.mode.bits & ~(1 << 9)) | 1 << 8;
  if (!wave.mode.rounds_to_nearest()) {
    fail(FaultKind::unsupported_instruction, "kernel ", launch_.kernel.name,
         " asks for a rounding mode other than nearest even, which the emulator lacks");
  }
  const u32 stack = descriptor.uses_dynamic_stack() ? kDynamicStackBytes : 0;
  wave.scratch.assign(target.lanes * (descriptor.scratch_bytes + stack), kPoison);
  std::memset(&wave.row(reg::v0), kPoison, program.vgprs() * sizeof(Row));
  std::memset(&wave.row(reg::a0), kPoison, program.agprs() * sizeof(Row));
  load_scalar_registers(wave);

  const Dimensions& block = launch_.block;
  const u32 first = wave.index * target.lanes, axes = field(descriptor.rsrc2, 12, 11) + 1;
  for (u32 lane = 0; lane < target.lanes; ++lane) {
    const u32 item = first + lane, row = item / block[0];
    const u32 packed = item % block[0] | row % block[1] << 10 | row / block[1] << 20;
    wave.row(reg::v0)[lane] = packed & low_bits(10 * axes);
  }
  wave.set_pair(reg::exec, low_bits(launch_.workgroup_size() - first) & wave.all_lanes);
}

void Workgroup::load_scalar_registers(Wave& wave) const {
  const Descriptor& descriptor = launch_.kernel.descriptor;
  wave.scalars.fill(~0u);
  u32 next = 0;
  const auto give = [&](bool enabled, u32 dwords, u64 value) {
    for (u32 i = 0; enabled && i < dwords; ++i, value >>= 32) wave.scalars[next++] = value;
  };
  const u32 wanted = descriptor.properties;
  give(bit(wanted, 0), 4, 0);  // The private segment buffer, which CDNA3 no longer uses.
  give(bit(wanted, 1), 2, reinterpret_cast<u64>(dispatch_.packet.data()));
  give(bit(wanted, 2), 2, 0);  // The queue.
  give(bit(wanted, 3), 2, reinterpret_cast<u64>(dispatch_.kernarg.data()));
  give(bit(wanted, 4), 2, 0);  // The dispatch id.
  give(bit(wanted, 5), 2, 0);  // Flat scratch, which the hardware sets up itself.
  give(bit(wanted, 6), 1, descriptor.scratch_bytes);
  for (u32 i = 0; i < descriptor.preload_dwords(); ++i) {
    give(true, 1, load<u32>(&dispatch_.kernarg[descriptor.preload_offset() + 4 * i]));
  }
  const Target& target = launch_.object.target();
  next = descriptor.user_sgprs(target);
  if (target.since(Generation::gfx12)) {
    // Section 3.5.3 of the RDNA4 ISA. TTMP6 describes a cluster of one workgroup.
    u32* const ttmp = &wave.scalars[reg::ttmp0];
    ttmp[6] = 0;
    ttmp[7] = position_[1] | position_[2] << 16;
    ttmp[8] = 1 << 30 | wave.index << 25;
    ttmp[9] = position_[0];
  } else {
    for (u32 axis = 0; axis < 3; ++axis) give(bit(descriptor.rsrc2, 7 + axis), 1, position_[axis]);
  }
  const u32 place = u32{wave.index == 0} << 31 | (target.is_gfx9() ? 0 : wave.index << 20);
  give(bit(descriptor.rsrc2, 10), 1, place | waves_.size());
}

Workgroup::Stop Workgroup::run() try {
  const bool resumed = executed_ != 0;
  if (resumed && is_stalled()) return Stop::stalled;
  for (u64 interval = resumed ? kSlice : kFirstStallProbe;; interval *= 4) {
    const Progress::Tally before = progress_.tally();
    if (run_until(executed_ + interval)) break;
    if (is_stalled()) return Stop::stalled;
    const Progress::Tally& after = progress_.tally();
    if (after.repeats != before.repeats && after.moves == before.moves) return Stop::polling;
  }
  if (checker_) checker_->finish();
  return Stop::ended;
} catch (const Fault& fault) {
  throw explain(checker_ ? checker_->root_cause(fault) : fault);
}

bool Workgroup::run_until(u64 instructions) {
  while (executed_ < instructions) {
    if (run_round(kSlice)) return true;
  }
  return false;
}

// Gives every wave a turn, and says whether all have ended. A barrier waits only for the waves
// that are still alive (section 4.3).
bool Workgroup::run_round(u64 slice) {
  bool any_running = false, all_ended = true;
  for (Wave& wave : waves_) {
    const u64 advances = progress_.tally().advances;
    checker_ ? run_wave<true>(wave, slice) : run_wave<false>(wave, slice);
    any_running |= wave.state == Wave::State::running;
    all_ended &= wave.state == Wave::State::ended;
    if (progress_.tally().advances != advances) executed_at_advance_ = executed_;
    if (executed_ - executed_at_advance_ > launch_.instruction_limit) throw endless();
    if (launch_.interrupted) fail(FaultKind::interrupted, "the launch was interrupted");
  }
  if (any_running || all_ended) return all_ended;
  pass_barrier();
  return false;
}

// A split barrier could let a wave go while others are between their signal and their wait. Holding
// it until they wait too is one of the legal orders.
void Workgroup::pass_barrier() {
  const bool is_split = launch_.object.target().since(Generation::gfx12);
  for (const Wave& wave : waves_) {
    if (!is_split || wave.state != Wave::State::at_barrier || wave.has_signalled) continue;
    throw Fault{.kind = FaultKind::deadlock,
                .message = concat("deadlock: wave ", wave.index,
                                  " waits at a barrier that it has not signalled"),
                .culprit = {wave.index, wave.next - 1}};
  }
  if (checker_) checker_->pass_barrier();
  for (Wave& wave : waves_) {
    if (wave.state == Wave::State::at_barrier) wave.state = Wave::State::running;
    wave.has_signalled = false;
  }
}

template <bool Checking>
void Workgroup::run_wave(Wave& wave, u64 slice) {
  u64 count = 0;
  // Most workgroups end before their progress is in question.
  const bool traced = executed_ >= std::min(kFirstStallProbe, launch_.instruction_limit) / 2;
  global_.take_last_address();
  while (wave.state == Wave::State::running) {
    const Instruction& in = *wave.next++;
    current_ = {wave.index, &in};
    ++counters_.instructions[size_t(in.kind)];
    Checking ? checker_->execute(wave, in) : in.run(wave, in);
    if (const u64 address = traced ? global_.take_last_address() : 0)
      progress_.note(current_, address);
    if (++count >= slice && wave.next <= &in) break;
  }
  executed_ += count;
}

// Steps the waves one loop iteration at a time, and looks for a state that comes round again.
bool Workgroup::is_stalled() {
  const u64 changes = global_.changes();
  std::vector<u64> seen;
  while (seen.size() < kProbeRounds && !run_round(0) && global_.changes() == changes) {
    const u64 state = fingerprint();
    if (std::ranges::count(seen, state)) return true;
    seen.push_back(state);
  }
  return false;
}

u64 Workgroup::fingerprint() const {
  u64 hash = 0;
  const auto mix = [&](u64 value) { hash = (std::rotl(hash, 23) ^ value) * 0x9e3779b97f4a7c15; };
  const auto mix_bytes = [&](const void* data, size_t size) {
    mix(std::hash<std::string_view>{}({static_cast<const char*>(data), size}));
  };
  const Program& program = launch_.object.program();
  mix_bytes(lds_.data(), lds_.size());
  for (const Wave& wave : waves_) {
    mix(join(wave.next->address, u32(wave.state) << 2 | wave.has_signalled << 1 | wave.scc));
    mix_bytes(&wave.scalars, sizeof wave.scalars);
    mix_bytes(&wave.row(reg::v0), program.vgprs() * sizeof(Row));
    mix_bytes(&wave.row(reg::a0), program.agprs() * sizeof(Row));
    mix_bytes(wave.scratch.data(), wave.scratch.size());
  }
  return hash;
}

void Workgroup::report_deadlock() const {
  Fault fault{FaultKind::deadlock,
              "deadlock: it loops with nothing changing, and no other workgroup can move it on"};
  fault.culprit = current_;
  for (const Wave& wave : waves_) {
    if (wave.state == Wave::State::running) fault.culprit = {wave.index, wave.next};
    if (wave.state == Wave::State::at_barrier) fault.earlier = {wave.index, wave.next - 1};
  }
  throw explain(checker_ ? checker_->root_cause(fault) : fault);
}

void Workgroup::report_endless() const {
  throw explain(checker_ ? checker_->root_cause(endless()) : endless());
}

Fault Workgroup::endless() const {
  return {FaultKind::instruction_limit,
          concat("it has neither ended nor reached new global memory within the limit of ",
                 launch_.instruction_limit,
                 " instructions; if it is only long, raise ROCKE_EMULATOR_INSTRUCTION_LIMIT")};
}

Fault Workgroup::explain(Fault fault) const {
  std::string& text = fault.message;
  text = concat("kernel ", launch_.kernel.name, ", ", name_of(position_), ": ", text);
  if (fault.earlier.instruction) text += "\n  " + describe(launch_, fault.earlier);
  text += "\n  " + describe(launch_, fault.culprit.instruction ? fault.culprit : current_);
  return fault;
}

Fault explain(const Launch& launch, const GridRace& race) {
  constexpr const char* kVerbs[] = {" reads", " writes", " updates"};
  const auto who = [&](const GridAccess& x) { return name_of(position_of(launch, x.workgroup)); };
  const auto [address, first, second, is_released] = race;
  const char* lack = is_released ? "the second needs an atomic that sees the first's release, an "
                                   "acquire and a barrier before its access"
                                 : "the first needs a barrier, a release and an atomic after its "
                                   "access, or each needs memory of its own";
  return {FaultKind::global_race,
          concat("kernel ", launch.kernel.name, ": race between workgroups at global address ",
                 Hex{address}, ", which ", who(first), kVerbs[int(first.action)], " and ",
                 who(second), kVerbs[int(second.action)], ": ", lack, "\n  ", who(first), ", ",
                 describe(launch, first.site), "\n  ", who(second), ", ",
                 describe(launch, second.site))};
}

}  // namespace emu
