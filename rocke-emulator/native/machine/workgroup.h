// Runs the waves of one workgroup, in turn, from barrier to barrier.
#pragma once

#include <memory>

#include "checker/checker.h"
#include "checker/grid_races.h"
#include "machine/launch.h"
#include "machine/progress.h"

namespace emu {

class Workgroup {
 public:
  // Why it stopped running. Unless it has ended, it can be run again.
  enum class Stop {
    ended,
    stalled,  // It loops with nothing changing, so only another workgroup's write can move it on.
    polling,  // It touches the same addresses again and again, so it may be waiting for one too.
  };

  // `log` is null unless races between workgroups are looked for.
  Workgroup(const Launch& launch, const Dispatch& dispatch, GridLog* log);
  Workgroup(const Workgroup&) = delete;

  // Makes this the grid's workgroup of that number, x running fastest.
  void start(u64 number);
  Stop run();
  [[noreturn]] void report_deadlock() const;
  [[noreturn]] void report_endless() const;

  std::optional<AccessLog> take_log() { return checker_->take_log(); }
  u64 executed() const { return executed_; }
  const Counters& counters() const { return counters_; }
  u64 global_changes() const { return global_.changes(); }

 private:
  void start_wave(Wave& wave);
  void load_scalar_registers(Wave& wave) const;
  bool run_until(u64 instructions);
  bool run_round(u64 slice);
  void pass_barrier();
  template <bool Checking>
  void run_wave(Wave& wave, u64 slice);
  bool is_stalled();
  u64 fingerprint() const;
  Fault endless() const;
  Fault explain(Fault fault) const;

  const Launch& launch_;
  const Dispatch& dispatch_;
  std::vector<Wave> waves_;
  std::vector<u8> lds_;
  GlobalPort global_;
  Counters counters_;
  Environment environment_;
  std::unique_ptr<Checker> checker_;
  Dimensions position_ = {};
  Progress progress_;
  u64 executed_ = 0, executed_at_advance_ = 0;
  Site current_;
};

Fault explain(const Launch& launch, const GridRace& race);

}  // namespace emu
