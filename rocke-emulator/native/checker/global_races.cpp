// The rules for ordering two waves' accesses to one place in global memory.
#include "checker/global_races.h"

namespace emu {
namespace {

using enum LdsAccess::Action;

// A workgroup may stream through any amount of memory with no barrier. Past this, it starts afresh.
constexpr size_t kMostTouches = 1 << 20;

}  // namespace

GlobalShadow::GlobalShadow(const Target& target, std::span<const Clock> clocks)
    : target_(target), clocks_(clocks), ordered_(clocks.size()) {}

void GlobalShadow::clear() {
  std::ranges::fill(ordered_, Clock::Counts{});
  reads_.clear();
  writes_.clear();
  first_line_ = ~u64{0};
  last_line_ = writes_kept_ = 0;
}

void GlobalShadow::record(Site site, Queue queue, const GlobalAccess& access) {
  if (clocks_.size() == 1) return;
  if (reads_.size() + writes_.size() > kMostTouches) {
    if (const std::optional fault = overwritten_read()) throw *fault;
    reads_.clear();
    writes_.clear();
  }
  Touch touch{0, 0, clocks_[site.wave].issued[queue] + 1, site, queue, access.action};
  u8 data[kLineBytes];
  const auto flush = [&] {
    if (touch.bytes) access.action == LdsAccess::Action::read ? read(touch) : write(touch, data);
  };
  for (const u32 lane : SetBits{access.lanes}) {
    for (u32 done = 0; done < access.bytes;) {
      const u64 address = access.addresses[lane] + done;
      const u32 first = address % kLineBytes;
      const u32 count = std::min(access.bytes - done, kLineBytes - first);
      if (address / kLineBytes != touch.line) {
        flush();
        touch.line = address / kLineBytes;
        touch.bytes = 0;
      }
      touch.bytes |= low_bits(count) << first;
      if (access.action == LdsAccess::Action::write) {
        const auto* sent = reinterpret_cast<const u8*>(access.payload->lanes[lane]);
        std::memcpy(data + first, sent + done, count);
      }
      done += count;
    }
  }
  flush();
}

// Another wave's unordered store to some of these bytes. A read of what atomics update is none: a
// compare-and-swap loop starts with one.
const GlobalShadow::Touch* GlobalShadow::rival(const Touch& touch) const {
  for (auto [at, end] = writes_.equal_range(touch.line); at != end; ++at) {
    const Touch& other = at->second;
    if (other.site.wave == touch.site.wave || !(other.bytes & touch.bytes)) continue;
    if (other.action != update && !is_ordered(other)) return &other;
  }
  return nullptr;
}

inline void GlobalShadow::read(Touch touch) {
  if (may_be_written(touch.line)) {
    // A wave may read back a value that others are writing too.
    for (auto [at, end] = writes_.equal_range(touch.line); at != end; ++at) {
      const Touch& own = at->second;
      if (own.site.wave == touch.site.wave && own.action != update && !is_ordered(own))
        touch.bytes &= ~own.bytes;
    }
    if (const Touch* other = rival(touch)) throw race(*other, touch, "read after write");
  }
  reads_.push_back(touch);
}

void GlobalShadow::write(const Touch& touch, const u8* data) {
  const auto* memory = reinterpret_cast<const u8*>(touch.line * kLineBytes);
  Touch* spare = nullptr;
  for (auto [at, end] = writes_.equal_range(touch.line); at != end; ++at) {
    Touch& other = at->second;
    if (other.site.wave == touch.site.wave && other.action == touch.action)
      other.bytes &= ~touch.bytes;
    if (!other.bytes || is_ordered(other)) {
      spare = &other;
    } else if (other.site.wave != touch.site.wave) {
      // Atomics commute, and so do stores of one value. Bytes that were written can be read here.
      for (const u32 byte : SetBits{other.bytes & touch.bytes}) {
        if (other.action != touch.action || (touch.action != update && memory[byte] != data[byte]))
          throw race(other, touch, "write after write");
      }
    }
  }
  spare ? void(*spare = touch) : void(writes_.emplace(touch.line, touch));
  first_line_ = std::min(first_line_, touch.line);
  last_line_ = std::max(last_line_, touch.line);
}

std::optional<Fault> GlobalShadow::overwritten_read() const {
  for (const Touch& touch : reads_) {
    const Touch* other = may_be_written(touch.line) ? rival(touch) : nullptr;
    if (other) return race(touch, *other, "write after read");
  }
  return std::nullopt;
}

// By the memory model in LLVM's AMDGPUUsage. On CDNA a workgroup's vector accesses pass through one
// cache in order. Later chips may give its waves different ways to memory, so they must wait.
void GlobalShadow::pass_barrier() {
  for (size_t wave = 0; wave < clocks_.size(); ++wave) {
    ordered_[wave] = clocks_[wave].published;
    if (target_.is_gfx9()) ordered_[wave][kVectorQueue] = clocks_[wave].issued[kVectorQueue];
  }
  std::erase_if(reads_, [&](const Touch& touch) { return is_ordered(touch); });
  if (writes_.size() <= 2 * writes_kept_) return;
  std::erase_if(writes_, [&](const auto& entry) { return is_ordered(entry.second); });
  writes_kept_ = writes_.size();
}

Fault GlobalShadow::race(const Touch& earlier, const Touch& later, const char* hazard) const {
  const u64 address = later.line * kLineBytes + std::countr_zero(earlier.bytes & later.bytes);
  const bool needs_wait = earlier.number > clocks_[earlier.site.wave].completed[earlier.queue] &&
                          !(target_.is_gfx9() && earlier.queue == kVectorQueue);
  const std::string wait = concat("a ", counter_of(target_, earlier.queue), " wait and then ");
  return {FaultKind::global_race,
          concat("race, ", hazard, " at global address ", Hex{address}, ": wave ",
                 earlier.site.wave, " needs ", needs_wait ? wait : "",
                 "a barrier after its access, and before that of wave ", later.site.wave),
          earlier.site, later.site};
}

}  // namespace emu
