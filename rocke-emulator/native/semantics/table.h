// The meaning of every mnemonic that the emulator can run.
#pragma once

#include <span>
#include <string>

#include "isa/instruction.h"

namespace emu {

// Null if the mnemonic is not implemented.
const Semantics* find_semantics(const std::string& mnemonic);

// Runs an instruction together with its `dual`.
void run_dual(Wave& wave, const Instruction& in);

// Each file of this folder adds one family of instructions.
class Table {
 public:
  virtual void add(std::string_view mnemonic, const Semantics& semantics) = 0;
  // Of a mnemonic that has been added.
  virtual const Semantics& at(const std::string& mnemonic) const = 0;

 protected:
  ~Table() = default;
};

void add_scalar(Table& table);
void add_control(Table& table);
void add_valu_integer(Table& table);
void add_valu_float(Table& table);
void add_valu_convert(Table& table);
void add_valu_gfx11(Table& table);
void add_cross_lane(Table& table);
void add_matrix(Table& table);
void add_wmma(Table& table);
void add_lds(Table& table);
void add_scalar_memory(Table& table);
void add_memory(Table& table);

// A predicate's index is the set of outcomes that satisfy it: less 1, equal 2, greater 4,
// unordered 8.
inline constexpr const char* kIntegerPredicates[] = {"f", "lt", "eq", "le", "gt", "ne", "ge", "t"};
inline constexpr const char* kFloatPredicates[] = {"f",   "lt",  "eq",  "le",  "gt",  "lg",
                                                   "ge",  "o",   "u",   "nge", "nlg", "ngt",
                                                   "nle", "neq", "nlt", "tru"};

template <class T>
constexpr bool satisfies(u32 predicate, T a, T b) {
  return predicate & (a < b ? 1 : a == b ? 2 : a > b ? 4 : 8);
}

// The operand type that a C++ type stands for.
template <class T>
inline constexpr Type kTypeOf = Type::none;
template <>
inline constexpr Type kTypeOf<u32> = Type::uint32;
template <>
inline constexpr Type kTypeOf<i32> = Type::int32;
template <>
inline constexpr Type kTypeOf<float> = Type::float32;
template <>
inline constexpr Type kTypeOf<u64> = Type::uint64;
template <>
inline constexpr Type kTypeOf<i64> = Type::int64;
template <>
inline constexpr Type kTypeOf<double> = Type::float64;

}  // namespace emu
