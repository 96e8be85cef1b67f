// The vector ALU and matrix encodings of GFX9.
#include "isa/decode_gfx9.h"
#include "semantics/matrix.h"

namespace emu::gfx9 {
namespace {

constexpr u32 kSdwa = 249;
constexpr u32 kLoadScale = 44;

bool is_dpp_control(u32 control) {
  if (control < 0x130) return control < 0x100 || control % 16 != 0;
  if (control < 0x140) return control % 4 == 0;
  return control <= 0x143 || (control >= 0x150 && control <= 0x15f);
}

}  // namespace

void Decoder::vector_destination(u32 index) {
  if (op_->has(kScalarResult)) {
    in_.dst = scalar_result(index, op_->dst);
    return;
  }
  in_.dst = vectors(index, dwords_of(op_->dst), op_->has(kWritesAccumulator), op_->dst);
  if (is_16_bit(op_->dst)) {
    in_.dst.part = half_of(op_->has(kHighHalf));
    in_.rest = op_->has(kKeepsHalf) ? Rest::preserve : Rest::zero;
  }
  if (op_->has(kReadsAccumulator)) {
    if (!in_.src[0].is_vector()) return reject("its source must be an accumulation register");
    in_.src[0].reg += reg::a0 - reg::v0;
  }
  if (op_->has(kTied)) {
    u32 last = op_->src.size() - 1;
    while (op_->src[last] == Type::none) --last;
    in_.src[last] = vectors(index, dwords_of(op_->src[last]), false, op_->src[last]);
  }
}

// VOP1, VOP2 and VOPC. Lane masks are implicit: they are all VCC.
void Decoder::vop(u32 opcode, bool has_destination) {
  const u32 word = dword(0), first = field(word, 8, 0);
  const bool extended = first == kSdwa || first == kDpp;
  if (extended || first == kLiteral) wide();
  if (!select(Space::vop3, opcode)) return;

  in_.src[0] = source(extended ? reg::v0 + field(dword(1), 7, 0) : first, op_->src[0]);
  in_.src[1] = source(reg::v0 + field(word, 16, 9), op_->src[1]);
  if (op_->src[2] == Type::mask) in_.src[2] = source(reg::vcc, Type::mask);
  if (op_->has(kLiteralSecond | kLiteralThird)) in_.src[2] = literal(op_->src[2]);
  if (op_->has(kLiteralSecond)) std::swap(in_.src[1], in_.src[2]);
  in_.flag = scalar_result(reg::vcc, op_->flag);
  if (has_destination) vector_destination(field(word, 24, 17));
  if (op_->has(kPacked)) {
    for (Operand& operand : in_.src) operand.part = Part::low, operand.second_part = Part::high;
  }
  if (extended && (!op_->kernel || op_->has(kPacked))) reject("it takes neither SDWA nor DPP");
  if (first == kSdwa) sdwa(!has_destination);
  if (first == kDpp) dpp();
}

void Decoder::sdwa(bool is_compare) {
  const u32 word = dword(1);
  const u32 codes[] = {field(word, 7, 0), field(dword(0), 16, 9)};
  const bool is_unary = field(dword(0), 31, 25) == 0x3f;
  allows_literal_ = false;
  for (u32 i = 0; i < (is_unary ? 1 : 2); ++i) {
    const u32 control = field(word, 23 + 8 * i, 16 + 8 * i);
    Operand& operand = in_.src[i];
    if (bit(control, 7)) operand = source(codes[i], op_->src[i]);
    if (field(control, 2, 0) > u32(Part::whole)) return reject("it selects a reserved part");
    operand.part = Part(field(control, 2, 0));
    operand.sext = bit(control, 3);
    operand.neg = bit(control, 4);
    operand.abs = bit(control, 5);
  }
  if (is_compare) {
    if (bit(word, 15)) in_.flag = scalar_result(field(word, 14, 8), Type::mask);
    return;
  }
  if (op_->has(kSelectsSourceOnly)) return;
  if (field(word, 10, 8) > u32(Part::whole) || field(word, 12, 11) > u32(Rest::preserve)) {
    return reject("it selects a reserved part");
  }
  // A 16-bit result fills a dword as it does without SDWA.
  if (const Part part = Part(field(word, 10, 8)); part != Part::whole) {
    in_.dst.part = part;
    in_.rest = Rest(field(word, 12, 11));
  }
  in_.clamp = bit(word, 13);
  in_.omod = field(word, 15, 14);
}

void Decoder::dpp() {
  const u32 word = dword(1);
  in_.dpp = {.control = field(word, 16, 8),
             .enabled = true,
             .zero_fill = bit(word, 19),
             .row_mask = u8(field(word, 31, 28)),
             .bank_mask = u8(field(word, 27, 24))};
  if (!is_dpp_control(in_.dpp.control)) reject("its DPP control is reserved");
  for (u32 i = 0; i < 2; ++i) {
    in_.src[i].neg = bit(word, 20 + 2 * i);
    in_.src[i].abs = bit(word, 21 + 2 * i);
  }
}

void Decoder::vop3() {
  const u64 word = wide();
  allows_literal_ = false;
  if (!select(Space::vop3, field(word, 25, 16))) return;
  if (op_->has(kLiteralSecond | kLiteralThird | kPacked)) return reject("it has no VOP3 form");
  for (u32 i = 0; i < 3; ++i) in_.src[i] = source(field(word, 40 + 9 * i, 32 + 9 * i), op_->src[i]);
  if (op_->src[3] == Type::mask) in_.src[3] = source(reg::vcc, Type::mask);
  vector_destination(field(word, 7, 0));

  // With two results (VOP3B), the second takes the place of ABS and OPSEL.
  const bool two_results = op_->flag != Type::none && op_->dst != Type::none;
  in_.flag = scalar_result(two_results ? field(word, 14, 8) : field(word, 7, 0), op_->flag);
  const u32 abs = two_results ? 0 : field(word, 10, 8), neg = field(word, 63, 61);
  in_.op_sel = two_results ? 0 : field(word, 14, 11);
  if (op_->has(kTruthTable)) {
    in_.immediate = field(word, 60, 59) << 6 | abs << 3 | neg;
  } else {
    in_.clamp = bit(word, 15);
    in_.omod = field(word, 60, 59);
    for (u32 i = 0; i < 3; ++i) {
      in_.src[i].abs = bit(abs, i);
      in_.src[i].neg = bit(neg, i);
    }
  }
  for (u32 i = 0; i < 3; ++i) {
    if (is_16_bit(op_->src[i]) && bit(in_.op_sel, i)) in_.src[i].part = Part::high;
  }
  if (is_16_bit(op_->dst) && bit(in_.op_sel, 3)) {
    in_.dst.part = Part::high;
    in_.rest = Rest::preserve;
  }
}

void Decoder::vop3p() {
  const u64 word = wide();
  allows_literal_ = false;
  if (field(word, 22, 16) == kLoadScale) return scaled_mfma();
  if (!select(Space::vop3p, field(word, 22, 16))) return;
  if (op_->matrix) return mfma();

  const u32 op_sel = field(word, 13, 11), op_sel_hi = field(word, 60, 59) | bit(word, 14) << 2;
  const u32 neg = field(word, 63, 61), neg_hi = field(word, 10, 8);
  const bool pairs = op_->has(kPacked) && !is_16_bit(op_->dst);
  for (u32 i = 0; i < 3 && op_->src[i] != Type::none; ++i) {
    const u32 code = field(word, 40 + 9 * i, 32 + 9 * i);
    const bool is_half = op_->has(kMixed) && bit(op_sel_hi, i);
    Operand& operand = in_.src[i] = source(code, is_half ? Type::float16 : op_->src[i]);
    if (pairs && operand.is_register()) {
      operand = source(code, Type::uint64);
      operand.type = op_->src[i];
    }
    if (op_->has(kPacked) || is_half) operand.part = half_of(bit(op_sel, i));
    operand.second_part = half_of(bit(op_sel_hi, i));
    operand.neg = bit(neg, i);
    (op_->has(kMixed) ? operand.abs : operand.second_neg) = bit(neg_hi, i);
  }
  vector_destination(field(word, 7, 0));
  if (pairs) in_.dst = vectors(field(word, 7, 0), 2, false, op_->dst);
  in_.clamp = bit(word, 15);
}

// Decodes the last 64 bits of the instruction.
void Decoder::mfma() {
  const u64 word = join(dword(in_.size / 4 - 2), dword(in_.size / 4 - 1));
  const MatrixShape& shape = *op_->matrix;
  in_.cbsz = field(word, 10, 8);
  in_.abid = field(word, 14, 11);
  in_.blgp = field(word, 63, 61);
  if (const char* problem = check_modifiers(shape, in_)) return reject(problem);
  const bool accumulator = bit(word, 15);
  in_.dst = vectors(field(word, 7, 0), shape.result_dwords(), accumulator);
  for (u32 i = 0; i < 3; ++i) {
    const u32 code = field(word, 40 + 9 * i, 32 + 9 * i);
    if (code < reg::v0) {
      in_.src[i] = source(code, shape.a == Element::f64 ? Type::float64 : Type::float32);
      if (i < 2 || in_.src[i].reg != reg::constant) reject("its operands must be vector registers");
    } else if (i < 2) {
      in_.src[i] = vectors(code - reg::v0, input_dwords(shape, in_, i), bit(word, 59 + i));
    } else {
      in_.src[i] = vectors(code - reg::v0, shape.result_dwords(), accumulator);
    }
  }
}

// Section 7.2.1: 64 bits that name the block scales, and then the MFMA.
void Decoder::scaled_mfma() {
  const u64 word = in_.encoding;
  dword(3);
  if (!select(Space::vop3p, field(dword(2), 22, 16))) return;
  if (!op_->matrix || op_->matrix->a != Element::f8f6f4) return reject("it cannot be scaled");
  in_.mnemonic = op_->matrix->size == 16 ? "v_mfma_scale_f32_16x16x128_f8f6f4"
                                         : "v_mfma_scale_f32_32x32x64_f8f6f4";
  mfma();
  for (u32 i = 0; i < 2; ++i) {
    const u32 code = field(word, 40 + 9 * i, 32 + 9 * i);
    Operand& scale = in_.src[3 + i] = source(code, Type::float32);
    scale.part = Part(bit(word, 11 + i) | bit(word, 59 + i) << 1);
    if (code >= 240 && code <= 248) {  // Of an inline float, only the exponent counts.
      scale.value = field(scale.value, 30, 23);
      scale.part = Part::byte0;
    }
  }
}

}  // namespace emu::gfx9
