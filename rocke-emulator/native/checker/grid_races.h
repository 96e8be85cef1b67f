// Finds data that crosses the workgroups of a launch with no release and acquire to order it.
#pragma once

#include <map>

#include "checker/access_log.h"

namespace emu {

// One of the two accesses of a race.
struct GridAccess {
  u64 workgroup;
  Site site;
  LdsAccess::Action action;
};

struct GridRace {
  u64 address;
  GridAccess first, second;  // The first is the one that was released, or else a write.
  bool is_released;
};

// The logs are compared only when all are in, so the order of their coming does not matter.
class GridLog {
 public:
  // Of too much, it keeps the workgroups with the lowest numbers.
  void add(u64 workgroup, std::optional<AccessLog> log);
  // The race that comes first by address, and then by workgroup.
  std::optional<GridRace> find_race(const Target& target) const;

  std::atomic<u64> time = 0;  // Orders the atomics of all the workgroups.

 private:
  std::map<u64, AccessLog> logs_;
  size_t bytes_ = 0;
  u64 first_dropped_ = ~u64{0};
  bool is_whole_ = true;
};

}  // namespace emu
