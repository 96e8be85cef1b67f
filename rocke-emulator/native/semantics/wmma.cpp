// The dense matrix instructions of wave32 (section 7.9 of the RDNA3.5 ISA, and 7.12 of RDNA4's and
// CDNA5's).
//
// Lanes i and i + 16 hold row i of A, or column i of B. On GFX11 each holds all of it, and later
// they take runs of k in turn. A and B always have the same runs, unless their formats differ in
// width, so only f8f6f4 needs to know how long one is. As for MFMA, the products are summed in f32,
// and then added to C.
#include "semantics/wmma.h"

#include <algorithm>

#include "base/fault.h"
#include "base/floats.h"
#include "base/simd.h"
#include "machine/wave.h"
#include "semantics/table.h"

namespace emu {
namespace {

using enum WmmaElement;

constexpr u32 kSize = 16, kWave = 32, kMaxDepth = 128;
constexpr Type kF32 = Type::float32, kF16 = Type::float16, kBf16 = Type::bfloat16;
constexpr Type kI32 = Type::int32;

constexpr WmmaShape kShapes[] = {
    {16, f16, f16, kF32, kF32},        {16, f16, f16, kF16, kF16},
    {16, bf16, bf16, kF32, kF32},      {16, bf16, bf16, kBf16, kBf16},
    {32, f16, f16, kF32, kF32},        {32, f16, f16, kF16, kF16},
    {32, bf16, bf16, kF32, kF32},      {32, bf16, bf16, kBf16, kBf16},
    {32, bf16, bf16, kF32, kBf16},     {4, f32, f32, kF32, kF32},
    {16, iu8, iu8, kI32, kI32},        {64, iu8, iu8, kI32, kI32},
    {16, iu4, iu4, kI32, kI32},        {32, iu4, iu4, kI32, kI32},
    {128, f8f6f4, f8f6f4, kF32, kF32},
};

// Every pair of fp8 and bf8, at each depth, with f32 and f16 sums.
constexpr auto kByteShapes = [] {
  std::array<WmmaShape, 24> shapes{};
  for (u32 i = 0; i < shapes.size(); ++i) {
    const Type sum = i & 4 ? kF16 : kF32;
    shapes[i] = {i < 8 ? 16u : 64 * (i / 8), i & 1 ? bf8 : fp8, i & 2 ? bf8 : fp8, sum, sum};
  }
  return shapes;
}();

constexpr const char* kElementNames[] = {"f16", "bf16", "f32", "iu8",
                                         "iu4", "fp8",  "bf8", "f8f6f4"};
constexpr u32 kElementBits[] = {16, 16, 32, 8, 4, 8, 8};
constexpr const Minifloat* kChosenFormats[] = {&kE4M3, &kE5M2, &kE2M3, &kE3M2, &kE2M1};

const Minifloat& chosen_format(const Instruction& in, u32 input) {
  return *kChosenFormats[input == 0 ? in.cbsz : in.blgp];
}

bool is_replicated(const Target& target) { return target.generation == Generation::gfx11; }

// A by k and row, or B by k and column; or the products, by row and column.
template <u32 Rows>
struct alignas(64) Matrix {
  float at[Rows * kSize];
};
using Input = Matrix<kMaxDepth>;

// `Lanes` of each register hold distinct values.
template <u32 Bits, u32 Lanes, class Convert>
void unpack_with(const Row* rows, u32 depth, Input& out, Convert convert) {
  for (u32 item = 0; item < depth * kSize / Lanes; ++item) {
    const Row& row = rows[item * Bits / 32];
    const u32 shift = item * Bits % 32;
    float* to = &out.at[item * Lanes];
    EMU_LANES_ARE_INDEPENDENT
    for (u32 lane = 0; lane < Lanes; ++lane) to[lane] = convert(row[lane] >> shift);
  }
}

// Section 7.12.6 of the CDNA5 ISA: a run is 16 k of an 8-bit format, or 32 of a narrower one.
void unpack_scaled(const Wave& wave, const Instruction& in, u32 input, Input& out) {
  const Minifloat& format = chosen_format(in, input);
  const Row* rows = &wave.row(in.src[input].reg);
  const Operand& scales = in.src[3 + input];
  const u32 width = format.width(), run = width == 8 ? 16 : 32;
  const auto scale_of = [&](u32 row, u32 k) {
    if (!scales.is_vector()) return scales.present() ? from_e8m0(u8(wave.uniform(scales))) : 1;
    const u32 block = k * scales.dwords / 32, lane = row + kSize * bit(in.immediate, input);
    return from_e8m0(u8(wave.row(scales.reg + block / 4)[lane] >> 8 * (block % 4)));
  };
  for (u32 row = 0; row < kSize; ++row) {
    for (u32 first = 0; first < kMaxDepth; first += 16) {
      const float scale = scale_of(row, first);
      for (u32 k = first; k < first + 16; ++k) {
        const u32 lane = row + kSize * (k / run % 2), at = width * (k / run / 2 * run + k % run);
        const u64 window = join(rows[at / 32][lane], rows[(at + width - 1) / 32][lane]);
        out.at[k * kSize + row] = scale * format.decode(window >> at % 32 & low_bits(width));
      }
    }
  }
}

template <u32 Lanes>
void unpack(const Wave& wave, const Instruction& in, u32 input, Input& out) {
  const WmmaShape& shape = *in.op->wmma;
  const Operand& source = in.src[input];
  const Row* rows = &wave.row(source.reg);
  const u32 depth = shape.depth;
  switch (const WmmaElement element = input == 0 ? shape.a : shape.b) {
    case f16: unpack_with<16, Lanes>(rows, depth, out, [](u32 x) { return from_f16(x); }); break;
    case bf16: unpack_with<16, Lanes>(rows, depth, out, [](u32 x) { return from_bf16(x); }); break;
    case f32:
      return unpack_with<32, Lanes>(rows, depth, out, [](u32 x) { return bit_cast<float>(x); });
    // Every sum of these is below 2^24, and so is exact.
    case iu8:
      return unpack_with<8, Lanes>(rows, depth, out, [sign = source.neg << 7](u32 x) {
        return float((i32(x & 0xff) ^ sign) - sign);
      });
    case iu4:
      return unpack_with<4, Lanes>(rows, depth, out, [sign = source.neg << 3](u32 x) {
        return float((i32(x & 0xf) ^ sign) - sign);
      });
    case f8f6f4: return unpack_scaled(wave, in, input, out);
    default: {
      const Minifloat& format = element == fp8 ? kE4M3 : kE5M2;
      return unpack_with<8, Lanes>(rows, depth, out, [&](u32 x) { return format.decode(x); });
    }
  }
  // NEG applies to the low half of each register, and NEG_HI to the high one.
  for (u32 i = 0; (source.neg || source.second_neg) && i < depth * kSize; ++i) {
    if (i / Lanes % 2 ? source.second_neg : source.neg) out.at[i] = -out.at[i];
  }
}

void require_replicated(const Wave& wave, const Operand& source, const char* name) {
  for (u32 number = source.reg; number < u32(source.reg + source.dwords); ++number) {
    const Row& row = wave.row(number);
    if (std::memcmp(&row[0], &row[kSize], kSize * sizeof row[0]) == 0) continue;
    const u32 lane = std::mismatch(&row[0], &row[kSize], &row[kSize]).first - &row[0];
    fail(FaultKind::illegal_instruction, "both halves of the wave must hold the same ", name,
         ", but ", register_name(*wave.env->target, number), " is ", Hex{row[lane]}, " in lane ",
         lane, " and ", Hex{row[lane + kSize]}, " in lane ", lane + kSize);
  }
}

// Leaves the products as D has them: GFX11 gives the even rows to the low half of the wave, and
// later generations the first eight.
template <u32 Width>
void multiply(u32 depth, bool interleaved, const Input& a, const Input& b, Matrix<kSize>& d) {
  typedef float Vector __attribute__((vector_size(4 * Width), may_alias));
  constexpr u32 kVectors = kSize / Width;
  for (u32 i = 0; i < kSize; i += 4) {
    Vector sums[4 * kVectors] = {};
    for (u32 k = 0; k < depth; ++k) {
      const float* column = &a.at[k * kSize + i];
      const Vector* row = reinterpret_cast<const Vector*>(&b.at[k * kSize]);
#pragma GCC unroll 16
      for (u32 n = 0; n < 4 * kVectors; ++n) sums[n] += column[n / kVectors] * row[n % kVectors];
    }
#pragma GCC unroll 16
    for (u32 n = 0; n < 4 * kVectors; ++n) {
      const u32 row = i + n / kVectors, place = interleaved ? row : row % 8 * 2 + row / 8;
      reinterpret_cast<Vector*>(&d.at[place * kSize])[n % kVectors] = sums[n];
    }
  }
}

// A lane's 8 sums, whatever their type and packing. A 16-bit sum of GFX11 is in the half of its
// register that OPSEL[2] picks.
struct SumPlace {
  u32 number, shift;

  SumPlace(const Instruction& in, const Operand& operand, Type type, u32 item) {
    const bool packed = operand.dwords == 4;
    number = operand.reg + (packed ? item / 2 : item);
    shift = !is_16_bit(type) ? 0 : 16 * (packed ? item % 2 : bit(in.op_sel, 2));
  }
};

// Any types and modifiers.
[[gnu::noinline]] void accumulate_slowly(Wave& wave, const Instruction& in,
                                         const Matrix<kSize>& products) {
  const WmmaShape& shape = *in.op->wmma;
  const Operand& addend = in.src[2];
  const bool saturates = wave.mode.saturates_overflow() && wave.env->target->is_gfx1250();
  const auto sum_of = [&](u32 bits, float product) -> u32 {
    if (shape.c == kI32) {
      const i64 exact = i32(bits) + i64(product);
      return in.clamp || saturates ? std::clamp<i64>(exact, INT32_MIN, INT32_MAX) : exact;
    }
    float c = shape.c == kF16    ? from_f16(bits)
              : shape.c == kBf16 ? from_bf16(u16(bits))
                                 : bit_cast<float>(bits);
    c = addend.abs ? std::fabs(c) : c;
    const float sum = (addend.neg ? -c : c) + product;
    if (shape.d == kF32) return bit_cast<u32>(sum);
    const u32 narrow = shape.d == kF16 ? to_f16(sum) : to_bf16(sum);
    const u32 infinity = shape.d == kF16 ? 0x7c00 : 0x7f80;
    return narrow - (saturates && std::isfinite(sum) && (narrow & 0x7fff) == infinity);
  };
  u32 sums[8][kWave];  // D may overlap C anywhere, so all of C is read first.
  for (u32 item = 0; item < 8; ++item) {
    const SumPlace c(in, addend, shape.c, item);
    for (u32 lane = 0; lane < kWave; ++lane) {
      const u32 bits = addend.is_vector() ? wave.row(c.number)[lane] >> c.shift : addend.value;
      sums[item][lane] = sum_of(bits, products.at[item * kWave + lane]);
    }
  }
  for (u32 item = 0; item < 8; ++item) {
    const SumPlace d(in, in.dst, shape.d, item);
    const u32 keep = is_16_bit(shape.d) ? 0xffff0000 >> d.shift : 0;
    Row& row = wave.row(d.number);
    for (u32 lane = 0; lane < kWave; ++lane)
      row[lane] = (row[lane] & keep) | sums[item][lane] << d.shift;
  }
}

void accumulate(Wave& wave, const Instruction& in, Matrix<kSize>& products) {
  const Operand& addend = in.src[2];
  if (in.op->wmma->d != kF32 || addend.neg || addend.abs)
    return accumulate_slowly(wave, in, products);
  Row constant;
  if (!addend.is_vector()) constant.fill(addend.value);
  for (u32 item = 0; item < 8; ++item) {
    const Row& row = addend.is_vector() ? wave.row(addend.reg + item) : constant;
    float* sums = &products.at[item * kWave];
    EMU_LANES_ARE_INDEPENDENT
    for (u32 lane = 0; lane < kWave; ++lane) sums[lane] += bit_cast<float>(row[lane]);
  }
  for (u32 item = 0; item < 8; ++item)
    std::memcpy(&wave.row(in.dst.reg + item), &products.at[item * kWave], kWave * sizeof(float));
}

template <u32 Width>
void run_wmma(Wave& wave, const Instruction& in) {
  // The other targets ignore EXEC.
  if (wave.env->target->is_gfx1250() && !wave.has_all_or_no_lanes("a WMMA")) return;
  const bool replicated = is_replicated(*wave.env->target);
  Input inputs[2];
  for (u32 input = 0; input < 2; ++input) {
    if (replicated) require_replicated(wave, in.src[input], input == 0 ? "A" : "B");
    replicated ? unpack<kSize>(wave, in, input, inputs[input])
               : unpack<kWave>(wave, in, input, inputs[input]);
  }
  Matrix<kSize> products;
  multiply<Width>(in.op->wmma->depth, replicated, inputs[0], inputs[1], products);
  accumulate(wave, in, products);
}

EMU_AVX2 void run_wmma_avx2(Wave& wave, const Instruction& in) { run_wmma<8>(wave, in); }

std::string mnemonic_of(const WmmaShape& shape) {
  const auto name_of = [](Type type) {
    return type == kF32 ? "f32" : type == kF16 ? "f16" : type == kBf16 ? "bf16" : "i32";
  };
  std::string name = concat("v_wmma_", name_of(shape.d), shape.c == shape.d ? "" : name_of(shape.c),
                            "_16x16x", shape.depth, "_", kElementNames[u32(shape.a)]);
  if (shape.a == fp8 || shape.a == bf8) name += concat("_", kElementNames[u32(shape.b)]);
  return name;
}

}  // namespace

u32 input_dwords(const Target& target, const WmmaShape& shape, const Instruction& in, u32 input) {
  const u32 bits =
      shape.a == f8f6f4 ? chosen_format(in, input).width() : kElementBits[u32(shape.a)];
  return shape.depth * bits / (is_replicated(target) ? 32 : 64);
}

bool takes_modifiers(const WmmaShape& shape, const Instruction& in) {
  const auto& [a, b, c, a_scales, b_scales] = in.src;
  const bool low = a.neg || b.neg, high = a.second_neg || b.second_neg;
  if (shape.c == kI32) return !high && !c.neg && !c.abs;
  return !in.clamp && (shape.a == f16 || shape.a == bf16 || (!low && !high));
}

void add_wmma(Table& table) {
  const Handler run = host_simd() == Simd::baseline ? run_wmma<4> : run_wmma_avx2;
  for (const auto shapes :
       {std::span<const WmmaShape>(kShapes), std::span<const WmmaShape>(kByteShapes)}) {
    for (const WmmaShape& shape : shapes)
      table.add(mnemonic_of(shape), {.run = run, .kind = Kind::mfma, .wmma = &shape});
  }
}

}  // namespace emu
