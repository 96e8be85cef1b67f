// Tells a workgroup that is only long from one that waits or never ends, by where its global
// accesses go.
#pragma once

#include <algorithm>
#include <unordered_map>

#include "base/fault.h"
#include "isa/instruction.h"

namespace emu {

class Progress {
 public:
  // Counts of accesses, by how each compares with the same wave's earlier ones at that instruction.
  struct Tally {
    u64 repeats = 0;   // At the same address as the last.
    u64 moves = 0;     // At another.
    u64 advances = 0;  // Above or below them all. Memory is finite, so these must come to an end.
  };

  void clear() {
    trails_.clear();
    tally_ = {};
  }

  void note(Site site, u64 address) {
    const u64 key = join(site.instruction->address, site.wave);
    const auto [entry, is_new] = trails_.try_emplace(key, Trail{address, address, address});
    if (is_new) return;
    Trail& trail = entry->second;
    ++(address == trail.last ? tally_.repeats : tally_.moves);
    tally_.advances += address < trail.lowest || address > trail.highest;
    trail = {address, std::min(address, trail.lowest), std::max(address, trail.highest)};
  }

  const Tally& tally() const { return tally_; }

 private:
  struct Trail {
    u64 last, lowest, highest;
  };

  std::unordered_map<u64, Trail> trails_;
  Tally tally_;
};

}  // namespace emu
