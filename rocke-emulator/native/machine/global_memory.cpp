// Bounds, atomics and replay for global memory.
#include "machine/global_memory.h"

#include <algorithm>

#include "base/fault.h"
#include "rocke_emulator.h"

namespace emu {
namespace {

// Returns the old value and the new one.
template <class T>
std::pair<u64, u64> update_atomically(void* where, AtomicUpdate function, u64 data, u64 second) {
  T* word = static_cast<T*>(where);
  T old = __atomic_load_n(word, __ATOMIC_RELAXED), updated;
  do {
    updated = function(old, data, second);
  } while (
      !__atomic_compare_exchange_n(word, &old, updated, true, __ATOMIC_SEQ_CST, __ATOMIC_RELAXED));
  return {old, updated};
}

}  // namespace

void RangeSet::add(Range range) {
  const auto first = std::ranges::lower_bound(ranges_, range.begin, {}, &Range::end);
  const auto last = std::ranges::upper_bound(ranges_, range.end, {}, &Range::begin);
  if (first != last)
    range = {std::min(range.begin, first->begin), std::max(range.end, last[-1].end)};
  ranges_.insert(ranges_.erase(first, last), range);
}

Range RangeSet::nearest(u64 address) const {
  if (ranges_.empty()) return {};
  const auto above = std::ranges::upper_bound(ranges_, address, {}, &Range::begin);
  if (above == ranges_.begin()) return *above;
  const Range below = above[-1];
  if (above == ranges_.end() || address < below.end) return below;
  return address - below.end <= above->begin - address ? below : *above;
}

Range GlobalPort::locate(u64 address, u32 size, bool writing) const {
  const Range range = (writing ? space_.writable : space_.readable).nearest(address);
  if (range.holds(address, size)) return range;
  const Range near = space_.readable.nearest(address);
  const std::string access =
      concat("a ", size, "-byte ", writing ? "write" : "read", " at ", Hex{address});
  if (near.holds(address, size)) {
    fail(FaultKind::global_out_of_bounds, access,
         " is to read-only memory, or between the elements of a strided array");
  }
  fail(FaultKind::global_out_of_bounds, access, " is outside every array: it is at offset ",
       i64(address - near.begin), " of the nearest, which has ", near.end - near.begin, " bytes");
}

void GlobalPort::read_scalar(u64 address, u32& to) {
  if (!last_read_.holds(address, 1)) last_read_ = space_.readable.nearest(address);
  if (last_read_.holds(address, 4) || !last_read_.holds(address, 1)) return read<4>(address, &to);
  to = 0;
  for (u64 i = 0; address + i < last_read_.end; ++i)
    read<1>(address + i, reinterpret_cast<u8*>(&to) + i);
}

u64 GlobalPort::update(u64 address, u32 size, AtomicUpdate function, u64 data, u64 second) {
  if (tape_ == Tape::replaying) return play({address, {data, second}}).received[0];
  void* where = writable(address, size);
  if (address % size) {
    fail(FaultKind::illegal_instruction, "a ", size, "-byte atomic at ", Hex{address},
         " is misaligned");
  }
  const auto [old, updated] = size == 4 ? update_atomically<u32>(where, function, data, second)
                                        : update_atomically<u64>(where, function, data, second);
  changes_ += old != updated;
  if (tape_ == Tape::recording) transfers_.push_back({address, {data, second}, {old, 0}});
  return old;
}

void GlobalPort::count(u64 address, u32 size, bool writing) const {
  for (rocke_emulator_traffic* range : space_.counted) {
    if (address < range->begin || address >= range->end) continue;
    __atomic_add_fetch(writing ? &range->writes : &range->reads, 1, __ATOMIC_RELAXED);
    __atomic_add_fetch(writing ? &range->bytes_written : &range->bytes_read, size,
                       __ATOMIC_RELAXED);
  }
}

void GlobalPort::read_taped(u64 address, u32 size, void* to) {
  Transfer transfer{address};
  if (tape_ == Tape::replaying) {
    transfer = play(transfer);
  } else {
    std::memcpy(transfer.received.data(), readable(address, size), size);
    transfers_.push_back(transfer);
  }
  std::memcpy(to, transfer.received.data(), size);
}

void GlobalPort::write_taped(u64 address, u32 size, const void* from) {
  Transfer transfer{address};
  std::memcpy(transfer.sent.data(), from, size);
  if (tape_ == Tape::replaying) {
    play(transfer);
  } else {
    overwrite(address, size, from);
    transfers_.push_back(transfer);
  }
}

GlobalPort::Transfer GlobalPort::play(const Transfer& attempt) {
  const size_t index = played_++;
  if (index >= transfers_.size()) return attempt;
  const Transfer& recorded = transfers_[index];
  differs_ |= recorded.address != attempt.address || recorded.sent != attempt.sent;
  return recorded;
}

void GlobalPort::record() {
  tape_ = Tape::recording;
  transfers_.clear();
}

void GlobalPort::replay() {
  tape_ = Tape::replaying;
  played_ = 0;
  differs_ = false;
}

bool GlobalPort::finish_replay() {
  tape_ = Tape::off;
  return !differs_ && played_ == transfers_.size();
}

}  // namespace emu
