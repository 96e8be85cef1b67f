// The scoreboard of pending loads, and the calls to the other checks.
#include "checker/checker.h"

#include "checker/bank_conflicts.h"
#include "loader/code_object.h"
#include "machine/global_memory.h"

namespace emu {
namespace {

Queue queue_of(Kind kind) {
  switch (kind) {
    case Kind::vmem: return kVectorQueue;
    case Kind::lds: return kLdsQueue;
    case Kind::smem: return kScalarQueue;
    default: return kQueues;
  }
}

}  // namespace

Checker::Checker(std::span<const Wave> waves, const Environment& environment)
    : waves_(waves),
      environment_(environment),
      clocks_(waves.size()),
      scoreboards_(waves.size()),
      shadow_(clocks_, environment.lds, environment.object->program().instructions().data()) {}

void Checker::start() {
  std::ranges::fill(clocks_, Clock{});
  for (Scoreboard& scoreboard : scoreboards_) scoreboard.fill({});
  shadow_.clear();
  twins_.clear();
  taint_.reset();
}

void Checker::execute(Wave& wave, const Instruction& in) {
  if (!in.op) return in.run(wave, in);
  queue_ = queue_of(in.kind);
  read_unwritten_ = false;
  for (const Operand& source : in.src) require_loaded(wave, source, false, kQueues);
  require_loaded(wave, in.dst, true, queue_);
  require_loaded(wave, in.flag, true, queue_);

  if (!twins_.empty()) environment_.global->record();
  in.run(wave, in);
  if (!twins_.empty()) follow_with_twins(wave, in);

  Clock& clock = clocks_[wave.index];
  if (queue_ != kQueues) issue(wave, in);
  if (in.kind == Kind::wait) clock.wait(in.immediate, in.second_immediate);
  if (wave.state == Wave::State::ended) clock.wait(0, 0);
}

void Checker::follow_with_twins(const Wave& wave, const Instruction& in) {
  for (Twin& twin : twins_) {
    if ((taint_ = twin.follow(wave, in, read_unwritten_))) return twins_.clear();
  }
}

void Checker::require_loaded(const Wave& wave, const Operand& operand, bool writing,
                             Queue own_queue) const {
  if (!operand.is_register()) return;
  const Clock& clock = clocks_[wave.index];
  for (u32 number = operand.reg; number < u32(operand.reg + operand.dwords); ++number) {
    const Load& load = scoreboards_[wave.index][number];
    if (load.number <= clock.completed[load.queue]) [[likely]]
      continue;
    // Two loads of a queue that keeps its order may share a destination.
    if (load.queue == own_queue && own_queue != kScalarQueue) continue;
    const u64 later = load.queue == kScalarQueue ? 0 : clock.issued[load.queue] - load.number;
    const bool is_vector = load.queue == kVectorQueue;
    throw Fault{FaultKind::missing_wait,
                concat(register_name(number), writing ? " is written" : " is read",
                       " while its load may be in flight; it needs s_waitcnt ",
                       is_vector ? "vmcnt(" : "lgkmcnt(", std::min<u64>(later, is_vector ? 63 : 15),
                       ") or lower"),
                {wave.index, load.instruction}};
  }
}

void Checker::issue(const Wave& wave, const Instruction& in) {
  const Load load{++clocks_[wave.index].issued[queue_], queue_, &in};
  std::fill_n(&scoreboards_[wave.index][in.dst.reg], in.dst.dwords, load);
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

void Checker::pass_barrier() {
  if (const Fault* race = shadow_.unexcused_race()) throw *race;
  for (Clock& clock : clocks_) clock.published = clock.completed;
}

void Checker::finish() const {
  if (const Fault* race = shadow_.unexcused_race()) throw *race;
  if (taint_) throw *taint_;
}

Fault Checker::root_cause(const Fault& fault) const {
  const bool is_hazard = fault.kind == FaultKind::lds_race || fault.kind == FaultKind::missing_wait;
  if (is_hazard || fault.kind == FaultKind::interrupted) return fault;
  if (const Fault* race = shadow_.unexcused_race()) return *race;
  return taint_.value_or(fault);
}

}  // namespace emu
