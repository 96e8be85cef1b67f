// The scoreboard of pending loads, and the calls to the other checks.
#include "checker/checker.h"

#include "checker/bank_conflicts.h"
#include "loader/code_object.h"
#include "machine/global_memory.h"

namespace emu {
namespace {

// The loosest wait that leaves `later` operations of the queue outstanding.
std::string spell_wait(const Target& target, Queue queue, u64 later) {
  const u64 largest = target.is_gfx9() && queue != kVectorQueue ? 15 : 63;
  const u64 count = queue == kScalarQueue ? 0 : std::min(later, largest);
  const char* counter = counter_of(target, queue);
  return target.since(Generation::gfx12) ? concat("s_wait_", counter, " ", count)
                                         : concat("s_waitcnt ", counter, "(", count, ")");
}

// Whether an operand uses only one 16-bit half of a vector register.
bool is_half(const Operand& operand) {
  return operand.is_vector() && operand.dwords == 1 && operand.part != Part::whole &&
         (operand.second_part == Part::whole || operand.second_part == operand.part);
}

// While any wave of the compute unit has an MFMA in flight, gfx950 can take the second source of
// such an instruction's low half for zero (LLVM's fixPkF32OpSelBug).
bool has_packed_f32_bug(const Target& target, const Instruction& in) {
  return in.op->has(kPacked) && in.op->dst == Type::float32 && in.src[0].part == Part::low &&
         in.src[1].part == Part::high && target.is_gfx950();
}

}  // namespace

Checker::Checker(std::span<const Wave> waves, const Environment& environment,
                 std::atomic<u64>* time)
    : waves_(waves),
      environment_(environment),
      clocks_(waves.size()),
      half_shift_(environment.target->is_gfx9() ? 0 : 1),
      scoreboards_(waves.size(),
                   Scoreboard((reg::v0 + environment.target->vector_registers) << half_shift_)),
      shadow_(*environment.target, clocks_, environment.lds,
              environment.object->program().instructions().data()),
      global_shadow_(*environment.target, clocks_),
      divergence_(waves) {
  if (time) logger_.emplace(*environment.target, clocks_, global_shadow_.ordered(), *time);
  for (u32 wave = 0; environment.target->is_gfx9() && wave < waves.size(); ++wave)
    wait_states_.emplace_back(*environment.target, wave);
}

void Checker::start() {
  std::ranges::fill(clocks_, Clock{});
  for (Scoreboard& scoreboard : scoreboards_) std::ranges::fill(scoreboard, Load{});
  for (WaitStates& states : wait_states_) states.settle();
  shadow_.clear();
  global_shadow_.clear();
  if (logger_) logger_->start();
  divergence_.start();
  twins_.clear();
  taint_.reset();
}

void Checker::execute(Wave& wave, const Instruction& in) {
  if (!in.op) return in.run(wave, in);
  queue_ = in.queue;
  read_unwritten_ = false;
  for (const Instruction* part = &in; part; part = part->dual.get()) {
    for (const Operand& source : part->src) {
      if (source.is_register()) require_loaded(wave, source, false, kQueues);
    }
    if (part->dst.is_register()) require_loaded(wave, part->dst, true, queue_);
    if (part->flag.is_register()) require_loaded(wave, part->flag, true, queue_);
  }
  if (!wait_states_.empty()) wait_states_[wave.index].step(in);
  if (has_packed_f32_bug(*environment_.target, in)) {
    fail(FaultKind::hardware_bug,
         "gfx950 miscomputes packed f32 with op_sel:[0,1] while the compute unit runs an MFMA; "
         "swap the first two sources, or compile without packed-fp32-ops");
  }

  const bool had_signalled = wave.has_signalled;
  if (!twins_.empty()) environment_.global->record();
  in.run(wave, in);
  if (!twins_.empty()) follow_with_twins(wave, in);
  divergence_.step(wave, in);

  Clock& clock = clocks_[wave.index];
  if (queue_ != kQueues) issue(wave, in);
  if (in.kind == Kind::wait) clock.wait(in.waits);
  if (logger_ && (in.kind == Kind::wait || in.kind == Kind::vmem))
    logger_->follow({wave.index, &in});
  if (wave.has_signalled && !had_signalled) clock.signalled = clock.completed;
  if (wave.state == Wave::State::ended) clock.wait({});
}

void Checker::follow_with_twins(const Wave& wave, const Instruction& in) {
  for (Twin& twin : twins_) {
    if ((taint_ = twin.follow(wave, in, read_unwritten_))) return twins_.clear();
  }
}

inline Checker::Slots Checker::slots_of(const Operand& operand) const {
  const u32 first = operand.reg << half_shift_;
  const bool one_half = half_shift_ && is_half(operand);
  if (one_half) return {first + (operand.part == Part::high), 1};
  return {first, u32{operand.dwords} << half_shift_};
}

void Checker::require_loaded(const Wave& wave, const Operand& operand, bool writing,
                             Queue own_queue) const {
  const Clock& clock = clocks_[wave.index];
  const auto [first, count] = slots_of(operand);
  const Load* const loads = scoreboards_[wave.index].data();
  for (u32 slot = first; slot < first + count; ++slot) {
    const Load& load = loads[slot];
    if (load.number <= clock.completed[load.queue]) [[likely]]
      continue;
    // Two loads of a queue that keeps its order may share a destination. GFX12 counts its vector
    // loads in order, but may write their registers in any.
    const Target& target = *environment_.target;
    const bool in_order =
        own_queue == kLdsQueue || (own_queue == kVectorQueue && !target.since(Generation::gfx12));
    if (load.queue == own_queue && in_order) continue;
    const u64 later = clock.issued[load.queue] - load.number;
    throw Fault{
        FaultKind::missing_wait,
        concat(register_name(target, slot >> half_shift_), writing ? " is written" : " is read",
               " while its load may be in flight; it needs ", spell_wait(target, load.queue, later),
               " or lower"),
        {wave.index, load.instruction}};
  }
}

void Checker::issue(const Wave& wave, const Instruction& in) {
  const Load load{++clocks_[wave.index].issued[queue_], queue_, &in};
  if (in.dst.reg == reg::discard && half_shift_) return;
  const auto [first, count] = slots_of(in.dst);
  std::fill_n(&scoreboards_[wave.index][first], count, load);
}

void Checker::observe(const Wave& wave, const Instruction& in, const LdsAccess& access,
                      u64 lanes_out_of_range) {
  if (lanes_out_of_range) {
    const u32 lane = std::countr_zero(lanes_out_of_range);
    fail(FaultKind::lds_out_of_bounds, "lane ", lane,
         access.action == LdsAccess::Action::read ? " reads " : " writes ", access.bytes,
         " bytes at LDS byte ", access.addresses[lane], ", outside the allocation of ",
         environment_.lds.size(), " bytes");
  }
  if (!in.to_lds) {
    queue_ = kLdsQueue;  // Of a flat instruction, this is known only now.
    environment_.counters->lds_bank_conflicts += bank_conflicts(*environment_.target, access);
  }
  const Site site{wave.index, &in};
  read_unwritten_ |= shadow_.reads_unwritten(access);
  if (read_unwritten_ && twins_.empty() && !taint_) {
    for (const Garbage garbage : {Garbage::zero, Garbage::large, Garbage::large_negated})
      twins_.emplace_back(waves_, environment_, shadow_, site, garbage);
    environment_.global->record();
  }
  shadow_.record(site, queue_, access);
}

void Checker::observe(const Wave& wave, const Instruction& in, const GlobalAccess& access) {
  if (logger_) logger_->record({wave.index, &in}, queue_, access);
  // Flags and locks are made of loads and stores that have a scope.
  if (in.has_scope && access.action != LdsAccess::Action::update) return;
  global_shadow_.record({wave.index, &in}, queue_, access);
}

std::optional<Fault> Checker::held_race() const {
  if (const Fault* race = shadow_.unexcused_race()) return *race;
  return global_shadow_.overwritten_read();
}

void Checker::pass_barrier() {
  divergence_.pass_barrier();
  if (const std::optional race = held_race()) throw *race;
  for (const Wave& wave : waves_) {
    Clock& clock = clocks_[wave.index];
    clock.published = wave.has_signalled ? clock.signalled : clock.completed;
  }
  global_shadow_.pass_barrier();
  if (logger_) logger_->pass_barrier();
}

void Checker::finish() const {
  if (const std::optional race = held_race()) throw *race;
  if (taint_) throw *taint_;
}

Fault Checker::root_cause(const Fault& fault) const {
  using enum FaultKind;
  for (const FaultKind cause : {missing_wait, missing_wait_states, hardware_bug, lds_race,
                                global_race, divergence, interrupted}) {
    if (fault.kind == cause) return fault;
  }
  if (const Fault* race = shadow_.unexcused_race()) return *race;
  return taint_.value_or(fault);
}

}  // namespace emu
