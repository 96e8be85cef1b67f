// Finds the accesses of two workgroups that overlap, and searches for the atomics that order them.
#include "checker/grid_races.h"

#include <functional>
#include <set>
#include <tuple>

namespace emu {
namespace {

using Action = LdsAccess::Action;
using Run = AccessLog::Run;
using Step = AccessLog::Step;

constexpr size_t kMostBytes = 256 << 20;

// A run of some workgroup, one piece of it, or for a signal one dword of it.
struct Entry {
  u64 begin, workgroup;
  const Run* run;
  const AccessLog* log;

  const Step& step() const { return log->steps[run->step]; }
  bool is_store() const { return step().action == Action::write; }
  u64 piece_end() const { return begin + run->size; }
  const u8* piece_data() const {
    return &log->stored[run->data + (begin - run->begin) / run->stride * run->size];
  }
  GridAccess access() const { return {workgroup, step().site, step().action}; }
  bool operator<(const Entry& other) const {
    return std::tie(begin, workgroup, run) < std::tie(other.begin, other.workgroup, other.run);
  }
};

// Happens-before. Nothing is computed until two accesses overlap, which in most launches none do.
class Order {
 public:
  Order(const std::map<u64, AccessLog>& logs, bool is_whole) : is_whole_(is_whole) {
    for (const auto& [workgroup, log] : logs) {
      for (const u32 index : log.signals) {
        const Run& run = log.runs[index];
        if (log.steps[run.step].action == Action::write) continue;
        for (u64 at = run.begin & ~u64{3}; at < run.end(); at += 4)
          readers_.push_back({at, workgroup, &run, &log});
      }
    }
    std::sort(readers_.begin(), readers_.end());
  }

  static bool is_released(const Entry& access) {
    return any_release(access, [](const Entry&) { return true; });
  }

  // Whether `later` acquires from a release that follows `earlier`.
  bool directly(const Entry& earlier, const Entry& later) const {
    if (!later.step().acquired) return false;
    // Where logs were dropped, the two may be linked through one of those.
    return any_release(earlier, [&](const Entry& sent) { return !is_whole_ || sees(later, sent); });
  }

  // The same, by way of other workgroups.
  bool eventually(const Entry& earlier, const Entry& later) const {
    if (!later.step().acquired) return false;
    std::vector<Entry> pending;
    std::set<const Run*> reached;
    const auto reach = [&](const Entry& sent) {
      if (!reached.insert(sent.run).second) return false;
      pending.push_back(sent);
      return sees(later, sent);
    };
    const auto pass_on = [&](const Entry& reader) {
      return any_later_signal(reader, [&](const Entry& sent) {
        return reader.log->covers(sent.step().acquired, reader.step()) && reach(sent);
      });
    };
    bool found = any_release(earlier, reach);
    for (size_t next = 0; !found && next < pending.size(); ++next)
      found = any_reader(Entry{pending[next]}, 0, ~u64{0}, pass_on);
    return found;
  }

 private:
  template <class Test>
  static bool any_later_signal(const Entry& access, Test test) {
    const AccessLog& log = *access.log;
    const auto first = std::ranges::upper_bound(log.signals, u32(access.run - log.runs.data()));
    return std::any_of(first, log.signals.end(), [&](u32 index) {
      const Entry sent{log.runs[index].begin, access.workgroup, &log.runs[index], &log};
      return sent.step().action != Action::read && test(sent);
    });
  }

  template <class Test>
  static bool any_release(const Entry& access, Test test) {
    const bool is_cached = access.is_store() && !access.run->is_atomic;
    return any_later_signal(access, [&](const Entry& sent) {
      const Step& step = sent.step();
      return access.log->covers(is_cached ? step.visible : step.completed, access.step()) &&
             test(sent);
    });
  }

  // Of the atomics of the workgroups from `first` to `last` that read its address after it.
  template <class Test>
  bool any_reader(const Entry& sent, u64 first, u64 last, Test test) const {
    const auto place = [](const Entry& entry) { return std::pair{entry.begin, entry.workgroup}; };
    for (u64 at = sent.begin & ~u64{3}; at < sent.run->end(); at += 4) {
      auto reader = std::ranges::lower_bound(readers_, std::pair{at, first}, {}, place);
      for (; reader != readers_.end() && place(*reader) <= std::pair{at, last}; ++reader) {
        if (reader->step().ended > sent.step().started && test(*reader)) return true;
      }
    }
    return false;
  }

  bool sees(const Entry& later, const Entry& sent) const {
    return any_reader(sent, later.workgroup, later.workgroup, [&](const Entry& reader) {
      return later.log->covers(later.step().acquired, reader.step());
    });
  }

  std::vector<Entry> readers_;
  bool is_whole_;
};

// Every write, and the reads of what anyone writes, by address.
std::vector<Entry> candidates(const std::map<u64, AccessLog>& logs) {
  std::vector<Entry> entries;
  const auto add = [&](auto is_wanted) {
    for (const auto& [workgroup, log] : logs) {
      for (const Run& run : log.runs) {
        if (is_wanted(run, log.steps[run.step].action == Action::read))
          entries.push_back({run.begin, workgroup, &run, &log});
      }
    }
  };
  add([](const Run&, bool reads) { return !reads; });
  std::sort(entries.begin(), entries.end());
  std::vector<u64> edges;  // Of what is written: a beginning, an end, a beginning, and so on.
  for (const Entry& entry : entries) {
    if (edges.empty() || entry.begin > edges.back()) edges.insert(edges.end(), 2, entry.begin);
    edges.back() = std::max(edges.back(), entry.run->end());
  }
  const size_t writes = entries.size();
  add([&](const Run& run, bool reads) {
    if (!reads) return false;
    const auto next = std::ranges::upper_bound(edges, run.begin);
    return next != edges.end() && ((next - edges.begin()) % 2 || *next < run.end());
  });
  std::sort(entries.begin() + writes, entries.end());
  std::inplace_merge(entries.begin(), entries.begin() + writes, entries.end());
  return entries;
}

// Tests each stretch of sorted entries that overlap in a chain, if several workgroups are in it.
template <class End, class Test>
bool any_shared_stretch(std::span<const Entry> entries, End end_of, Test test) {
  for (auto first = entries.begin(), last = first; first != entries.end(); first = last) {
    bool is_shared = false;
    u64 end = std::invoke(end_of, *first);
    for (; last != entries.end() && last->begin < end; ++last) {
      end = std::max(end, std::invoke(end_of, *last));
      is_shared |= last->workgroup != first->workgroup;
    }
    if (is_shared && test(std::span<const Entry>(first, last), end)) return true;
  }
  return false;
}

// A quick test by a map of the bytes, for runs that interleave, as the rows of tiles do.
bool are_apart(std::span<const Entry> runs, u64 end) {
  constexpr u64 kMostWordsPerRun = 1024;
  const u64 first = runs.front().begin / 64, words = end / 64 + 1 - first;
  if (words > std::min<u64>(kMostWordsPerRun * runs.size(), kMostBytes / 8)) return false;
  std::vector<u64> written(words);
  for (const bool writes : {true, false}) {
    for (const Entry& entry : runs) {
      if ((entry.step().action != Action::read) != writes) continue;
      const Run run = *entry.run;
      for (u32 piece = 0; piece < run.count; ++piece) {
        for (u64 at = run.piece(piece), stop = at + run.size; at < stop; at = (at | 63) + 1) {
          const u64 bytes = low_bits(std::min(stop - at, 64 - at % 64)) << at % 64;
          u64& word = written[at / 64 - first];
          if (word & bytes) return false;
          if (writes) word |= bytes;
        }
      }
    }
  }
  return true;
}

std::vector<Entry> pieces_of(std::span<const Entry> runs) {
  std::vector<Entry> pieces;
  for (const Entry& entry : runs) {
    for (u32 piece = 0; piece < entry.run->count; ++piece)
      pieces.push_back({entry.run->piece(piece), entry.workgroup, entry.run, entry.log});
  }
  std::sort(pieces.begin(), pieces.end());
  return pieces;
}

// Whether the workgroup had itself stored the byte that it reads. Others may store it too.
bool reads_its_own(const Entry& read, u64 address) {
  return std::any_of(read.log->runs.data(), read.run, [&](const Run& run) {
    return run.holds(address) && read.log->steps[run.step].action == Action::write;
  });
}

class Search {
 public:
  Search(const Target& target, const std::map<u64, AccessLog>& logs, bool is_whole)
      : target_(target), logs_(logs), is_whole_(is_whole) {}

  // Sweeps over pieces that are sorted by address.
  std::optional<GridRace> among(std::span<const Entry> entries) {
    // Those that may reach the next entry: by whether they write and are atomic, and by workgroup.
    std::map<u64, std::vector<Entry>> open[2][2];
    for (const Entry& entry : entries) {
      const bool writes = entry.step().action != Action::read, is_atomic = entry.run->is_atomic;
      for (const bool other_writes : {true, false}) {
        for (const bool other_is_atomic : {false, true}) {
          if (!(writes || other_writes) || (is_atomic && other_is_atomic)) continue;
          if (const auto race = against(open[other_writes][other_is_atomic], entry)) return race;
        }
      }
      open[writes][is_atomic][entry.workgroup].push_back(entry);
    }
    return std::nullopt;
  }

 private:
  std::optional<GridRace> against(std::map<u64, std::vector<Entry>>& open, const Entry& entry) {
    for (auto at = open.begin(); at != open.end();) {
      if (at->first != entry.workgroup) {
        std::erase_if(at->second, [&](const Entry& old) { return old.piece_end() <= entry.begin; });
        for (const Entry& other : at->second) {
          if (const auto race = between(other, entry)) return race;
        }
      }
      at = at->second.empty() ? open.erase(at) : std::next(at);
    }
    return std::nullopt;
  }

  std::optional<GridRace> between(Entry a, Entry b) {
    u64 address = b.begin;
    const u64 end = std::min(a.piece_end(), b.piece_end());
    if (a.is_store() && b.is_store()) {
      const u8* own = b.piece_data();
      address +=
          std::mismatch(own, own + (end - address), a.piece_data() + (address - a.begin)).first -
          own;
    }
    if (address == end || is_flag(a, b) || is_flag(b, a)) return std::nullopt;
    if (!order_) order_.emplace(logs_, is_whole_);
    if (order_->directly(a, b) || order_->directly(b, a)) return std::nullopt;
    if (a.step().action == Action::read) std::swap(a, b);
    if (a.is_store() && b.step().action == Action::read) {
      while (address < end && reads_its_own(b, address)) ++address;
    }
    if (address == end || order_->eventually(a, b) || order_->eventually(b, a)) return std::nullopt;
    if (!Order::is_released(a) && b.step().action != Action::read && Order::is_released(b))
      std::swap(a, b);
    return GridRace{address, a.access(), b.access(), Order::is_released(a)};
  }

  // On GFX11 any store may be an atomic one, which sets a flag or opens a lock.
  bool is_flag(const Entry& store, const Entry& other) const {
    const Step& step = other.step();
    return target_.generation == Generation::gfx11 && store.is_store() && step.is_atomic &&
           (step.action == Action::read || step.site.instruction->op->has(kTwoValues) ||
            step.site.instruction->mnemonic.find("swap") != std::string_view::npos);
  }

  const Target& target_;
  const std::map<u64, AccessLog>& logs_;
  bool is_whole_;
  std::optional<Order> order_;
};

}  // namespace

void GridLog::add(u64 workgroup, std::optional<AccessLog> log) {
  if (!log || workgroup > first_dropped_) return void(is_whole_ = false);
  bytes_ += log->bytes();
  logs_.emplace(workgroup, std::move(*log));
  while (bytes_ > kMostBytes) {
    const auto last = logs_.extract(std::prev(logs_.end()));
    bytes_ -= last.mapped().bytes();
    first_dropped_ = last.key();
    is_whole_ = false;
  }
}

std::optional<GridRace> GridLog::find_race(const Target& target) const {
  const std::vector<Entry> entries = candidates(logs_);
  Search search(target, logs_, is_whole_);
  std::optional<GridRace> race;
  const auto run_end = [](const Entry& entry) { return entry.run->end(); };
  any_shared_stretch(entries, run_end, [&](std::span<const Entry> runs, u64 end) {
    return !are_apart(runs, end) &&
           any_shared_stretch(pieces_of(runs), &Entry::piece_end, [&](auto pieces, u64) {
             return (race = search.among(pieces)).has_value();
           });
  });
  return race;
}

}  // namespace emu
