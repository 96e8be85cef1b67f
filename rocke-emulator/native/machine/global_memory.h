// Global memory. It is the host's own, and a kernel may touch only the ranges that it was given.
#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "isa/instruction.h"

struct rocke_emulator_traffic;

namespace emu {

struct Range {
  u64 begin = 0, end = 0;

  bool holds(u64 address, u64 size) const {
    return address >= begin && address < end && size <= end - address;
  }
};

// Sorted ranges, with those that touch merged.
class RangeSet {
 public:
  void add(Range range);
  // The range that holds the address, or else the nearest one; an empty range if there are none.
  Range nearest(u64 address) const;

 private:
  std::vector<Range> ranges_;
};

struct AddressSpace {
  RangeSet readable, writable;
  std::vector<std::shared_ptr<void>> allocations;  // Kept alive, should another thread free them.
  std::vector<rocke_emulator_traffic*> counted;

  void add(Range range, bool is_writable) {
    readable.add(range);
    if (is_writable) writable.add(range);
  }
};

// One workgroup's way to global memory.
//
// For the checker's twin, it can record an instruction's traffic and then replay it: the twin's
// loads get what the real ones got, and its stores are compared and not made.
class GlobalPort {
 public:
  explicit GlobalPort(const AddressSpace& space) : space_(space) {}

  template <u32 Size>
  void read(u64 address, void* to) {
    if (tape_ != Tape::off) [[unlikely]]
      return read_taped(address, Size, to);
    std::memcpy(to, readable(address, Size), Size);
  }

  template <u32 Size>
  void write(u64 address, const void* from) {
    if (tape_ != Tape::off) [[unlikely]]
      return write_taped(address, Size, from);
    overwrite(address, Size, from);
  }

  // The compiler widens a scalar load of an array's last bytes to their aligned dword, which on the
  // hardware cannot fault. So only the first byte must be in range, and the others may read as
  // zero.
  void read_scalar(u64 address, u32& to);

  // Returns the old value.
  u64 update(u64 address, u32 size, AtomicUpdate function, u64 data, u64 second);

  // Adds an access to the traffic of each counted range that it starts in.
  bool counts_traffic() const { return !space_.counted.empty() && tape_ != Tape::replaying; }
  void count(u64 address, u32 size, bool writing) const;

  // Grows whenever this port changes memory.
  u64 changes() const { return changes_; }

  // The last address touched since the previous call; 0 if there is none.
  u64 take_last_address() { return std::exchange(last_address_, 0); }

  void record();
  void replay();
  // Ends a replay, and says whether it did all that was recorded and nothing else.
  bool finish_replay();

 private:
  enum class Tape { off, recording, replaying };

  struct Transfer {
    u64 address = 0;
    std::array<u64, 2> sent = {}, received = {};
  };

  const void* readable(u64 address, u32 size) {
    if (!last_read_.holds(address, size)) [[unlikely]]
      last_read_ = locate(address, size, false);
    last_address_ = address;
    return reinterpret_cast<const void*>(address);
  }

  void* writable(u64 address, u32 size) {
    if (!last_written_.holds(address, size)) [[unlikely]]
      last_written_ = locate(address, size, true);
    last_address_ = address;
    return reinterpret_cast<void*>(address);
  }

  void overwrite(u64 address, u32 size, const void* from) {
    void* to = writable(address, size);
    changes_ += std::memcmp(to, from, size) != 0;
    std::memcpy(to, from, size);
  }

  Range locate(u64 address, u32 size, bool writing) const;
  void read_taped(u64 address, u32 size, void* to);
  void write_taped(u64 address, u32 size, const void* from);
  Transfer play(const Transfer& attempt);

  const AddressSpace& space_;
  Range last_read_, last_written_;
  u64 changes_ = 0, last_address_ = 0;
  Tape tape_ = Tape::off;
  std::vector<Transfer> transfers_;
  size_t played_ = 0;
  bool differs_ = false;
};

}  // namespace emu
