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

// The access being made, and for every queue and wave the last operation that is ordered before it.
struct LdsShadow::Attempt {
  Access self;
  LdsAccess::Action action;
  bool compares;  // Whether it is a compare-and-swap.
  u64 horizon[kQueues][kMaxWaves];

  bool follows(Access other) const { return other.number <= horizon[other.queue][other.wave]; }
};

LdsShadow::LdsShadow(const Target& target, std::span<const Clock> clocks, std::span<const u8> lds,
                     const Instruction* program)
    : target_(target), clocks_(clocks), lds_(lds), program_(program) {}

void LdsShadow::clear() {
  cell_shift_ = kLargestCellShift;
  cells_.assign((lds_.size() >> cell_shift_) + 1, {});
  reads_.assign(cells_.size() * clocks_.size(), {});
  history_.clear();
  suspects_.clear();
  first_guesses_.clear();
}

void LdsShadow::split_cells_for(const LdsAccess& access) {
  u32 bits = access.bytes;
  for (const u32 lane : SetBits{access.lanes}) bits |= access.addresses[lane];
  const u32 shift = std::countr_zero(bits);
  if (shift >= cell_shift_) return;
  repeat_groups(history_, clocks_.size() + 1, 1 << (cell_shift_ - shift));
  repeat_groups(cells_, 1, 1 << (cell_shift_ - shift));
  repeat_groups(reads_, clocks_.size(), 1 << (cell_shift_ - shift));
  cell_shift_ = shift;
}

bool LdsShadow::reads_unwritten(const LdsAccess& access) const {
  if (access.action == LdsAccess::Action::write) return false;
  for (const u32 lane : SetBits{access.lanes}) {
    const u32 first = access.addresses[lane], last = first + access.bytes - 1;
    for (u32 cell = first >> cell_shift_; cell <= last >> cell_shift_; ++cell) {
      if (!cells_[cell].last.present()) return true;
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
  attempt.self = {own.issued[queue] + 1, u64(site.instruction - program_), site.wave, queue,
                  access.action == update};
  attempt.compares = site.instruction->op->has(kTwoValues) && site.instruction->dst.present();
  attempt.action = access.action;
  for (const Queue other : {target_.is_gfx9() ? kVectorQueue : kAsyncQueue, kLdsQueue}) {
    for (u32 wave = 0; wave < waves; ++wave)
      attempt.horizon[other][wave] = clocks_[wave].published[other];
    // A wave's own operations keep their order within a queue, and need a wait across queues.
    // Asynchronous copies are counted in order, but may write in any.
    const bool in_order = other == queue && queue != kAsyncQueue;
    attempt.horizon[other][site.wave] = in_order ? ~u64{0} : own.completed[other];
  }

  const u32 shift = cell_shift_, cells = access.bytes >> shift;
  for (const u32 lane : SetBits{access.lanes}) {
    const auto* data = reinterpret_cast<const u8*>(access.payload.lanes[lane]);
    for (u32 i = 0, cell = access.addresses[lane] >> shift; i < cells; ++i, ++cell) {
      access.action == read ? read_cell(attempt, cell)
                            : write_cell(attempt, cell, data + (i << shift));
    }
  }
}

const Fault* LdsShadow::unexcused_race() const {
  for (const auto& [instruction, fault] : suspects_) {
    if (!first_guesses_.contains(instruction)) return &fault;
  }
  return nullptr;
}

LdsShadow::Access* LdsShadow::history(u32 cell) {
  const size_t stride = clocks_.size() + 1;
  if (history_.size() <= cell * stride) history_.resize((cell + 1) * stride);
  return &history_[cell * stride];
}

// The wave's share in the cell's latest writes, if it has one.
LdsShadow::Access LdsShadow::write_by(u32 wave, u32 cell) {
  if (cells_[cell].last.wave == wave) return cells_[cell].last;
  return bit(cells_[cell].peers, wave) ? history(cell)[wave] : Access{};
}

LdsShadow::Access LdsShadow::unordered_write(const Attempt& attempt, u32 cell) {
  if (!attempt.follows(cells_[cell].last)) return cells_[cell].last;
  for (const u32 wave : SetBits{cells_[cell].peers}) {
    if (const Access write = history(cell)[wave]; !attempt.follows(write)) return write;
  }
  return {};
}

inline void LdsShadow::read_cell(const Attempt& attempt, u32 cell) {
  const u32 wave = attempt.self.wave;
  reads_[cell * clocks_.size() + wave] = attempt.self;
  if (attempt.follows(cells_[cell].last) && !cells_[cell].peers) [[likely]]
    return;
  const Access other = unordered_write(attempt, cell), own = write_by(wave, cell);
  if (!other.present()) return;
  if (other.atomic && other.wave != wave) return suspect(attempt, cell, other, false);
  // A wave may read back a value that others are writing too.
  const bool reads_back = !is_published(own) && attempt.follows(own);
  if (!reads_back) throw race(attempt, cell, other, false);
}

void LdsShadow::write_cell(const Attempt& attempt, u32 cell, const u8* data) {
  const Access self = attempt.self;
  const Access* reads = &reads_[cell * clocks_.size()];
  const bool commutes = order_after_writes(attempt, cell, data);
  // Had the read come before the wave's first write of this value, it would be the obstacle.
  const auto is_read_back = [&](u32 wave) {
    return commutes && !self.atomic && !is_published(write_by(wave, cell));
  };
  for (u32 wave = 0; wave < clocks_.size(); ++wave) {
    const Access read = reads[wave];
    if (read.number <= clocks_[wave].published[kLdsQueue]) [[likely]]
      continue;
    if (attempt.follows(read)) {
      if (attempt.compares) first_guesses_.insert(read.instruction);
      // The wave's next read will take this one's place.
      if (!self.atomic && !is_read_back(wave)) set_obstacle(cell, read, true);
    } else if (self.atomic && wave != self.wave) {
      suspect(attempt, cell, read, true);
    } else if (wave == self.wave || !is_read_back(wave)) {
      throw race(attempt, cell, read, true);
    }
  }
  Cell& state = cells_[cell];
  if (commutes && state.last.wave != self.wave) {
    history(cell)[state.last.wave] = state.last;
    state.peers = (state.peers | 1u << state.last.wave) & ~(1u << self.wave);
  }
  state.last = self;
}

// Throws if the write races with an earlier one. Says whether it commutes with the latest.
inline bool LdsShadow::order_after_writes(const Attempt& attempt, u32 cell, const u8* data) {
  Cell& state = cells_[cell];
  const Access self = attempt.self, last = state.last;
  if (is_published(last) && !state.peers) [[likely]] {
    state.has_obstacle = false;
    return false;
  }
  if (state.has_obstacle) {
    const Access obstacle = history(cell)[clocks_.size()];
    if (!attempt.follows(obstacle)) throw race(attempt, cell, obstacle, state.obstacle_reads);
  }
  if (last.atomic == self.atomic &&
      (self.atomic || std::memcmp(&lds_[cell << cell_shift_], data, 1 << cell_shift_) == 0)) {
    return true;
  }
  if (const Access other = unordered_write(attempt, cell); other.present())
    throw race(attempt, cell, other, false);
  // The lanes of one instruction leave one value.
  const Access own = write_by(self.wave, cell);
  if (!is_published(own) && (own.number != self.number || own.queue != self.queue))
    set_obstacle(cell, own, false);
  state.peers = 0;
  return false;
}

void LdsShadow::set_obstacle(u32 cell, Access access, bool reads) {
  Access& obstacle = history(cell)[clocks_.size()];
  const bool same_queue = obstacle.wave == access.wave && obstacle.queue == access.queue;
  if (cells_[cell].has_obstacle && same_queue && obstacle.number > access.number) return;
  obstacle = access;
  cells_[cell].has_obstacle = true;
  cells_[cell].obstacle_reads = reads;
}

void LdsShadow::suspect(const Attempt& attempt, u32 cell, Access other, bool other_reads) {
  const u32 read = (other_reads ? other : attempt.self).instruction;
  if (!suspects_.contains(read)) suspects_.emplace(read, race(attempt, cell, other, other_reads));
}

Fault LdsShadow::race(const Attempt& attempt, u32 cell, Access other, bool other_reads) const {
  const char* hazard = other_reads                                 ? "write after read"
                       : attempt.action == LdsAccess::Action::read ? "read after write"
                                                                   : "write after write";
  const char* counter = counter_of(target_, Queue(other.queue));
  const Site earlier{u32(other.wave), program_ + other.instruction};
  const Site later{u32(attempt.self.wave), program_ + attempt.self.instruction};
  const std::string where = concat(hazard, " at LDS byte ", cell << cell_shift_, ": ");
  if (earlier.wave == later.wave) {
    return {FaultKind::missing_wait, concat(where, "no ", counter, " wait covers the first access"),
            earlier, later};
  }
  const bool waited = other.number <= clocks_[other.wave].completed[other.queue];
  const bool is_split = target_.since(Generation::gfx12);
  return {
      FaultKind::lds_race,
      concat(
          "race, ", where, "wave ", earlier.wave,
          waited
              ? concat(" waited for its access, but no barrier follows that wait",
                       is_split ? " (both its signal, and the other wave's s_barrier_wait)" : "")
              : concat(" needs a ", counter, " wait that covers its access, and then a barrier")),
      earlier, later};
}

}  // namespace emu
