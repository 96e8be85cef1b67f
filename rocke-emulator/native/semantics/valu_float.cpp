// The vector ALU's floating-point arithmetic. Where the hardware approximates (exp, log, rcp, rsq,
// sqrt, sin, cos), the host's more accurate result is used.
#include <limits>
#include <numbers>

#include "base/fault.h"
#include "base/floats.h"
#include "semantics/valu.h"

namespace emu {
namespace {

using enum Type;

// These take a number over a NaN, and order -0 below +0.
template <class T>
T min_number(T a, T b) {
  using Bits = std::conditional_t<sizeof(T) == 4, u32, u64>;
  const T tie = bit_cast<T>(Bits(bit_cast<Bits>(a) | bit_cast<Bits>(b)));
  return a == b ? tie : ((a < b) | (b != b)) ? a : b;
}

template <class T>
T max_number(T a, T b) {
  return -min_number(-a, -b);
}

// These give NaN if either is.
template <class T>
T minimum(T a, T b) {
  return a != a || b != b ? T(NAN) : min_number(a, b);
}

template <class T>
T maximum(T a, T b) {
  return -minimum(-a, -b);
}

template <auto Pick, auto Then = Pick>
float of_three(float a, float b, float c) {
  return Then(Pick(a, b), c);
}

template <auto Pick>
float of_three_or_nan(float a, float b, float c) {
  return a != a || b != b || c != c ? NAN : of_three<Pick>(a, b, c);
}

float median(float a, float b, float c) {
  if (a != a || b != b || c != c) return of_three<min_number<float>>(a, b, c);
  return max_number(min_number(a, b), min_number(max_number(a, b), c));
}

template <class T>
T fused(T a, T b, T c) {
  return std::fma(a, b, c);
}

float fused_f16(float a, float b, float c) { return to_f32_sticky(double{a} * b + c); }

float unfused_f16(float a, float b, float c) { return from_f16(to_f16(a * b)) + c; }

// The result stays below 1 in a format with that many digits.
template <class T, int Digits>
T fraction(T value) {
  const T largest = 1 - std::ldexp(T{1}, -Digits), result = value - std::floor(value);
  return result > largest ? largest : result;
}

template <class T>
T mantissa_of(T value) {
  int exponent;
  return std::frexp(value, &exponent);
}

template <class T>
i32 exponent_of(T value) {
  int exponent = 0;
  if (std::isfinite(value)) std::frexp(value, &exponent);
  return exponent;
}

template <u32 ExponentBits, u32 MantissaBits, class Bits>
bool is_in_class(Bits bits, u32 classes) {
  const u64 mantissa = bits & low_bits(MantissaBits);
  const u32 exponent = bits >> MantissaBits & low_bits(ExponentBits);
  const bool special = exponent == low_bits(ExponentBits);
  if (special && mantissa) return bit(classes, bit(mantissa, MantissaBits - 1));
  // From zero outwards: zero, subnormal, normal, infinite.
  const u32 rank = special ? 3 : exponent ? 2 : mantissa != 0;
  return bit(classes, bit(bits, ExponentBits + MantissaBits) ? 5 - rank : 6 + rank);
}

// The three helpers of a correctly rounded division scale by this power of two.
template <class T>
constexpr int kDivisionScale = sizeof(T) == 4 ? 64 : 128;

template <class T>
int biased_exponent(T value) {
  constexpr int kBias = std::numeric_limits<T>::max_exponent - 1;
  if (!std::isfinite(value)) return 2 * kBias + 1;
  return std::isnormal(value) ? std::ilogb(value) + kBias : 0;
}

// The manual's pseudo-code scales a huge denominator up when the quotient is tiny too, which would
// overflow it. Scaling it down is what makes LLVM's sequence round correctly.
template <class T>
Flagged<T> divide_scale(T value, T denominator, T numerator) {
  const auto scaled = [&](int sign, bool wanted = true) {
    return wanted ? std::ldexp(value, sign * kDivisionScale<T>) : value;
  };
  const auto is_tiny = [](T x) { return std::fabs(x) < std::numeric_limits<T>::min(); };
  if (numerator == 0 || denominator == 0) return {T(NAN), false};
  if (biased_exponent(numerator) - biased_exponent(denominator) >= (sizeof(T) == 4 ? 96 : 768)) {
    return {scaled(1, value == denominator), true};
  }
  if (is_tiny(denominator)) return {scaled(1), false};
  const bool tiny_quotient = is_tiny(numerator / denominator);
  if (is_tiny(1 / denominator))
    return {scaled(-1, !tiny_quotient || value == denominator), tiny_quotient};
  if (tiny_quotient) return {scaled(1, value == numerator), true};
  return {scaled(1, biased_exponent(numerator) <= (sizeof(T) == 4 ? 23 : 53)), false};
}

// Undoes divide_scale, in the direction that the size of the quotient `c` shows.
template <class T>
T divide_fma(T a, T b, T c, bool rescale) {
  if (!rescale) return std::fma(a, b, c);
  const T scale = std::ldexp(T{1}, kDivisionScale<T>);
  // A result that is scaled down may be subnormal, and must not have been rounded already.
  return std::fabs(c) >= 2 ? std::fma(a, b, c) * scale : T(std::fmal(a, b, c) / scale);
}

template <class T>
T divide_fixup(T quotient, T denominator, T numerator) {
  const bool special = !std::isfinite(denominator) || !std::isfinite(numerator) ||
                       denominator == 0 || numerator == 0;
  // A quotient beyond the format's range has left the sequence with no number.
  if (special || !std::isfinite(quotient)) return numerator / denominator;
  return std::signbit(denominator) != std::signbit(numerator) ? -std::fabs(quotient)
                                                              : std::fabs(quotient);
}

// The transcendental unit neither takes nor gives f32 subnormals.
template <auto Function>
float transcendental(float value) {
  return flush_subnormal(Function(flush_subnormal(value)));
}

// The angle is in turns.
float sine(float turns, double phase) {
  return std::sin(2 * std::numbers::pi * (std::remainder(turns, 1.0) + phase));
}

// 53 bits of 2 / pi, from where they start to matter to the angle modulo a quarter turn.
double two_over_pi_segment(double angle, u32 segment) {
  static constexpr u64 kBits[] = {
      0xa2f9836e4e441529, 0xfc2757d1f534ddc0, 0xdb6295993c439041, 0xfe5163abdebbc561,
      0xb7246e3a424dd2e0, 0x06492eea09d1921c, 0xfe1deb1cb129a73e, 0xe88235f52ebb4484,
      0xe99c7026b45f7e41, 0x3991d639835339f4, 0x9c845f8bbdf9283b, 0x1ff897ffde05980f,
      0xef2f118b5a0a6d1f, 0x6d367ecf27cb09b7, 0x4f463f669e5fea2d, 0x7527bac7ebe5f17b,
      0x3d0739f78a5292ea, 0x6bfb5fb11f8d5d08, 0x56033046fc7b0000};
  const int exponent = biased_exponent(angle);
  const int first = 53 * (segment % 32) + std::max(exponent - 1077, 0);
  u64 bits = 0;
  for (u32 at = first; at < first + 53u; ++at)
    bits = bits << 1 | (at / 64 < std::size(kBits) && bit(kBits[at / 64], 63 - at % 64));
  const int scale = -53 - first + (exponent >= 1968 ? 128 : 0);
  // A subnormal result is truncated.
  return std::ldexp(bits & ~low_bits(std::max(-1074 - scale, 0)), scale);
}

template <auto Widen>
float dot2(u32 a, u32 b, float sum) {
  return double{Widen(a)} * Widen(b) + double{Widen(a >> 16)} * Widen(b >> 16) + sum;
}

// Adds the f32 form of an operation and the f16 one, and packed forms of both.
void add_sizes(Table& table, std::string_view name, const Semantics& op) {
  table.add(concat("v_", name, "_f32"), op);
  table.add(concat("v_", name, "_f16"), half(op));
  table.add(concat("v_pk_", name, "_f32"), packed(op));
  table.add(concat("v_pk_", name, "_f16"), packed(half(op)));
}

template <class T>
void add_for_precision(Table& table) {
  const auto add = [&](std::string_view name, const Semantics& op) {
    sizeof(T) == 4 ? add_sizes(table, name, op) : table.add(concat("v_", name, "_f64"), op);
  };
  add("add", valu<[](T a, T b) { return a + b; }>());
  add("mul", valu<[](T a, T b) { return a * b; }>());
  add("min", valu<min_number<T>>());
  add("max", valu<max_number<T>>());
  add("minimum", valu<minimum<T>>());
  add("maximum", valu<maximum<T>>());
  add("trunc", valu<[](T a) { return std::trunc(a); }>());
  add("ceil", valu<[](T a) { return std::ceil(a); }>());
  add("floor", valu<[](T a) { return std::floor(a); }>());
  add("rndne", valu<[](T a) { return std::nearbyint(a); }>());
  add("ldexp", valu<[](T a, i32 exponent) { return std::ldexp(a, exponent); }>());
  add("frexp_mant", valu<mantissa_of<T>>());
  add("div_fixup", valu<divide_fixup<T>>().with(kKeepsHalf));

  const std::string type = concat("f", 8 * sizeof(T));
  table.add("v_fma_" + type, fast_valu<fused<T>>());
  table.add("v_fmac_" + type, fast_valu<fused<T>>().with(kTied));
  table.add("v_fract_" + type, valu<fraction<T, std::numeric_limits<T>::digits>>());
  table.add("v_frexp_exp_i32_" + type, valu<exponent_of<T>>());
  table.add("v_div_scale_" + type, valu<divide_scale<T>>());
  table.add("v_div_fmas_" + type, valu<divide_fma<T>>());
  add_comparisons(table, type, valu<compare<T>>(), kFloatPredicates);
}

void add_multiply_adds(Table& table) {
  const Semantics fma = fast_valu<fused<float>>(), fma16 = half(valu<fused_f16>());
  table.add("v_fmamk_f32", fma.with(kLiteralSecond));
  table.add("v_fmaak_f32", fma.with(kLiteralThird));
  table.add("v_pk_fma_f32", packed(fma));
  table.add("v_fma_f16", fma16.with(kKeepsHalf));
  table.add("v_fma_legacy_f16", fma16);
  table.add("v_pk_fma_f16", packed(fma16));
  table.add("v_pk_fmac_f16", packed(fma16).with(kTied));
  table.add("v_fma_mix_f32", fma.with(kMixed));
  const Semantics mix16 = typed(fma, float16, fma.src).with(kMixed | kKeepsHalf);
  table.add("v_fma_mixlo_f16", mix16);
  table.add("v_fma_mixhi_f16", mix16.with(kHighHalf));

  const Semantics mad16 = half(valu<unfused_f16>());
  table.add("v_mad_f16", mad16.with(kKeepsHalf));
  table.add("v_mad_legacy_f16", mad16);
  table.add("v_mac_f16", mad16.with(kTied));
  table.add("v_madmk_f16", mad16.with(kLiteralSecond));
  table.add("v_madak_f16", mad16.with(kLiteralThird));

  const Semantics dot_f16 =
      typed(valu<dot2<from_f16>>(), float32, {float16x2, float16x2, float32}).with(kDot);
  const Semantics dot_bf16 =
      typed(valu<dot2<from_bf16>>(), float32, {bfloat16x2, bfloat16x2, float32}).with(kDot);
  table.add("v_dot2_f32_f16", dot_f16);
  table.add("v_dot2c_f32_f16", dot_f16.with(kTied));
  table.add("v_dot2_f32_bf16", dot_bf16);
  table.add("v_dot2c_f32_bf16", dot_bf16.with(kTied));
}

void add_transcendentals(Table& table) {
  const Semantics reciprocal = valu<transcendental<[](float a) { return 1 / a; }>>();
  add_sizes(table, "rcp", reciprocal);
  add_sizes(table, "rcp_iflag", reciprocal);
  add_sizes(table, "sqrt", valu<transcendental<[](float a) { return std::sqrt(a); }>>());
  add_sizes(table, "rsq", valu<transcendental<[](double a) { return 1 / std::sqrt(a); }>>());
  add_sizes(table, "exp", valu<transcendental<[](float a) { return std::exp2(a); }>>());
  add_sizes(table, "log", valu<transcendental<[](float a) { return std::log2(a); }>>());
  add_sizes(table, "sin", valu<[](float a) { return sine(a, 0); }>());
  add_sizes(table, "cos", valu<[](float a) { return sine(a, 0.25); }>());
  table.add("v_trig_preop_f64", valu<two_over_pi_segment>());
  table.add("v_rcp_f64", valu<[](double a) { return 1 / a; }>());
  table.add("v_sqrt_f64", valu<[](double a) { return std::sqrt(a); }>());
  table.add("v_rsq_f64", valu<[](double a) { return 1 / std::sqrt(a); }>());
}

void add_class_tests(Table& table) {
  constexpr const char* kClass[] = {"class"};
  // An f16 arrives widened, where a subnormal would pass for a normal number. Narrowing quiets
  // NaNs.
  const Semantics test16 = valu<[](float a, u32 classes) {
    return a != a ? is_in_class<8, 23>(bit_cast<u32>(a), classes)
                  : is_in_class<5, 10>(to_f16(a), classes);
  }>();
  const Semantics test32 = valu<is_in_class<8, 23, u32>>(),
                  test64 = valu<is_in_class<11, 52, u64>>();
  add_comparisons(table, "f16", typed(test16, none, {float16, uint16}), kClass);
  add_comparisons(table, "f32", test32, kClass);
  add_comparisons(table, "f64", typed(test64, none, {float64, uint32}), kClass);
}

}  // namespace

void add_valu_float(Table& table) {
  add_for_precision<float>(table);
  add_for_precision<double>(table);
  add_multiply_adds(table);
  add_transcendentals(table);
  add_class_tests(table);
  add_comparisons(table, "f16", half(valu<compare<float>>()), kFloatPredicates);
  add_sizes(table, "sub", valu<[](float a, float b) { return a - b; }>());
  add_sizes(table, "subrev", valu<[](float a, float b) { return b - a; }>());
  add_sizes(table, "min3", valu<of_three<min_number<float>>>().with(kKeepsHalf));
  add_sizes(table, "max3", valu<of_three<max_number<float>>>().with(kKeepsHalf));
  add_sizes(table, "med3", valu<median>().with(kKeepsHalf));
  add_sizes(table, "minimum3", valu<of_three_or_nan<min_number<float>>>());
  add_sizes(table, "maximum3", valu<of_three_or_nan<max_number<float>>>());
  add_sizes(table, "minmax", valu<of_three<min_number<float>, max_number<float>>>());
  add_sizes(table, "maxmin", valu<of_three<max_number<float>, min_number<float>>>());
  add_sizes(table, "minimummaximum", valu<of_three<minimum<float>, maximum<float>>>());
  add_sizes(table, "maximumminimum", valu<of_three<maximum<float>, minimum<float>>>());
  table.add("v_fract_f16", half(valu<fraction<float, 11>>()));
  table.add("v_frexp_exp_i16_f16", half(valu<exponent_of<float>>()));
  table.add("v_div_fixup_legacy_f16", half(valu<divide_fixup<float>>()));
  table.add("v_mul_legacy_f32",
            valu<[](float a, float b) { return a == 0 || b == 0 ? 0 : a * b; }>());
}

}  // namespace emu
