// The reports of divergent barriers and exchanges.
#include "checker/divergence.h"

#include <utility>

namespace emu {
namespace {

constexpr const char* kRemedy = "; move it out of the branch, which not every thread takes";

}  // namespace

void Divergence::start() {
  for (const Wave& wave : waves_) states_[wave.index] = {wave.exec()};
}

void Divergence::read_lanes(const Wave& wave, u64 sources) const {
  if (const u64 inactive = sources & states_[wave.index].lanes & ~wave.exec()) {
    fail(FaultKind::divergence, "an exchange between lanes, as in a reduction, reads lane ",
         std::countr_zero(inactive), ", which is inactive (EXEC is ", Hex{wave.exec()}, ")",
         kRemedy);
  }
}

void Divergence::report_barrier(const Wave& wave) const {
  fail(FaultKind::divergence, "only some lanes reach a barrier (EXEC is ", Hex{wave.exec()}, ")",
       kRemedy);
}

// The hardware does not wait for a wave that has ended, so waves with nothing to do may leave.
void Divergence::pass_barrier() {
  const Wave& waiting = *std::ranges::find(waves_, Wave::State::at_barrier, &Wave::state);
  for (const Wave& wave : waves_) {
    const Instruction* activity = std::exchange(states_[wave.index].activity, nullptr);
    if (!activity || wave.state != Wave::State::ended) continue;
    throw Fault{
        FaultKind::divergence,
        concat("wave ", wave.index, " went on to its end without the barrier at which wave ",
               waiting.index, " waits", kRemedy),
        {wave.index, activity},
        {waiting.index, waiting.next - 1}};
  }
}

}  // namespace emu
