// The dense matrix instructions. The lane maps are the formulas of section 7.1.4. EXEC is ignored.
//
// The ISA does not say in what order, or how exactly, the products are summed. Here they are summed
// in the result's precision, and then added to C.
#include "semantics/matrix.h"

#include "base/fault.h"
#include "base/floats.h"
#include "base/simd.h"
#include "machine/wave.h"
#include "semantics/table.h"

namespace emu {
namespace {

using enum Element;

constexpr u32 kMaxItems = 32, kMaxResults = 32;

constexpr MatrixShape kShapes[] = {
    {32, 1, 2, f32, f32},    {16, 1, 4, f32, f32},        {4, 1, 16, f32, f32},
    {32, 2, 1, f32, f32},    {16, 4, 1, f32, f32},        {32, 4, 1, xf32, xf32},
    {16, 8, 1, xf32, xf32},  {16, 4, 1, f64, f64},        {32, 4, 2, f16, f16},
    {16, 4, 4, f16, f16},    {4, 4, 16, f16, f16},        {32, 8, 1, f16, f16},
    {16, 16, 1, f16, f16},   {32, 16, 1, f16, f16},       {16, 32, 1, f16, f16},
    {32, 4, 2, bf16, bf16},  {16, 4, 4, bf16, bf16},      {4, 4, 16, bf16, bf16},
    {32, 8, 1, bf16, bf16},  {16, 16, 1, bf16, bf16},     {32, 16, 1, bf16, bf16},
    {16, 32, 1, bf16, bf16}, {32, 4, 2, int8, int8},      {16, 4, 4, int8, int8},
    {4, 4, 16, int8, int8},  {32, 16, 1, int8, int8},     {16, 32, 1, int8, int8},
    {32, 32, 1, int8, int8}, {16, 64, 1, int8, int8},     {32, 16, 1, fp8, fp8},
    {32, 16, 1, fp8, bf8},   {32, 16, 1, bf8, fp8},       {32, 16, 1, bf8, bf8},
    {16, 32, 1, fp8, fp8},   {16, 32, 1, fp8, bf8},       {16, 32, 1, bf8, fp8},
    {16, 32, 1, bf8, bf8},   {32, 64, 1, f8f6f4, f8f6f4}, {16, 128, 1, f8f6f4, f8f6f4},
};

constexpr const char* kElementNames[] = {"f16", "bf16", "f32", "xf32",  "f64",
                                         "i8",  "fp8",  "bf8", "f8f6f4"};
constexpr u32 kElementBits[] = {16, 16, 32, 32, 64, 8, 8, 8};
constexpr const Minifloat* kChosenFormats[] = {&kE4M3, &kE5M2, &kE2M3, &kE3M2, &kE2M1};

const Minifloat& chosen_format(const Instruction& in, u32 input) {
  return *kChosenFormats[input == 0 ? in.cbsz : in.blgp];
}

// An input as numbers, by item and lane. A[b][i][k] and B[b][k][i] are in item k % items of lane
// i + size * (b + blocks * (k / items)).
template <class T>
struct alignas(64) Items {
  T at[kMaxItems][kLanes];
};

template <u32 Bits, class Convert>
void unpack_with(const Row* rows, u32 items, Items<float>& out, Convert convert) {
  for (u32 item = 0; item < items; ++item) {
    const Row& row = rows[item * Bits / 32];
    const u32 shift = item * Bits % 32;
    EMU_LANES_ARE_INDEPENDENT
    for (u32 lane = 0; lane < kLanes; ++lane) out.at[item][lane] = convert(row[lane] >> shift);
  }
}

// A lane's 32 items are packed densely. The 8-bit formats hold two runs of 16 k, half the depth
// apart (section 7.1.5); they are put in the common order here, in which a lane has one scale.
void unpack_scaled(const Wave& wave, const Instruction& in, u32 input, Items<float>& out) {
  const Minifloat& format = chosen_format(in, input);
  const Row* rows = &wave.row(in.src[input].reg);
  const Operand& scales = in.src[3 + input];
  const u32 size = in.op->matrix->size, groups = kLanes / size, width = format.width();
  for (u32 lane = 0; lane < kLanes; ++lane) {
    const float scale =
        scales.present() ? from_e8m0(u8(wave.lane_value(scales, lane) >> 8 * u32(scales.part))) : 1;
    for (u32 item = 0; item < kMaxItems; ++item) {
      const u32 run = 2 * (lane / size) + item / 16;
      const u32 holder = width == 8 ? lane % size + size * (run % groups) : lane;
      const u32 at = width * (width == 8 ? item % 16 + 16 * (run / groups) : item);
      const u64 window = join(rows[at / 32][holder], rows[(at + width - 1) / 32][holder]);
      out.at[item][lane] = scale * format.decode(window >> at % 32 & low_bits(width));
    }
  }
}

void unpack(const Wave& wave, const Instruction& in, u32 input, Items<float>& out) {
  const MatrixShape& shape = *in.op->matrix;
  const Row* rows = &wave.row(in.src[input].reg);
  const u32 items = shape.items();
  switch (const Element element = input == 0 ? shape.a : shape.b) {
    case f16: return unpack_with<16>(rows, items, out, [](u32 x) { return from_f16(x); });
    case bf16: return unpack_with<16>(rows, items, out, [](u32 x) { return from_bf16(x); });
    case f32: return unpack_with<32>(rows, items, out, [](u32 x) { return bit_cast<float>(x); });
    case xf32:
      return unpack_with<32>(rows, items, out, [](u32 x) { return bit_cast<float>(x & ~0x1fff); });
    // Every sum of these is below 2^24, and so is exact.
    case int8:
      return unpack_with<8>(rows, items, out, [](u32 x) { return float(i32(x << 24) >> 24); });
    case f8f6f4: return unpack_scaled(wave, in, input, out);
    default: {
      const Minifloat& format = *(element == fp8 ? wave.env->target->fp8 : wave.env->target->bf8);
      return unpack_with<8>(rows, items, out, [&](u32 x) { return format.decode(x); });
    }
  }
}

// Section 7.1.6: CBSZ and ABID broadcast a block of A, and BLGP permutes the lanes of B.
void broadcast(const Instruction& in, u32 input, Items<float>& items) {
  const auto source_of = [&](u32 lane) {
    if (input == 0) return lane % (kLanes >> in.cbsz) + (kLanes >> in.cbsz) * in.abid;
    if (in.blgp >= 4) return lane % 16 + 16 * (in.blgp - 4);
    return in.blgp == 3 ? (lane + 16) % kLanes : lane % 32 + 32 * (in.blgp - 1);
  };
  for (u32 item = 0; item < in.op->matrix->items(); ++item) {
    const auto before = std::to_array(items.at[item]);
    for (u32 lane = 0; lane < kLanes; ++lane) items.at[item][lane] = before[source_of(lane)];
  }
}

// One block, 4 rows by 16 columns at a time. Four rows of D lie in consecutive registers, and a
// row's columns in consecutive lanes, so nothing needs transposing.
template <u32 Width>
void multiply_single(const MatrixShape& shape, const Items<float>& a, const Items<float>& b,
                     Items<float>& d) {
  typedef float Vector __attribute__((vector_size(4 * Width), may_alias));
  constexpr u32 kVectors = 16 / Width;
  const u32 size = shape.size, groups = kLanes / size, items = shape.items();
  for (u32 i = 0; i < size; i += 4) {
    for (u32 j = 0; j < size; j += 16) {
      Vector sums[4 * kVectors] = {};
      for (u32 lane = 0; lane < items * kLanes; lane += size) {
        const float* column = &a.at[lane / kLanes][lane % kLanes + i];
        const Vector* row =
            reinterpret_cast<const Vector*>(&b.at[lane / kLanes][lane % kLanes + j]);
#pragma GCC unroll 16
        for (u32 n = 0; n < 4 * kVectors; ++n) sums[n] += column[n / kVectors] * row[n % kVectors];
      }
      const u32 first_item = i / 4 / groups * 4, first_lane = j + size * (i / 4 % groups);
#pragma GCC unroll 16
      for (u32 n = 0; n < 4 * kVectors; ++n) {
        reinterpret_cast<Vector*>(&d.at[first_item + n / kVectors][first_lane])[n % kVectors] =
            sums[n];
      }
    }
  }
}

// Any shape, by the formulas of section 7.1.4.2.
template <class T>
void multiply_blocks(const MatrixShape& shape, const Items<T>& a, const Items<T>& b, Items<T>& d) {
  const u32 size = shape.size, items = shape.items(), height = sizeof(T) == 8 ? 1 : 4;
  const u32 blocks_an_item = std::max(1u, kLanes * height / (size * size));
  const u32 rows_an_item = kLanes / blocks_an_item / size, groups = size / (height * rows_an_item);
  for (u32 block = 0; block < shape.blocks; ++block) {
    for (u32 i = 0; i < size; ++i) {
      const u32 item =
          i % height + height * (i / (height * rows_an_item) + groups * (block / blocks_an_item));
      const u32 lane = size * (i / height % rows_an_item + rows_an_item * (block % blocks_an_item));
      for (u32 j = 0; j < size; ++j) {
        T sum = 0;
        for (u32 k = 0; k < shape.depth; ++k) {
          const u32 first = size * (block + shape.blocks * (k / items));
          sum += a.at[k % items][first + i] * b.at[k % items][first + j];
        }
        d.at[item][lane + j] = sum;
      }
    }
  }
}

template <class T>
void accumulate(Wave& wave, const Instruction& in, const Items<float>& products) {
  const Operand& addend = in.src[2];
  // D may overlap C anywhere, so all of C is read first.
  alignas(64) Row sums[kMaxResults];
  for (u32 item = 0; item < in.dst.dwords; ++item) {
    if (addend.is_vector()) sums[item] = wave.row(addend.reg + item);
    if (!addend.is_vector()) sums[item].fill(addend.value);
    for (u32 lane = 0; lane < kLanes; ++lane) {
      const float product = products.at[item][lane];
      u32& sum = sums[item][lane];
      sum = std::is_integral_v<T> ? sum + i32(product)
                                  : bit_cast<u32>(bit_cast<float>(sum) + product);
    }
  }
  for (u32 item = 0; item < in.dst.dwords; ++item) wave.row(in.dst.reg + item) = sums[item];
}

template <u32 Width>
void run_mfma(Wave& wave, const Instruction& in) {
  const MatrixShape& shape = *in.op->matrix;
  Items<float> inputs[2], products;
  for (u32 input = 0; input < 2; ++input) {
    unpack(wave, in, input, inputs[input]);
    if (shape.a != f8f6f4 && (input == 0 ? in.cbsz : in.blgp)) broadcast(in, input, inputs[input]);
  }
  shape.blocks == 1 ? multiply_single<Width>(shape, inputs[0], inputs[1], products)
                    : multiply_blocks(shape, inputs[0], inputs[1], products);
  shape.a == int8 ? accumulate<i32>(wave, in, products) : accumulate<float>(wave, in, products);
}

EMU_AVX2 void run_mfma_avx2(Wave& wave, const Instruction& in) { run_mfma<8>(wave, in); }
EMU_AVX512 void run_mfma_avx512(Wave& wave, const Instruction& in) { run_mfma<16>(wave, in); }

// Section 7.1.6.4: BLGP negates A, B and C.
void run_mfma_f64(Wave& wave, const Instruction& in) {
  const u32 results = in.dst.dwords / 2;
  Items<double> operands[3], products;
  for (u32 i = 0; i < 3; ++i) {
    const Operand& source = in.src[i];
    for (u32 item = 0; item < (i < 2 ? 1 : results); ++item) {
      for (u32 lane = 0; lane < kLanes; ++lane) {
        const u32 low = source.reg + 2 * item;
        const u64 bits =
            source.is_vector() ? join(wave.row(low)[lane], wave.row(low + 1)[lane]) : source.value;
        operands[i].at[item][lane] = bit_cast<double>(bits ^ u64{bit(in.blgp, i)} << 63);
      }
    }
  }
  multiply_blocks(*in.op->matrix, operands[0], operands[1], products);
  for (u32 item = 0; item < results; ++item) {
    for (u32 lane = 0; lane < kLanes; ++lane) {
      const u64 sum = bit_cast<u64>(operands[2].at[item][lane] + products.at[item][lane]);
      wave.row(in.dst.reg + 2 * item)[lane] = sum;
      wave.row(in.dst.reg + 2 * item + 1)[lane] = sum >> 32;
    }
  }
}

std::string mnemonic_of(const MatrixShape& shape) {
  const char* result = shape.a == f64 ? "f64" : shape.a == int8 ? "i32" : "f32";
  std::string name = concat("v_mfma_", result, "_", shape.size, "x", shape.size, "x", shape.depth);
  if (shape.blocks > 1) name += concat("_", shape.blocks, "b");
  name += concat("_", kElementNames[u32(shape.a)]);
  if (shape.a == fp8 || shape.a == bf8) name += concat("_", kElementNames[u32(shape.b)]);
  return name;
}

}  // namespace

u32 input_dwords(const MatrixShape& shape, const Instruction& in, u32 input) {
  const u32 bits =
      shape.a == f8f6f4 ? chosen_format(in, input).width() : kElementBits[u32(shape.a)];
  return shape.items() * bits / 32;
}

const char* check_modifiers(const MatrixShape& shape, const Instruction& in) {
  if (shape.a == f64) return nullptr;
  if (shape.a == f8f6f4) return in.cbsz > 4 || in.blgp > 4 ? "it names a reserved format" : nullptr;
  const bool legal = in.cbsz == 0 || (1u << in.cbsz <= shape.blocks && in.abid < 1u << in.cbsz);
  return legal ? nullptr : "it broadcasts a block that it does not have";
}

void add_matrix(Table& table) {
  constexpr Handler kBySimd[] = {run_mfma<4>, run_mfma_avx2, run_mfma_avx512};
  for (const MatrixShape& shape : kShapes) {
    const Handler run = shape.a == f64 ? run_mfma_f64 : kBySimd[u32(host_simd())];
    table.add(mnemonic_of(shape), {.run = run, .kind = Kind::mfma, .matrix = &shape});
  }
}

}  // namespace emu
