// How a vector ALU instruction is defined: by a function of one lane's sources.
//
// run_valu applies all that instructions have in common (constants, DPP, SDWA, modifiers, EXEC)
// around a kernel, which only maps that function over the lanes. 16-bit operands are widened on the
// way in and narrowed on the way out, so one kernel serves the 32-bit, 16-bit and packed forms.
#pragma once

#include <utility>

#include "base/simd.h"
#include "machine/wave.h"
#include "semantics/table.h"

namespace emu {

// A lane function that needs more than its sources takes this first.
struct Context {
  u32 variant, op_sel, immediate;
  Mode mode;
  const Target* target;
  u32 lane;
};

// A result and a bit for the instruction's lane mask, such as a carry.
template <class T>
struct Flagged {
  T value;
  bool flag;
};

template <>
inline constexpr Type kTypeOf<bool> = Type::mask;

struct LaneData {
  const Row* sources[4][2];  // The low dwords, and the high ones. A mask gives 0 or 1.
  alignas(64) Row result[2];
  Row flags;
  Context context;
  u32 halves;  // Of 32 lanes each, to compute.
};

void run_valu(Wave& wave, const Instruction& in);
// Computes one lane, whatever EXEC is. A comparison sets SCC.
void run_valu_on_scalars(Wave& wave, const Instruction& in);

// For each lane, the lane that DPP reads; and the lanes for which there is one.
u64 dpp_sources(u32 control, Row& sources);

namespace detail {

template <class T>
T get(const Row* const (&source)[2], size_t lane) {
  if constexpr (std::is_same_v<T, bool>) {
    return (*source[0])[lane] != 0;
  } else if constexpr (sizeof(T) == 8) {
    return bit_cast<T>(join((*source[0])[lane], (*source[1])[lane]));
  } else {
    return bit_cast<T>((*source[0])[lane]);
  }
}

template <class T>
struct Output {
  static constexpr Type dst = kTypeOf<T>, flag = Type::none;
  static_assert(dst != Type::none, "a lane function returns 32 or 64 bits, or a bool");
  static void put(LaneData& data, size_t lane, T value) {
    if constexpr (sizeof(T) == 8) {
      data.result[0][lane] = bit_cast<u64>(value);
      data.result[1][lane] = bit_cast<u64>(value) >> 32;
    } else {
      data.result[0][lane] = bit_cast<u32>(value);
    }
  }
};

template <>
struct Output<bool> {
  static constexpr Type dst = Type::none, flag = Type::mask;
  static void put(LaneData& data, size_t lane, bool value) { data.flags[lane] = value; }
};

template <class T>
struct Output<Flagged<T>> {
  static constexpr Type dst = kTypeOf<T>, flag = Type::mask;
  static void put(LaneData& data, size_t lane, Flagged<T> result) {
    Output<T>::put(data, lane, result.value);
    data.flags[lane] = result.flag;
  }
};

template <auto Function, class Result, class Indices, class... Sources>
struct Mapped;

template <auto Function, class Result, size_t... Index, class... Sources>
struct Mapped<Function, Result, std::index_sequence<Index...>, Sources...> {
  static void kernel(LaneData& data) {
    Context context = data.context;
    const u32 lanes = 32 * data.halves;
    EMU_LANES_ARE_INDEPENDENT
    for (size_t lane = 0; lane < lanes; ++lane) {
      if constexpr (std::is_invocable_v<decltype(Function), Sources...>) {
        Output<Result>::put(data, lane, Function(get<Sources>(data.sources[Index], lane)...));
      } else {
        context.lane = lane;
        Output<Result>::put(data, lane,
                            Function(context, get<Sources>(data.sources[Index], lane)...));
      }
    }
  }

  static constexpr Semantics semantics{.run = run_valu,
                                       .dst = Output<Result>::dst,
                                       .flag = Output<Result>::flag,
                                       .src = {kTypeOf<Sources>...},
                                       .kernel = kernel};
};

template <auto Function, class Result, class... Sources>
Mapped<Function, Result, std::index_sequence_for<Sources...>, Sources...> map(
    Result (*)(Sources...));

template <auto Function, class Result, class... Sources>
Mapped<Function, Result, std::index_sequence_for<Sources...>, Sources...> map(
    Result (*)(Context, Sources...));

}  // namespace detail

// The instruction that applies a function to each lane. Operand types follow its signature.
template <auto Function>
const Semantics& valu() {
  return decltype(detail::map<Function>(+Function))::semantics;
}

// The same, for a function that is common and needs more than the host's baseline to be fast.
template <auto Function>
Semantics fast_valu() {
  Semantics op = valu<Function>();
  op.kernel = Vectorised<decltype(detail::map<Function>(+Function))::kernel>::best();
  return op;
}

// The same operation on other types, which widen to those of its kernel.
Semantics typed(Semantics op, Type dst, std::array<Type, 4> sources);
// Its form with 16-bit operands.
Semantics half(Semantics op);
// Its form that computes two results.
inline Semantics packed(const Semantics& op) { return op.with(kPacked); }

// Adds v_cmp and v_cmpx for every predicate.
void add_comparisons(Table& table, std::string_view type, const Semantics& op,
                     std::span<const char* const> predicates);

template <class T>
bool compare(Context context, T a, T b) {
  return satisfies(context.variant, a, b);
}

}  // namespace emu
