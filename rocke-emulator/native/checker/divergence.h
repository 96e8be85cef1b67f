// Finds what every thread must do together, done by only some: a barrier, or an exchange of lanes.
#pragma once

#include "machine/wave.h"

namespace emu {

class Divergence {
 public:
  explicit Divergence(std::span<const Wave> waves) : waves_(waves), states_(waves.size()) {}

  void start();
  // Call for each instruction that a wave has executed.
  void step(const Wave& wave, const Instruction& in) {
    State& state = states_[wave.index];
    if (in.kind == Kind::barrier && wave.exec() != state.lanes) report_barrier(wave);
    // Lanes that a branch has turned off skip its code when none is left.
    const bool skips = in.kind == Kind::branch && !wave.exec() && wave.state != Wave::State::ended;
    if (skips || in.kind == Kind::vmem || in.kind == Kind::lds) state.activity = &in;
  }
  // The running instruction gives active lanes the values of these.
  void read_lanes(const Wave& wave, u64 sources) const;
  void pass_barrier();

 private:
  struct State {
    u64 lanes = 0;  // Those that have a work-item.
    // Since the last barrier, the latest sign that the wave did more than simply leave.
    const Instruction* activity = nullptr;
  };

  [[noreturn]] void report_barrier(const Wave& wave) const;

  std::span<const Wave> waves_;
  std::vector<State> states_;
};

}  // namespace emu
