// Finds out whether uninitialised LDS reaches an output.
//
// Kernels often read LDS that they never wrote, and then mask it away, or feed it to rows of an
// MFMA that they never store. So from the first such read on, twins of the workgroup run in lock
// step, with other garbage in their LDS. A value is tainted if it differs in a twin. That is exact
// to the bit for every instruction, with no rule written for any.
#pragma once

#include <optional>

#include "base/fault.h"
#include "checker/lds_races.h"

namespace emu {

// The real LDS holds NaN and -1. With these, every place also holds zero, and a large number of
// each sign, so that a comparison with an ordinary number comes out both ways.
enum class Garbage { zero, large, large_negated };

class Twin {
 public:
  // Copies the workgroup as it is before `first_read` takes effect.
  Twin(std::span<const Wave> waves, const Environment& environment, const LdsShadow& shadow,
       Site first_read, Garbage garbage);
  Twin(const Twin&) = delete;

  // Runs the instruction that `wave` has just run, with the global port recording. Returns a report
  // if taint has reached global memory or the program counter.
  std::optional<Fault> follow(const Wave& wave, const Instruction& in, bool read_unwritten);

 private:
  using Origins = std::vector<Site>;

  void execute(const Wave& wave, const Instruction& in);
  bool is_tainted(const Wave& wave, u32 number) const;
  Site origin_of_sources(u32 wave, const Instruction& in) const;

  std::vector<Wave> waves_;
  std::vector<u8> lds_;
  Counters uncounted_;
  Environment environment_;
  std::vector<Origins> origins_;  // For each tainted register, the read that the taint came from.
  Site latest_origin_;            // Stands in where taint has passed through memory or SCC.
};

}  // namespace emu
