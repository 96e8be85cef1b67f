// The one exception that the emulator throws, and the text that goes into it.
#pragma once

#include <charconv>
#include <concepts>
#include <string>
#include <string_view>

#include "base/bits.h"

namespace emu {

struct Instruction;

enum class FaultKind {
  invalid_code_object,
  wrong_target,
  invalid_argument,
  invalid_handle,
  no_such_device,
  not_registered,
  no_such_kernel,
  out_of_memory,
  illegal_instruction,
  unsupported_instruction,
  trap,
  global_out_of_bounds,
  lds_out_of_bounds,
  scratch_out_of_bounds,
  missing_wait,
  missing_wait_states,
  hardware_bug,
  lds_race,
  global_race,
  divergence,
  uninitialised_lds,
  deadlock,
  instruction_limit,
  interrupted,
  internal_error,
};

// An instruction as one wave executed it.
struct Site {
  u32 wave = 0;
  const Instruction* instruction = nullptr;
};

struct Fault {
  FaultKind kind;
  std::string message;
  Site earlier = {};  // The other party to a hazard.
  Site culprit = {};  // By default, the instruction being executed.
};

struct Hex {
  u64 value;
};

inline void append(std::string& text, std::string_view part) { text += part; }

void append(std::string& text, std::integral auto number) { text += std::to_string(number); }

inline void append(std::string& text, Hex number) {
  char digits[16];
  text += "0x";
  text.append(digits, std::to_chars(digits, digits + sizeof digits, number.value, 16).ptr);
}

template <class... Parts>
[[gnu::cold, gnu::noinline]] std::string concat(const Parts&... parts) {
  std::string text;
  (append(text, parts), ...);
  return text;
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(FaultKind kind, const Parts&... parts) {
  throw Fault{kind, concat(parts...)};
}

}  // namespace emu
