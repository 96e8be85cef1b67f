// What counts as an atomic, a release and an acquire on each generation.
#include "checker/access_log.h"

#include <unordered_map>
#include <utility>

namespace emu {
namespace {

using Action = LdsAccess::Action;

constexpr size_t kMostBytes = 64 << 20;

// SC1 on CDNA, GLC on GFX11, and later SCOPE_DEV or SCOPE_SYS.
bool has_device_scope(const Target& target, const Instruction& in) {
  if (target.is_gfx9()) return bit(in.encoding, in.mnemonic.starts_with("buffer_") ? 15 : 25);
  return target.since(Generation::gfx12) ? bit(in.encoding, 51) : in.has_scope;
}

// Each of its dies has an L2 of its own.
bool needs_write_back(const Target& target) { return target.is_gfx9() || target.is_gfx1250(); }

bool writes_back(const Target& target, const Instruction& in) {
  return (in.mnemonic == "buffer_wbl2" || in.mnemonic.starts_with("global_wb")) &&
         has_device_scope(target, in);
}

bool invalidates(const Target& target, const Instruction& in) {
  return in.mnemonic == "buffer_gl1_inv" ||
         (in.mnemonic.ends_with("inv") && has_device_scope(target, in));
}

}  // namespace

size_t AccessLog::bytes() const {
  return sizeof *this + steps.size() * sizeof(Step) + runs.size() * sizeof(Run) +
         (signals.size() + counts.size()) * sizeof(u32) + stored.size();
}

AccessLogger::AccessLogger(const Target& target, std::span<const Clock> clocks,
                           std::span<const Clock::Counts> ordered, std::atomic<u64>& time)
    : target_(target), clocks_(clocks), ordered_(ordered), time_(time) {}

void AccessLogger::start() {
  log_ = {};
  log_.steps.reserve(expected_.steps);
  log_.runs.reserve(expected_.runs);
  log_.stored.reserve(expected_.stored);
  acquired_ = written_back_ = {std::vector<Frontier>(clocks_.size())};
  write_backs_.assign(clocks_.size(), {});
  timed_ = 0;
  is_full_ = false;
}

void AccessLogger::record(Site site, Queue queue, const GlobalAccess& access) {
  if (!access.lanes || (is_full_ = is_full_ || log_.bytes() > kMostBytes)) return;
  add_step(site, queue, access);
  const bool stores = access.action == Action::write;
  const u32 bytes = access.bytes;
  u64 begin = access.addresses[std::countr_zero(access.lanes)], size = 0;
  u32 data = log_.stored.size();
  if (stores) log_.stored.resize(data + std::popcount(access.lanes) * bytes);
  u8* const stored = log_.stored.data();
  with_size(bytes, [&]<u32 Size>() {
    for (const u32 lane : SetBits{access.lanes}) {
      u64 offset = access.addresses[lane] - begin;
      if (offset > size) {
        add_piece(begin, size, data);
        begin += std::exchange(offset, 0);
        data += stores * std::exchange(size, 0);
      }
      size = std::max(size, offset + bytes);
      if (stores) std::memcpy(stored + data + offset, access.payload->lanes[lane], Size);
    }
  });
  add_piece(begin, size, data);
}

inline void AccessLogger::add_piece(u64 begin, u32 size, u32 data) {
  const u32 index = log_.steps.size() - 1;
  const AccessLog::Step& step = log_.steps.back();
  if (step.started) {
    log_.signals.push_back(log_.runs.size());
  } else if (!log_.runs.empty()) {
    AccessLog::Run& last = log_.runs.back();
    if (last.step == index && last.size == size) {
      if (last.count == 1 && begin > last.end() && begin - last.begin < ~0u)
        last.stride = begin - last.begin;
      if (begin == last.piece(last.count)) return void(++last.count);
    }
  }
  log_.runs.push_back({begin, index, data, size, u16(size), 1, step.is_atomic});
}

void AccessLogger::add_step(Site site, Queue queue, const GlobalAccess& access) {
  const Clock& clock = clocks_[site.wave];
  const Instruction& in = *site.instruction;
  AccessLog::Step step{
      site, u32(clock.issued[queue] + 1), queue, access.action,
      access.action == Action::update || (in.has_scope && has_device_scope(target_, in))};
  // No acquire invalidates the scalar cache.
  if (queue != kScalarQueue) step.acquired = acquired_.of_wave[site.wave];
  // On GFX11 an atomic store is a plain one, and its release is only a wait.
  const bool may_be_flag = target_.generation == Generation::gfx11 && queue == kStoreQueue &&
                           access.bytes <= 8 && clock.completed[queue] == clock.issued[queue];
  if (step.is_atomic || may_be_flag) {
    step.started = ++time_;
    if (access.action != Action::read) {
      step.completed = behind(site.wave, clock.completed);
      step.visible = needs_write_back(target_) ? written_back_.of_wave[site.wave] : step.completed;
    }
  }
  log_.steps.push_back(step);
}

void AccessLogger::follow(Site site) {
  for (; timed_ < log_.steps.size(); ++timed_) {
    if (AccessLog::Step& step = log_.steps[timed_]; step.started) step.ended = ++time_;
  }
  const Instruction& in = *site.instruction;
  const Clock& clock = clocks_[site.wave];
  WriteBack& pending = write_backs_[site.wave];
  if (is_full_ || in.op->bytes) return;
  if (in.kind == Kind::wait) {
    const bool is_over = target_.is_gfx9() ? clock.completed[kVectorQueue] >= pending.number
                                           : in.waits[kStoreQueue] == 0;
    if (pending.covered && is_over)
      learn(written_back_, site.wave, std::exchange(pending.covered, 0));
    return;
  }
  if (writes_back(target_, in))
    pending = {behind(site.wave, clock.issued), clock.issued[kVectorQueue]};
  if (invalidates(target_, in)) learn(acquired_, site.wave, behind(site.wave, clock.completed));
  is_full_ = log_.bytes() > kMostBytes;
}

void AccessLogger::pass_barrier() {
  for (Knowledge* knowledge : {&acquired_, &written_back_}) {
    if (std::exchange(knowledge->is_shared, true)) continue;
    Frontier all = 0;
    for (const Frontier frontier : knowledge->of_wave) all = joined(all, frontier);
    std::ranges::fill(knowledge->of_wave, all);
  }
}

std::optional<AccessLog> AccessLogger::finish() {
  if (is_full_) return std::nullopt;
  excuse_reads_before_swaps();
  expected_ = {log_.steps.size(), log_.runs.size(), log_.stored.size()};
  log_.steps.shrink_to_fit();
  log_.runs.shrink_to_fit();
  log_.stored.shrink_to_fit();
  return std::move(log_);
}

// The wave's `own` operations, and those of the others that a barrier has ordered.
AccessLog::Frontier AccessLogger::behind(u32 wave, const Clock::Counts& own) {
  const Frontier frontier = log_.counts.size();
  for (u32 other = 0; other < ordered_.size(); ++other) {
    for (u32 queue = 0; queue < kQueues; ++queue)
      log_.counts.push_back(std::max(ordered_[other][queue], other == wave ? own[queue] : 0));
  }
  return frontier;
}

AccessLog::Frontier AccessLogger::joined(Frontier a, Frontier b) {
  if (!a || !b || a == b) return std::max(a, b);
  const Frontier frontier = log_.counts.size();
  for (u32 i = 0; i < clocks_.size() * kQueues; ++i) {
    const u32 most = std::max(log_.counts[a + i], log_.counts[b + i]);
    log_.counts.push_back(most);
  }
  return frontier;
}

void AccessLogger::learn(Knowledge& knowledge, u32 wave, Frontier frontier) {
  knowledge.of_wave[wave] = joined(knowledge.of_wave[wave], frontier);
  knowledge.is_shared = false;
}

// A loop of compare and swap starts with a plain read: the wave's last of that dword before a swap.
void AccessLogger::excuse_reads_before_swaps() {
  const auto swaps = [&](const AccessLog::Run& run) {
    return log_.steps[run.step].site.instruction->op->has(kTwoValues);
  };
  if (std::ranges::none_of(log_.signals, [&](u32 index) { return swaps(log_.runs[index]); }))
    return;
  // By wave and dword, going backwards: the step that starts the loop, if that has been met.
  std::vector<std::unordered_map<u64, std::optional<u32>>> starts(clocks_.size());
  for (auto run = log_.runs.rbegin(); run != log_.runs.rend(); ++run) {
    const AccessLog::Step& step = log_.steps[run->step];
    auto& own = starts[step.site.wave];
    if (swaps(*run)) {
      for (u64 at = run->begin; at < run->end(); at += 4) own[at / 4].reset();
    } else if (step.action == Action::read && !step.is_atomic) {
      bool is_start = true;
      for (u32 piece = 0; is_start && piece < run->count; ++piece) {
        for (u32 at = 0; is_start && at < run->size; at += 4) {
          const auto found = own.find((run->piece(piece) + at) / 4);
          is_start = found != own.end() && found->second.value_or(run->step) == run->step;
          if (is_start) found->second = run->step;
        }
      }
      run->is_atomic = is_start;
    }
  }
}

}  // namespace emu
