// Watches one workgroup run, and reports what could go wrong on the hardware although it went right
// here: a missing wait or wait state, a race, divergence, an encoding that the chip miscomputes, or
// a result that depends on uninitialised LDS.
#pragma once

#include <list>
#include <optional>

#include "checker/access_log.h"
#include "checker/divergence.h"
#include "checker/global_races.h"
#include "checker/lds_races.h"
#include "checker/twin.h"
#include "checker/wait_states.h"

namespace emu {

class Checker {
 public:
  // With the launch's `time`, it logs accesses for the search for races between workgroups.
  Checker(std::span<const Wave> waves, const Environment& environment, std::atomic<u64>* time);

  void start();
  // Checks the instruction, and runs it.
  void execute(Wave& wave, const Instruction& in);
  // Called by the running instruction, before it touches the LDS.
  void observe(const Wave& wave, const Instruction& in, const LdsAccess& access,
               u64 lanes_out_of_range);
  // Likewise, before it touches global memory.
  void observe(const Wave& wave, const Instruction& in, const GlobalAccess& access);
  const Divergence& divergence() const { return divergence_; }
  void pass_barrier();
  void finish() const;
  std::optional<AccessLog> take_log() { return logger_->finish(); }
  // The fault to report in place of one that a race or uninitialised LDS may have caused.
  Fault root_cause(const Fault& fault) const;

 private:
  // The last load into a register.
  struct Load {
    u64 number = 0;
    Queue queue = kVectorQueue;
    const Instruction* instruction = nullptr;
  };
  // By register; or after GFX9, where a load may fill one half while the other is in use, by half.
  using Scoreboard = std::vector<Load>;
  struct Slots {
    u32 first, count;
  };

  Slots slots_of(const Operand& operand) const;
  void require_loaded(const Wave& wave, const Operand& operand, bool writing,
                      Queue own_queue) const;
  std::optional<Fault> held_race() const;
  void follow_with_twins(const Wave& wave, const Instruction& in);
  void issue(const Wave& wave, const Instruction& in);

  std::span<const Wave> waves_;
  const Environment& environment_;
  std::vector<Clock> clocks_;
  u32 half_shift_;
  std::vector<Scoreboard> scoreboards_;
  LdsShadow shadow_;
  GlobalShadow global_shadow_;
  std::optional<AccessLogger> logger_;
  Divergence divergence_;
  std::vector<WaitStates> wait_states_;  // By wave, on CDNA.
  std::list<Twin> twins_;
  // Held back until the end, because a race may yet turn out to be why the LDS was unwritten.
  std::optional<Fault> taint_;
  // Of the instruction being executed.
  Queue queue_ = kQueues;
  bool read_unwritten_ = false;
};

// Called by an instruction that gives active lanes the values of these.
inline void observe_lanes(const Wave& wave, u64 sources) {
  if (const Checker* checker = wave.env->checker) checker->divergence().read_lanes(wave, sources);
}

}  // namespace emu
