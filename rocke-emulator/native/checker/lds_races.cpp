// The rules for ordering two accesses to one place in the LDS.
#include "checker/lds_races.h"

namespace emu {
namespace {

constexpr u32 kLargestCellShift = 4;
constexpr u32 kMaxWaves = kMaxWorkgroupSize / 32;

// Repeats each group of `group` entries `times` times.
template <class T>
void repeat_groups(std::vector<T>& entries, size_t group, size_t times) {
  const size_t groups = entries.size() / group;
  entries.resize(entries.size() * times);
  for (size_t to = groups * times; to-- > 1;) {
    std::copy_n(&entries[to / times * group], group, &entries[to * group]);
  }
}

}  // namespace

// The access being made, and for every wave and queue the last operation that is ordered before it.
struct LdsShadow::Attempt {
  Write self;
  LdsAccess::Action action;
  u64 horizon[kQueues][kMaxWaves];

  bool follows(const Write& write) const {
    return write.stamp.number <= horizon[write.queue][write.wave];
  }
};

LdsShadow::LdsShadow(std::span<const Clock> clocks, std::span<const u8> lds,
                     const Instruction* program)
    : clocks_(clocks), lds_(lds), program_(program) {}

void LdsShadow::clear() {
  cell_shift_ = kLargestCellShift;
  writes_.assign((lds_.size() >> cell_shift_) + 1, {});
  reads_.assign(writes_.size() * clocks_.size(), {});
}

void LdsShadow::split_cells_for(const LdsAccess& access) {
  u32 bits = access.bytes;
  for (const u32 lane : SetBits{access.lanes}) bits |= access.addresses[lane];
  const u32 shift = std::countr_zero(bits);
  if (shift >= cell_shift_) return;
  repeat_groups(writes_, 1, 1 << (cell_shift_ - shift));
  repeat_groups(reads_, clocks_.size(), 1 << (cell_shift_ - shift));
  cell_shift_ = shift;
}

bool LdsShadow::reads_unwritten(const LdsAccess& access) const {
  if (access.action == LdsAccess::Action::write) return false;
  for (const u32 lane : SetBits{access.lanes}) {
    const u32 first = access.addresses[lane], last = first + access.bytes - 1;
    for (u32 cell = first >> cell_shift_; cell <= last >> cell_shift_; ++cell) {
      if (!writes_[cell].stamp.present()) return true;
    }
  }
  return false;
}

void LdsShadow::record(Site site, Queue queue, const LdsAccess& access) {
  using enum LdsAccess::Action;
  split_cells_for(access);
  const Clock& own = clocks_[site.wave];
  const size_t waves = clocks_.size();
  Attempt attempt;
  attempt.self = {{own.issued[queue] + 1, u64(site.instruction - program_)},
                  u8(site.wave),
                  queue,
                  access.action == update};
  attempt.action = access.action;
  for (const Queue other : {kVectorQueue, kLdsQueue}) {
    for (u32 wave = 0; wave < waves; ++wave)
      attempt.horizon[other][wave] = clocks_[wave].published[other];
    // A wave's own operations keep their order within a queue, and need a wait across queues.
    attempt.horizon[other][site.wave] = other == queue ? ~u64{0} : own.completed[other];
  }

  const u32 shift = cell_shift_, cells = access.bytes >> shift;
  for (const u32 lane : SetBits{access.lanes}) {
    const auto* data = reinterpret_cast<const u8*>(access.payload.lanes[lane]);
    for (u32 i = 0, cell = access.addresses[lane] >> shift; i < cells; ++i, ++cell) {
      const Write& last = writes_[cell];
      if (access.action != read) {
        write_cell(attempt, cell, data + (i << shift));
      } else if (attempt.follows(last)) {
        reads_[cell * waves + site.wave] = attempt.self.stamp;
      } else {
        report(attempt, cell, last, false);
      }
    }
  }
}

void LdsShadow::write_cell(const Attempt& attempt, u32 cell, const u8* data) {
  Write& last = writes_[cell];
  Stamp* reads = &reads_[cell * clocks_.size()];
  const bool unordered = !attempt.follows(last);
  if (unordered && !(last.atomic && attempt.self.atomic)) {
    const bool same_value = !last.atomic && !attempt.self.atomic &&
                            std::memcmp(&lds_[cell << cell_shift_], data, 1 << cell_shift_) == 0;
    if (!same_value) report(attempt, cell, last, false);
    // If the other writer has read its value back, this write cannot have changed what it saw.
    if (last.queue == kLdsQueue && reads[last.wave].number > last.stamp.number)
      reads[last.wave] = {};
  }
  for (u32 wave = 0; wave < clocks_.size(); ++wave) {
    if (reads[wave].number > attempt.horizon[kLdsQueue][wave]) [[unlikely]] {
      report(attempt, cell, {reads[wave], u8(wave)}, true);
    }
  }
  // Of unordered atomics the first is kept: it is the one that this wave's next read would race
  // with.
  if (!unordered || !last.atomic) last = attempt.self;
}

void LdsShadow::report(const Attempt& attempt, u32 cell, const Write& other,
                       bool other_reads) const {
  const char* hazard = other_reads                                 ? "write after read"
                       : attempt.action == LdsAccess::Action::read ? "read after write"
                                                                   : "write after write";
  const char* counter = other.queue == kVectorQueue ? "vmcnt" : "lgkmcnt";
  const Site earlier{other.wave, program_ + other.stamp.instruction};
  const std::string where = concat(hazard, " at LDS byte ", cell << cell_shift_, ": ");
  if (other.wave == attempt.self.wave) {
    throw Fault{FaultKind::missing_wait,
                concat(where, "no ", counter, " wait covers the first access"), earlier};
  }
  const bool waited = other.stamp.number <= clocks_[other.wave].completed[other.queue];
  throw Fault{FaultKind::lds_race,
              concat("race, ", where, "wave ", other.wave,
                     waited ? " waited for its access, but no barrier follows that wait"
                            : concat(" needs a ", counter,
                                     " wait that covers its access, and then a barrier")),
              earlier};
}

}  // namespace emu
