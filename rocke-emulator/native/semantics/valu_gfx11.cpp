// The ALU instructions that came with GFX11 and later. Most are older operations on other types or
// in the scalar unit, and take their kernels from the table.
#include <algorithm>

#include "base/fault.h"
#include "base/floats.h"
#include "semantics/valu.h"

namespace emu {
namespace {

using enum Type;

// Its form with bf16 operands.
Semantics on_bf16(Semantics op) {
  op.dst = bfloat16;
  for (Type& type : op.src) type = type == none ? none : bfloat16;
  return op;
}

// Its form that computes once, from scalar registers into one or into SCC.
Semantics on_scalars(Semantics op, Kind kind = Kind::salu) {
  op.run = run_valu_on_scalars;
  op.kind = kind;
  op.flag = none;
  return op.with(kScalarResult);
}

void add_scalar_floats(Table& table) {
  for (const std::string type : {"_f32", "_f16"}) {
    for (const char* name : {"add", "sub", "mul", "min", "max", "minimum", "maximum", "fmac",
                             "fmaak", "fmamk", "ceil", "floor", "trunc", "rndne"}) {
      table.add("s_" + (name + type), on_scalars(table.at("v_" + (name + type))));
    }
    for (const char* test : kFloatPredicates)
      table.add("s_cmp_" + (test + type), on_scalars(table.at("v_cmp_" + (test + type))));
    for (const char* name : {"exp", "log", "rcp", "rsq", "sqrt"})
      table.add("v_s_" + (name + type), on_scalars(table.at("v_" + (name + type)), Kind::valu));
  }
  for (const std::string types :
       {"f32_i32", "f32_u32", "i32_f32", "u32_f32", "f16_f32", "f32_f16", "pkrtz_f16_f32"}) {
    table.add("s_cvt_" + types, on_scalars(table.at("v_cvt_" + types)));
  }
  table.add("s_cvt_hi_f32_f16", table.at("s_cvt_f32_f16").with(kHighHalf));
}

void add_16_bit(Table& table) {
  for (const std::string name : {"mov", "not", "and", "or", "xor", "cndmask"})
    table.add("v_" + name + "_b16", half(table.at("v_" + name + "_b32")));
  const Semantics move = table.at("v_mov_b32");
  table.add("v_cvt_i32_i16", typed(move, int32, {int16}));
  table.add("v_cvt_u32_u16", typed(move, uint32, {uint16}));
  table.add("v_sat_pk_u8_i16@gfx11", typed(table.at("v_sat_pk_u8_i16"), uint16, {uint32}));
  for (const std::string name : {"v_alignbit_b32", "v_alignbyte_b32"})
    table.add(name + "@gfx11", typed(table.at(name), uint32, {uint32, uint32, uint16}));

  const Semantics fma16 = table.at("v_fma_legacy_f16");
  table.add("v_fmac_f16", fma16.with(kTied));
  table.add("v_fmamk_f16", fma16.with(kLiteralSecond));
  table.add("v_fmaak_f16", fma16.with(kLiteralThird));
  table.add("v_dot2_f16_f16",
            typed(table.at("v_dot2_f32_f16"), float16, {float16x2, float16x2, float16}));
  table.add("v_dot2_bf16_bf16",
            typed(table.at("v_dot2_f32_bf16"), bfloat16, {bfloat16x2, bfloat16x2, bfloat16}));
}

void add_bf16(Table& table) {
  for (const std::string name : {"add", "mul", "min", "max", "fma"})
    table.add("v_pk_" + name + "_bf16", on_bf16(table.at("v_pk_" + name + "_f16")));
  for (const std::string name : {"rcp", "sqrt", "rsq", "log", "exp", "sin", "cos", "tanh"})
    table.add("v_" + name + "_bf16", on_bf16(table.at("v_" + name + "_f32")).with(kNoClamp));
  const Semantics mix = table.at("v_fma_mix_f32").as_variant(1);
  table.add("v_fma_mix_f32_bf16", mix);
  table.add("v_fma_mixlo_bf16", typed(mix, bfloat16, mix.src));
  table.add("v_fma_mixhi_bf16", typed(mix, bfloat16, mix.src).with(kHighHalf));
}

// Bits 0 and 1 of the immediate say whether a and b are signed.
template <u32 Width>
i64 mixed_dot(Context context, u32 a, u32 b, i32 sum) {
  const auto element = [&](u32 word, u32 at, u32 source) -> i64 {
    const u32 bits = word >> at & low_bits(Width);
    return bit(context.immediate, source) ? sign_extend(bits, Width) : bits;
  };
  i64 exact = sum;
  for (u32 at = 0; at < 32; at += Width) exact += element(a, at, 0) * element(b, at, 1);
  return exact;
}

template <u32 Width>
Semantics mixed_dot_product() {
  Semantics op = valu<[](Context context, u32 a, u32 b, i32 sum) {
    return i32(mixed_dot<Width>(context, a, b, sum));
  }>();
  op.saturating = valu<[](Context context, u32 a, u32 b, i32 sum) {
                    const i64 exact = mixed_dot<Width>(context, a, b, sum);
                    return i32(std::clamp<i64>(exact, INT32_MIN, INT32_MAX));
                  }>()
                      .kernel;
  return op.with(kSignsInNeg);
}

// Bit 0 of the variant takes the maximum and not the minimum. Bit 1 saturates at 16 bits.
template <class T>
T add_then_pick(Context context, T a, T b, T c) {
  const u32 bits = (context.variant & 2 ? 16 : 32) - std::is_signed_v<T>;
  const i64 highest = low_bits(bits), lowest = std::is_signed_v<T> ? ~highest : 0;
  const T sum = std::clamp(i64{a} + b, lowest, highest);
  return context.variant & 1 ? std::max(sum, c) : std::min(sum, c);
}

template <class T>
void add_for_signedness(Table& table, const std::string& sign) {
  using Wide = std::conditional_t<std::is_signed_v<T>, i64, u64>;
  table.add("v_maxmin_" + sign + "32",
            valu<[](T a, T b, T c) { return std::min(std::max(a, b), c); }>());
  table.add("v_minmax_" + sign + "32",
            valu<[](T a, T b, T c) { return std::max(std::min(a, b), c); }>());
  table.add("v_min_" + sign + "64", valu<[](Wide a, Wide b) { return std::min(a, b); }>());
  table.add("v_max_" + sign + "64", valu<[](Wide a, Wide b) { return std::max(a, b); }>());
  table.add("v_mad_nc_" + sign + "64_" + sign + "32",
            valu<[](T a, T b, Wide c) { return u64(Wide{a} * b) + u64(c); }>());
  const Semantics add = valu<add_then_pick<T>>().with(kNoClamp);
  for (const auto& [pick, variant] : {std::pair{"min_", 0}, {"max_", 1}}) {
    table.add("v_add_" + (pick + sign) + "32", add.as_variant(variant));
    table.add("v_pk_add_" + (pick + sign) + "16", packed(half(add)).as_variant(variant | 2));
  }
}

void add_integers(Table& table) {
  add_for_signedness<u32>(table, "u");
  add_for_signedness<i32>(table, "i");
  table.add("v_xor3_b32", valu<[](u32 a, u32 b, u32 c) { return a ^ b ^ c; }>());
  table.add("v_bitop2_b32", table.at("v_bitop3_b32"));
  table.add("v_mad_u32", fast_valu<[](u32 a, u32 b, u32 c) { return a * b + c; }>());
  table.add("v_mul_u64", valu<[](u64 a, u64 b) { return a * b; }>());
  Semantics add = valu<[](u64 a, u64 b) { return a + b; }>();
  add.saturating = valu<[](u64 a, u64 b) { return a + std::min(b, ~a); }>().kernel;
  table.add("v_add_u64", add);
  Semantics subtract = valu<[](u64 a, u64 b) { return a - b; }>();
  subtract.saturating = valu<[](u64 a, u64 b) { return a - std::min(a, b); }>().kernel;
  table.add("v_sub_u64", subtract);
  table.add("v_dot4_i32_iu8", mixed_dot_product<8>());
  table.add("v_dot8_i32_iu4", mixed_dot_product<4>());
}

// Bits 0 and 1 of the variant say whether a and b are bf8.
float dot_of_bytes(Context context, u32 a, u32 b, float sum) {
  double exact = sum;
  for (u32 at = 0; at < 32; at += 8) {
    exact += double{(context.variant & 1 ? kE5M2 : kE4M3).decode(a >> at)} *
             (context.variant & 2 ? kE5M2 : kE4M3).decode(b >> at);
  }
  return exact;
}

void add_floats(Table& table) {
  const Semantics tanh = valu<[](float a) { return std::tanh(a); }>();
  table.add("v_tanh_f32", tanh);
  table.add("v_tanh_f16", half(tanh));
  const Semantics fma =
      valu<[](float a, float b, float c) { return a == 0 || b == 0 ? c : std::fma(a, b, c); }>();
  table.add("v_fma_legacy_f32", fma);
  table.add("v_fmac_legacy_f32", fma.with(kTied));
  table.add("v_fmamk_f64", table.at("v_fma_f64").with(kLiteralSecond));
  table.add("v_fmaak_f64", table.at("v_fma_f64").with(kLiteralThird));
  for (u32 i = 0; i < 4; ++i) {
    table.add(concat("v_dot4_f32_", i & 1 ? "bf8" : "fp8", i & 2 ? "_bf8" : "_fp8"),
              valu<dot_of_bytes>().as_variant(i));
  }
}

// Bit 0 of the variant adds M0 to the number of the source, and bit 1 to that of the destination.
void move_relative(Wave& wave, const Instruction& in) {
  Instruction moved = in;
  const u32 index = wave.scalars[reg::m0];
  for (const u32 i : SetBits{in.op->variant}) {
    Operand& operand = i ? moved.dst : moved.src[0];
    if (!operand.is_vector() || operand.reg - reg::v0 + u64{index} >= wave.vectors.count)
      fail(FaultKind::illegal_instruction, "the register index ", index, " is out of range");
    operand.reg += index;
  }
  run_valu(wave, moved);
}

}  // namespace

void add_valu_gfx11(Table& table) {
  add_integers(table);
  add_floats(table);
  add_16_bit(table);
  add_bf16(table);
  add_scalar_floats(table);
  Semantics relative = table.at("v_mov_b32").with(kIndexed);
  relative.run = move_relative;
  table.add("v_movrels_b32", relative.as_variant(1));
  table.add("v_movreld_b32", relative.as_variant(2));
  table.add("v_movrelsd_b32", relative.as_variant(3));
}

}  // namespace emu
