// What all vector ALU instructions share: fetching sources and writing results (section 6.2).
#include "semantics/valu.h"

#include <algorithm>

#include "base/fault.h"
#include "base/floats.h"
#include "checker/checker.h"

namespace emu {
namespace {

using Pair = Row[2];

// Loops over a mask's bits vectorise with this, where the host cannot shift each lane differently.
constexpr auto kLaneBits = [] {
  std::array<u32, 32> bits{};
  for (u32 lane = 0; lane < 32; ++lane) bits[lane] = 1u << lane;
  return bits;
}();

template <class Function>
void transform(Row& row, Function function) {
  for (u32& value : row) value = function(value);
}

template <class Function>
void transform_floats(Row& row, Function function) {
  for (u32& value : row) value = bit_cast<u32>(float(function(bit_cast<float>(value))));
}

constexpr u32 shift_of(Part part) {
  return part < Part::low ? 8 * u32(part) : part == Part::high ? 16 : 0;
}
constexpr u32 width_of(Part part) { return part < Part::low ? 8 : part == Part::whole ? 32 : 16; }

void extract(Row& row, u32 shift, u32 width, bool is_signed) {
  const u32 up = 32 - shift - width, down = 32 - width;
  if (is_signed) return transform(row, [=](u32 value) { return i32(value << up) >> down; });
  transform(row, [=](u32 value) { return value << up >> down; });
}

// Turns the bits of a register into the 32-bit value that the kernel takes.
void widen(Row& row, const Operand& source, bool flush) {
  if (has_two_halves(source.type) && source.part != Part::whole &&
      source.second_part != Part::whole) {
    const u32 low = shift_of(source.part), high = shift_of(source.second_part);
    return transform(row, [=](u32 bits) { return (bits >> low & 0xffff) | bits >> high << 16; });
  }
  if (source.part != Part::whole)
    extract(row, shift_of(source.part), width_of(source.part), source.sext);
  switch (source.type) {
    case Type::uint16: return extract(row, 0, 16, false);
    case Type::int16: return extract(row, 0, 16, true);
    case Type::float16:
      return transform(row, [](u32 bits) { return bit_cast<u32>(from_f16(bits)); });
    case Type::bfloat16: return transform(row, [](u32 bits) { return bits << 16; });
    case Type::float32:
      if (flush) transform_floats(row, flush_subnormal);
      return;
    default: return;
  }
}

void apply_sign_modifiers(Row& row, const Operand& source) {
  // A 16-bit move or select takes the modifiers of a float.
  const u32 sign = source.type == Type::uint16 ? 15 : 31;
  const u32 flip = has_two_halves(source.type) ? source.neg << 15 | u32{source.second_neg} << 31
                                               : u32{source.neg} << sign;
  const u32 keep = ~(u32{source.abs} << sign);
  if (flip || source.abs) transform(row, [=](u32 value) { return (value & keep) ^ flip; });
}

class Execution {
 public:
  Execution(Wave& wave, const Instruction& in)
      : wave_(wave), in_(in), op_(*in.op), lanes_(wave.exec()) {
    data_.context = {op_.variant, in.op_sel, u32(in.immediate), wave.mode, wave.env->target, 0};
    data_.halves = wave.lanes() / 32;
  }

  void run() {
    if (op_.has(kPacked)) return run_packed();
    for (u32 i = 0; i < 4 && in_.src[i].present(); ++i) fetch(i, in_.src[i]);
    compute();
    if (in_.flag.present()) write_flags();
    if (!in_.dst.present()) return;
    if (in_.dst.part != Part::whole) place(data_.result[0]);
    for (u32 i = 0; i < in_.dst.dwords; ++i)
      wave_.set_row(in_.dst.reg + i, data_.result[i], lanes_);
  }

  void run_on_scalars() {
    for (u32 i = 0; i < 3 && in_.src[i].present(); ++i) fetch(i, in_.src[i]);
    compute();
    if (in_.dst.present()) return wave_.set_uniform(in_.dst, data_.result[0][0]);
    wave_.scc = data_.flags[0];
  }

 private:
  void run_packed() {
    Row first;
    for (const bool second : {false, true}) {
      for (u32 i = 0; i < 3 && in_.src[i].present(); ++i) fetch(i, one_half(in_.src[i], second));
      compute();
      if (!second) first = data_.result[0];
    }
    if (in_.dst.dwords == 2) {
      wave_.set_row(in_.dst.reg + 1, data_.result[0], lanes_);
    } else {
      for (u32 lane = 0; lane < kLanes; ++lane)
        first[lane] = u16(first[lane]) | data_.result[0][lane] << 16;
    }
    wave_.set_row(in_.dst.reg, first, lanes_);
  }

  // The halves of a packed 32-bit operand are its two registers.
  static Operand one_half(Operand source, bool second) {
    if (second) source.part = source.second_part, source.neg = source.second_neg;
    if (is_16_bit(source.type)) return source;
    if (source.part == Part::high) source.reg += source.is_register(), source.value >>= 32;
    source.part = Part::whole;
    source.dwords = 1;
    return source;
  }

  void fetch(u32 index, const Operand& source) {
    const bool flush = source.type == Type::float32 && wave_.mode.flushes_f32_inputs();
    const bool shuffled = index == 0 && in_.dpp.enabled;
    const bool modified = source.part != Part::whole || is_16_bit(source.type) || source.neg ||
                          source.abs || source.second_neg || flush || shuffled;
    Pair& copy = copies_[index];
    const u64 uniform = source.is_vector() ? 0 : wave_.uniform(source);
    if (source.type == Type::mask) {
      for (u32 half = 0; half < data_.halves; ++half) {
        const u32 bits = uniform >> 32 * half;
        u32* const to = &copy[0][32 * half];
        for (u32 lane = 0; lane < 32; ++lane) to[lane] = (bits & kLaneBits[lane]) != 0;
      }
      data_.sources[index][0] = &copy[0];
      return;
    }
    for (u32 i = 0; i < source.dwords; ++i) {
      data_.sources[index][i] = &copy[i];
      if (!source.is_vector()) {
        copy[i].fill(uniform >> 32 * i);
      } else if (modified) {
        copy[i] = wave_.row(source.reg + i);
      } else {
        data_.sources[index][i] = &wave_.row(source.reg + i);
      }
    }
    if (!modified) return;
    if (shuffled) shuffle(copy, source.dwords);
    widen(copy[0], source, flush);
    apply_sign_modifiers(copy[source.dwords - 1], source);
  }

  // A lane whose source is missing or inactive reads zero, or else is not written (section 13.3.9).
  void shuffle(Pair& rows, u32 dwords) {
    Row from;
    u64 valid = dpp_sources(in_.dpp.control, from), enabled = 0, read = 0;
    const u64 readable = in_.dpp.reads_inactive ? kAllLanes : wave_.exec();
    for (u32 lane = 0; lane < kLanes; ++lane) {
      enabled |= u64{bit(in_.dpp.row_mask, lane / 16) && bit(in_.dpp.bank_mask, lane / 4 % 4)}
                 << lane;
      read |= u64{bit(valid & enabled & lanes_, lane)} << from[lane];
      if (!bit(readable, from[lane])) valid &= ~(u64{1} << lane);
    }
    if (!in_.dpp.reads_inactive) observe_lanes(wave_, read);
    for (u32 i = 0; i < dwords; ++i) {
      const Row before = rows[i];
      for (u32 lane = 0; lane < kLanes; ++lane)
        rows[i][lane] = bit(valid, lane) ? before[from[lane]] : 0;
    }
    lanes_ &= in_.dpp.zero_fill ? enabled : enabled & valid;
  }

  // Runs the kernel, and leaves its result modified and narrowed.
  void compute() {
    (in_.clamp && op_.saturating ? op_.saturating : op_.kernel)(data_);
    Row& result = data_.result[0];
    // The modifiers go over the whole row, so give them defined values.
    if (data_.halves == 1) std::fill(result.begin() + 32, result.end(), 0);
    const auto saturate = [&](i32 low, i32 high) {
      if (in_.clamp)
        transform(result, [=](u32 value) { return std::clamp(i32(value), low, high); });
    };
    switch (op_.dst) {
      case Type::none: return;
      case Type::uint16: return saturate(0, 0xffff);
      case Type::int16: return saturate(-0x8000, 0x7fff);
      case Type::float32: return finish_f32(result);
      case Type::float16: return finish_f16(result);
      case Type::bfloat16: return finish_bf16(result);
      case Type::float64: return finish_f64();
      default:
        if (in_.clamp && !op_.saturating) {
          fail(FaultKind::unsupported_instruction, "the emulator cannot clamp ", in_.mnemonic);
        }
    }
  }

  template <class T>
  T clamp_to_unit(T value) const {
    if (value != value) return wave_.mode.clamps_nan_to_zero() ? 0 : value;
    return value > 0 ? std::min<T>(value, 1) : 0;
  }

  // Section 6.2.2: the output modifier is ignored in IEEE mode, and where subnormals are kept.
  // GFX12 has no IEEE mode, and there the modifier itself flushes them.
  void finish_f32(Row& result) const {
    if (wave_.mode.flushes_f32_results() ||
        (in_.omod && wave_.env->target->since(Generation::gfx12))) {
      constexpr float kScales[] = {1, 2, 4, 0.5};
      const float scale = kScales[wave_.mode.ieee() ? 0 : in_.omod];
      transform_floats(result, [=](float value) { return flush_subnormal(value * scale); });
    }
    if (in_.clamp) transform_floats(result, [&](float value) { return clamp_to_unit(value); });
  }

  void finish_f16(Row& result) const {
    if (in_.clamp) transform_floats(result, [&](float value) { return clamp_to_unit(value); });
    if (wave_.mode.saturates_overflow()) {
      transform_floats(
          result, [](float x) { return std::isinf(x) ? x : std::clamp(x, -65504.f, 65504.f); });
    }
    transform(result, [](u32 bits) { return to_f16(bit_cast<float>(bits)); });
  }

  void finish_bf16(Row& result) const {
    if (in_.clamp) transform_floats(result, [&](float value) { return clamp_to_unit(value); });
    const float largest = wave_.mode.saturates_overflow() ? from_bf16(0x7f7f) : INFINITY;
    transform(result, [=](u32 bits) {
      const float x = bit_cast<float>(bits);
      return to_bf16(std::isinf(x) ? x : std::clamp(x, -largest, largest));
    });
  }

  void finish_f64() {
    for (u32 lane = 0; in_.clamp && lane < 32 * data_.halves; ++lane) {
      const double value = bit_cast<double>(join(data_.result[0][lane], data_.result[1][lane]));
      detail::Output<double>::put(data_, lane, clamp_to_unit(value));
    }
  }

  void place(Row& result) const {
    const u32 shift = shift_of(in_.dst.part), width = width_of(in_.dst.part);
    extract(result, 0, width, in_.rest == Rest::sign_extend);
    const u32 keep = in_.rest == Rest::preserve ? ~(low_bits(width) << shift) : 0;
    const Row& old = wave_.row(in_.dst.reg);
    for (u32 lane = 0; lane < kLanes; ++lane)
      result[lane] = result[lane] << shift | (old[lane] & keep);
  }

  void write_flags() {
    u64 mask = 0;
    for (u32 half = 0; half < data_.halves; ++half) {
      const u32* const flags = &data_.flags[32 * half];
      u32 bits = 0;
      for (u32 lane = 0; lane < 32; ++lane) bits |= -flags[lane] & kLaneBits[lane];
      mask |= u64{bits} << 32 * half;
    }
    wave_.set_uniform(in_.flag, mask & lanes_);
    if (op_.has(kWritesExec)) wave_.set_uniform({reg::exec, in_.flag.dwords}, mask & lanes_);
  }

  Wave& wave_;
  const Instruction& in_;
  const Semantics& op_;
  u64 lanes_;
  LaneData data_;
  alignas(64) Pair copies_[4];
};

// Section 6.6: M0 offsets the vector registers of the chosen operands.
Instruction apply_index(Instruction in, u32 m0) {
  Operand* operands[] = {&in.src[0], &in.src[1], &in.src[2], &in.dst};
  for (const u32 i : SetBits{field(m0, 15, 12)}) {
    Operand& operand = *operands[i];
    if (!operand.is_vector()) continue;
    if (operand.reg % 256 + field(m0, 7, 0) + operand.dwords > 256) {
      fail(FaultKind::illegal_instruction, "the register index ", field(m0, 7, 0),
           " is out of range");
    }
    operand.reg += field(m0, 7, 0);
  }
  return in;
}

Type narrowed(Type type) {
  switch (type) {
    case Type::uint32: return Type::uint16;
    case Type::int32: return Type::int16;
    case Type::float32: return Type::float16;
    default: return type;
  }
}

}  // namespace

void run_valu(Wave& wave, const Instruction& in) {
  if (wave.mode.indexes_vgprs()) [[unlikely]] {
    return Execution(wave, apply_index(in, wave.scalars[reg::m0])).run();
  }
  Execution(wave, in).run();
}

void run_valu_on_scalars(Wave& wave, const Instruction& in) {
  Execution(wave, in).run_on_scalars();
}

// Both operations read their sources before either writes.
void run_dual(Wave& wave, const Instruction& in) {
  Row* const result = &wave.row(in.dst.reg);
  Row other[2];
  std::copy_n(result, in.dst.dwords, other);
  in.op->run(wave, in);
  std::swap_ranges(result, result + in.dst.dwords, other);
  in.dual->run(wave, *in.dual);
  std::copy_n(other, in.dst.dwords, result);
}

Semantics typed(Semantics op, Type dst, std::array<Type, 4> sources) {
  op.dst = dst;
  op.src = sources;
  return op;
}

Semantics half(Semantics op) {
  op.dst = narrowed(op.dst);
  for (Type& type : op.src) type = narrowed(type);
  op.saturating = nullptr;  // The 32-bit result is exact, and is saturated as it is narrowed.
  return op;
}

void add_comparisons(Table& table, std::string_view type, const Semantics& op,
                     std::span<const char* const> predicates) {
  for (u32 i = 0; i < predicates.size(); ++i) {
    table.add(concat("v_cmp_", predicates[i], "_", type), op.as_variant(i));
    table.add(concat("v_cmpx_", predicates[i], "_", type), op.as_variant(i).with(kWritesExec));
  }
}

}  // namespace emu
