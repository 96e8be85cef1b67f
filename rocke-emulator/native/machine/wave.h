// The architectural state of one wave, and what it shares with its workgroup.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "base/fault.h"
#include "base/target.h"
#include "isa/instruction.h"

namespace emu {

class Checker;
class CodeObject;
class GlobalPort;

// A wave32 is a wave whose upper half is never active.
inline constexpr u32 kLanes = 64;
inline constexpr u64 kAllLanes = ~u64{0}, kLowLanes = ~u32{0};

// What memory holds before it is written: NaN in every IEEE format, and -1.
inline constexpr u8 kPoison = 0xff;

// One register, across the lanes.
using Row = std::array<u32, kLanes>;

struct Counters {
  u64 workgroups = 0, waves = 0;
  std::array<u64, size_t(Kind::count)> instructions = {};
  u64 global_bytes_read = 0, global_bytes_written = 0;
  u64 lds_bytes_read = 0, lds_bytes_written = 0, lds_bank_conflicts = 0;

  Counters& operator+=(const Counters& other) {
    workgroups += other.workgroups;
    waves += other.waves;
    for (size_t i = 0; i < instructions.size(); ++i) instructions[i] += other.instructions[i];
    global_bytes_read += other.global_bytes_read;
    global_bytes_written += other.global_bytes_written;
    lds_bytes_read += other.lds_bytes_read;
    lds_bytes_written += other.lds_bytes_written;
    lds_bank_conflicts += other.lds_bank_conflicts;
    return *this;
  }
};

struct Environment {
  const Target* target;
  const CodeObject* object;
  std::span<u8> lds;
  GlobalPort* global;
  Counters* counters;
  Checker* checker;  // Null unless checking.
  u32 waves;
};

// Room for any target's vector registers. Few kernels touch all 256 KiB, so it starts undefined,
// and a copy takes only those that the target has.
struct VectorFile {
  alignas(64) std::array<Row, reg::end - reg::v0> rows;
  u32 count = 0;

  VectorFile() {}
  VectorFile(const VectorFile& other) : count(other.count) {
    std::copy_n(other.rows.begin(), count, rows.begin());
  }
};

// The MODE register (section 3.5).
struct Mode {
  u32 bits = 0;

  bool rounds_to_nearest() const { return field(bits, 3, 0) == 0; }
  bool flushes_f32_inputs() const { return !bit(bits, 4); }
  bool flushes_f32_results() const { return !bit(bits, 5); }
  bool clamps_nan_to_zero() const { return bit(bits, 8); }
  bool ieee() const { return bit(bits, 9); }
  bool saturates_overflow() const { return bit(bits, 23); }  // FP16_OVFL
  bool indexes_vgprs() const { return bit(bits, 27); }
};

struct Wave {
  enum class State { running, at_barrier, ended };

  Wave() {}  // Leaves the vector registers alone.

  VectorFile vectors;
  std::array<u32, reg::scalar_count> scalars = {};
  u64 all_lanes = kAllLanes;
  bool scc = false;
  bool has_signalled = false;  // A split barrier, which it has not yet passed.
  Mode mode;
  State state = State::running;
  const Instruction* next = nullptr;
  u32 index = 0;            // In the workgroup.
  std::vector<u8> scratch;  // Each lane's private memory in turn.
  const Environment* env = nullptr;

  Row& row(u32 number) { return vectors.rows[number - reg::v0]; }
  const Row& row(u32 number) const { return vectors.rows[number - reg::v0]; }

  u64 pair(u32 number) const { return load<u64>(&scalars[number]); }
  void set_pair(u32 number, u64 value) { store(&scalars[number], value); }
  u64 exec() const { return pair(reg::exec) & all_lanes; }
  u32 lanes() const { return all_lanes == kAllLanes ? kLanes : 32; }
  // The lane that an index names.
  u32 wrap(u32 index) const { return index & (lanes() - 1); }

  // For an instruction that is defined only if every lane is active, or none. Says which.
  bool has_all_or_no_lanes(const char* instruction) const {
    if (exec() == all_lanes || exec() == 0) return exec() != 0;
    fail(FaultKind::illegal_instruction, instruction, " needs every lane active, but EXEC is ",
         Hex{exec()});
  }

  // The value of an operand that is the same in every lane; 0 if the operand is absent.
  u64 uniform(const Operand& operand) const {
    if (operand.reg < reg::scalar_count) {
      return operand.dwords >= 2 ? pair(operand.reg) : scalars[operand.reg];
    }
    switch (operand.reg) {
      case reg::vccz: return pair(reg::vcc) == 0;
      case reg::execz: return exec() == 0;
      case reg::scc: return scc;
      default: return operand.value;
    }
  }

  u32 lane_value(const Operand& operand, u32 lane) const {
    return operand.is_vector() ? row(operand.reg)[lane] : u32(uniform(operand));
  }

  void set_uniform(const Operand& operand, u64 value) {
    if (operand.dwords == 2) return set_pair(operand.reg, value);
    scalars[operand.reg] = value;
  }

  void set_row(u32 number, const Row& values, u64 lanes) {
    Row& destination = row(number);
    if (lanes == kAllLanes) {
      destination = values;
    } else if (lanes == kLowLanes) {
      std::memcpy(&destination, &values, sizeof values / 2);
    } else {
      for (const u32 lane : SetBits{lanes}) destination[lane] = values[lane];
    }
  }
};

}  // namespace emu
