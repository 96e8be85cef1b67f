// The vector ALU's conversions between formats.
#include <algorithm>
#include <limits>

#include "base/fault.h"
#include "base/floats.h"
#include "semantics/valu.h"

namespace emu {
namespace {

using enum Type;

// Truncates and saturates; NaN gives 0.
template <class Integer>
Integer to_integer(double value) {
  using Limits = std::numeric_limits<Integer>;
  return value != value ? 0 : Integer(std::clamp<double>(value, Limits::min(), Limits::max()));
}

template <class To, class From>
To convert(From value) {
  if constexpr (std::is_integral_v<To>) return to_integer<To>(value);
  return To(value);
}

template <auto Narrow>
u32 pack(float low, float high) {
  return Narrow(low) | Narrow(high) << 16;
}

// 1 becomes the type's largest value, and -1 its negative if there is one.
template <class Integer>
u32 to_normalised(float value) {
  const double scaled = std::clamp<double>(value, -1, 1) * std::numeric_limits<Integer>::max();
  return u16(to_integer<Integer>(std::nearbyint(scaled)));
}

template <class Integer>
void add_normalising(Table& table, std::string_view type) {
  const Semantics pair = valu<pack<to_normalised<Integer>>>();
  table.add(concat("v_cvt_pknorm_", type, "_f32"), pair);
  table.add(concat("v_cvt_pknorm_", type, "_f16"), typed(pair, uint32, {float16, float16}));
  table.add(concat("v_cvt_norm_", type, "_f16"), half(valu<to_normalised<Integer>>()));
}

u32 insert(u32 word, u32 value, u32 width, u32 index) {
  const u32 mask = low_bits(width) << width * index;
  return (word & ~mask) | (value << width * index & mask);
}

void add_standard(Table& table) {
  table.add("v_cvt_f32_i32", valu<convert<float, i32>>());
  table.add("v_cvt_f32_u32", valu<convert<float, u32>>());
  table.add("v_cvt_f32_f64", valu<convert<float, double>>());
  table.add("v_cvt_f64_i32", valu<convert<double, i32>>());
  table.add("v_cvt_f64_u32", valu<convert<double, u32>>());
  table.add("v_cvt_f64_f32", valu<convert<double, float>>());
  table.add("v_cvt_i32_f32", valu<convert<i32, float>>());
  table.add("v_cvt_u32_f32", valu<convert<u32, float>>());
  table.add("v_cvt_i32_f64", valu<convert<i32, double>>());
  table.add("v_cvt_u32_f64", valu<convert<u32, double>>());
  table.add("v_cvt_flr_i32_f32", valu<[](float a) { return to_integer<i32>(std::floor(a)); }>());
  table.add("v_cvt_rpi_i32_f32",
            valu<[](float a) { return to_integer<i32>(std::floor(a + 0.5)); }>());
  table.add("v_cvt_off_f32_i4", valu<[](u32 a) { return sign_extend(a, 4) / 16.f; }>());
  const Semantics from_byte =
      valu<[](Context context, u32 a) { return float(u8(a >> 8 * context.variant)); }>();
  for (u32 byte = 0; byte < 4; ++byte)
    table.add(concat("v_cvt_f32_ubyte", byte), from_byte.as_variant(byte));
  table.add("v_cvt_pk_u8_f32", valu<[](float a, u32 byte, u32 word) {
              return insert(word, to_integer<u8>(std::nearbyint(a)), 8, byte % 4);
            }>());
}

void add_16_bit(Table& table) {
  const Semantics copy = valu<[](float a) { return a; }>();
  table.add("v_cvt_f16_f32", typed(copy, float16, {float32}));
  table.add("v_cvt_f32_f16", typed(copy, float32, {float16}));
  table.add("v_cvt_f32_bf16", typed(copy, float32, {bfloat16}));
  table.add("v_cvt_f16_u16", half(valu<convert<float, u32>>()));
  table.add("v_cvt_f16_i16", half(valu<convert<float, i32>>()));
  table.add("v_cvt_u16_f16", half(valu<[](float a) { return u32{to_integer<u16>(a)}; }>()));
  table.add("v_cvt_i16_f16", half(valu<[](float a) { return i32{to_integer<i16>(a)}; }>()));
  table.add("v_cvt_pk_i16_f32", valu<pack<[](float a) { return u32{u16(to_integer<i16>(a))}; }>>());
  table.add("v_cvt_pk_u16_f32", valu<pack<[](float a) { return u32{to_integer<u16>(a)}; }>>());
  table.add("v_cvt_pk_f16_f32", valu<pack<to_f16>>());
  table.add("v_cvt_pk_bf16_f32", valu<pack<to_bf16>>());
  table.add("v_cvt_pkrtz_f16_f32", valu<pack<to_f16_toward_zero>>());
  table.add("v_pack_b32_f16", typed(valu<pack<to_f16>>(), uint32, {float16, float16}));
}

// Sections 7.3 and 12.11. Which 8-bit formats "fp8" and "bf8" mean depends on the target.
enum Small : u32 { fp8, bf8, fp4 };

const Minifloat& format_of(Context context) {
  return context.variant == fp4   ? kE2M1
         : context.variant == fp8 ? *context.target->fp8
                                  : *context.target->bf8;
}

// Of a scale, only the exponent counts.
double scale_of(float scale) { return from_e8m0(field(bit_cast<u32>(scale), 30, 23)); }

float decode_one(Context context, u32 word, float scale) {
  return format_of(context).decode(word >> 8 * (context.op_sel & 3)) * scale_of(scale);
}

// OPSEL chooses which pair of a register is read,
std::array<float, 2> decode_pair(Context context, u32 word, float scale) {
  const Minifloat& format = format_of(context);
  const u32 width = format.width(), pair = word >> 2 * width * (context.op_sel % (16 / width));
  const auto element = [&](u32 code) {
    return float(format.decode(code & low_bits(width)) * scale_of(scale));
  };
  return {element(pair), element(pair >> width)};
}

// and which is written.
u32 encode_pair(Context context, float a, float b, float scale, u32 old) {
  const Minifloat& format = format_of(context);
  const auto element = [&](float value) {
    return format.encode(value / scale_of(scale), context.mode.saturates_overflow());
  };
  const u32 width = format.width(), index = context.op_sel >> (width == 8 ? 3 : 2);
  return insert(old, element(a) | element(b) << width, 2 * width, index);
}

u64 decode_to_f32(Context context, u32 word, float scale) {
  return bit_cast<u64>(decode_pair(context, word, scale));
}

template <auto Narrow>
u32 decode_to_halves(Context context, u32 word, float scale) {
  const auto [low, high] = decode_pair(context, word, scale);
  return pack<Narrow>(low, high);
}

template <auto Widen>
u32 encode_halves(Context context, u32 halves, float scale, u32 old) {
  return encode_pair(context, Widen(halves), Widen(halves >> 16), scale, old);
}

void add_small(Table& table, std::string_view name, Small format) {
  const auto add = [&](std::string_view before, std::string_view after, const Semantics& op) {
    table.add(concat("v_cvt_", before, name, after), op.as_variant(format));
  };
  add("f32_", "",
      valu<[](Context context, u32 word) { return decode_one(context, word, 1); }>().with(
          kSelectsSourceOnly));
  add("pk_f32_", "",
      valu<[](Context context, u32 word) { return decode_to_f32(context, word, 1); }>().with(
          kSelectsSourceOnly));
  add("pk_", "_f32",
      valu<[](Context context, float a, float b, u32 old) {
        return encode_pair(context, a, b, 1, old);
      }>()
          .with(kTied));

  const Semantics one = valu<decode_one>();
  add("scalef32_f32_", "", one);
  add("scalef32_f16_", "", typed(one, float16, one.src).with(kKeepsHalf));
  add("scalef32_pk_f32_", "", valu<decode_to_f32>());
  add("scalef32_pk_f16_", "", valu<decode_to_halves<to_f16>>());
  add("scalef32_pk_bf16_", "", valu<decode_to_halves<to_bf16>>());
  add("scalef32_pk_", "_f32", valu<encode_pair>().with(kTied));
  add("scalef32_pk_", "_f16", valu<encode_halves<from_f16>>().with(kTied));
  add("scalef32_pk_", "_bf16", valu<encode_halves<from_bf16>>().with(kTied));
}

// GFX12 reverses the two bits that pick a byte, and picks a pair as a half of its register.
float decode_picked_byte(Context context, u32 word) {
  context.op_sel = reverse_bits(context.op_sel, 2);
  return decode_one(context, word, 1);
}

template <auto Decode>
auto decode_half(Context context, u32 pair) {
  context.op_sel = 0;
  return Decode(context, pair, 1);
}

// Section 7.6.3 of the CDNA5 ISA. With OPSEL zero, lanes i and i + 16 take their scale from the low
// byte of lane i. The type of the results is in the variant's second byte.
void decode_eight(Wave& wave, const Instruction& in) {
  if (in.op_sel) {
    fail(FaultKind::unsupported_instruction, "the emulator implements ", in.mnemonic,
         " only with scale_sel:0");
  }
  const Minifloat& format = u8(in.op->variant) == fp8 ? kE4M3 : kE5M2;
  const Type type = Type(in.op->variant >> 8);
  const bool saturates = wave.mode.saturates_overflow();
  Row results[8] = {};
  for (const u32 lane : SetBits{wave.exec()}) {
    const float scale = from_e8m0(u8(wave.lane_value(in.src[1], lane % 16)));
    for (u32 i = 0; i < 8; ++i) {
      const float code = format.decode(wave.row(in.src[0].reg + i / 4)[lane] >> 8 * (i % 4));
      const float largest = type == float16 ? 65504 : from_bf16(0x7f7f);
      float value = code * scale;
      if (type == float32) {
        results[i][lane] = bit_cast<u32>(value);
        continue;
      }
      if (saturates && std::isfinite(code)) value = std::clamp(value, -largest, largest);
      results[i / 2][lane] |= (type == float16 ? to_f16(value) : to_bf16(value)) << 16 * (i % 2);
    }
  }
  for (u32 i = 0; i < in.dst.dwords; ++i) wave.set_row(in.dst.reg + i, results[i], wave.exec());
}

// Section 7.6.2: where finite values saturate, these make infinity NaN.
void encode_eight(Wave& wave, const Instruction& in) {
  const Minifloat& format = u8(in.op->variant) == fp8 ? kE4M3 : kE5M2;
  const Type type = Type(in.op->variant >> 8);
  const bool saturates = wave.mode.saturates_overflow();
  Row results[2] = {};
  for (const u32 lane : SetBits{wave.exec()}) {
    const double scale = scale_of(bit_cast<float>(wave.lane_value(in.src[1], lane)));
    for (u32 i = 0; i < 8; ++i) {
      const u32 bits = wave.row(in.src[0].reg + (type == float32 ? i : i / 2))[lane];
      const u32 part = u16(bits >> 16 * (i % 2));
      const float value = type == float32   ? bit_cast<float>(bits)
                          : type == float16 ? from_f16(part)
                                            : from_bf16(part);
      const double scaled = saturates && std::isinf(value) ? NAN : value / scale;
      results[i / 4][lane] |= format.encode(scaled, saturates) << 8 * (i % 4);
    }
  }
  for (u32 i = 0; i < 2; ++i) wave.set_row(in.dst.reg + i, results[i], wave.exec());
}

void add_gfx12_bytes(Table& table, std::string_view name, Small format) {
  const auto add = [&](std::string_view before, std::string_view after, const Semantics& op) {
    table.add(concat("v_cvt_", before, name, after),
              op.as_variant(op.variant | format).with(kNoClamp));
  };
  const Semantics one = valu<decode_picked_byte>();
  add("f32_", "@gfx11", one);
  add("f16_", "", typed(one, float16, {uint32}));
  add("pk_f32_", "@gfx11", typed(valu<decode_half<decode_to_f32>>(), uint64, {uint16}));
  add("pk_f16_", "", typed(valu<decode_half<decode_to_halves<to_f16>>>(), uint32, {uint16}));
  const Semantics narrow = valu<[](Context context, u32 halves) {
    context.op_sel = 0;
    return encode_halves<from_f16>(context, halves, 1, 0);
  }>();
  add("pk_", "_f16", typed(narrow, uint16, {float16x2}));
  for (const auto& [wide, type] :
       {std::pair{"f32", float32}, {"f16", float16}, {"bf16", bfloat16}}) {
    const Type eight = type == float32 ? dwordx8 : dwordx4;
    const u32 variant = u32(type) << 8;
    add(concat("scale_pk8_", wide, "_"), "",
        {.run = decode_eight, .dst = eight, .src = {dwordx2, uint32}, .variant = variant});
    add("scalef32_pk8_", concat("_", wide),
        {.run = encode_eight, .dst = dwordx2, .src = {eight, float32}, .variant = variant});
  }
}

}  // namespace

void add_valu_convert(Table& table) {
  add_standard(table);
  add_16_bit(table);
  add_normalising<i16>(table, "i16");
  add_normalising<u16>(table, "u16");
  add_small(table, "fp8", fp8);
  add_small(table, "bf8", bf8);
  add_small(table, "fp4", fp4);
  add_gfx12_bytes(table, "fp8", fp8);
  add_gfx12_bytes(table, "bf8", bf8);
}

}  // namespace emu
