// Lanes conflict only within a phase, and lanes that touch the same dword share one access.
#include "checker/bank_conflicts.h"

#include <algorithm>

namespace emu {
namespace {

constexpr u32 kMaxBanks = 64;

bool all_in_different_banks(const LdsAccess& access, u64 lanes, u32 dwords, u32 banks) {
  u64 used = 0;
  for (const u32 lane : SetBits{lanes}) {
    const u32 first = access.addresses[lane] / 4 & (banks - 1);
    const u64 wanted = low_bits(dwords) << first;
    if (used & wanted || first + dwords > banks) return false;
    used |= wanted;
  }
  return true;
}

u32 deepest_bank(const LdsAccess& access, u64 lanes, u32 dwords, u32 banks) {
  u32 depths[kMaxBanks] = {}, seen[kMaxBanks][kLanes];
  for (const u32 lane : SetBits{lanes}) {
    for (u32 i = 0; i < dwords; ++i) {
      const u32 dword = access.addresses[lane] / 4 + i, bank = dword & (banks - 1);
      u32* const end = seen[bank] + depths[bank];
      if (std::find(seen[bank], end, dword) == end) seen[bank][depths[bank]++] = dword;
    }
  }
  return std::ranges::max(depths);
}

}  // namespace

u32 bank_conflicts(const Target& target, const LdsAccess& access) {
  const u32 dwords = (access.bytes + 3) / 4;
  const auto& rules =
      access.action == LdsAccess::Action::read ? target.lds_reads : target.lds_writes;
  const BankRule& rule = rules[dwords - 1];
  u32 conflicts = 0;
  for (const u64 phase : rule.phases) {
    const u64 lanes = phase & access.lanes;
    if (all_in_different_banks(access, lanes, dwords, rule.banks)) continue;
    conflicts += deepest_bank(access, lanes, dwords, rule.banks) - 1;
  }
  return conflicts;
}

}  // namespace emu
