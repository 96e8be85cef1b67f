// The vector ALU and matrix encodings of GFX11 and GFX12.
#include "isa/decode_gfx11.h"
#include "semantics/wmma.h"

namespace emu::gfx11 {
namespace {

constexpr u32 kDpp8 = 233, kDpp8FromInactive = 234;
constexpr u32 kLoadScale = 0x35, kLoadScale16 = 0x3a;

bool is_dpp_control(u32 control) {
  if (control < 0x130) return control < 0x100 || control % 16 != 0;
  return control == 0x140 || control == 0x141 || (control >= 0x150 && control <= 0x16f);
}

}  // namespace

// Gives the instruction its size, and returns the code of the first source, which DPP moves.
u32 Decoder::first_source(u32 first) {
  size_for(first);
  if (first != kDpp && first != kDpp8 && first != kDpp8FromInactive) return first;
  allows_literal_ = false;
  wide();
  return reg::v0 + field(dword(literal_at_), 7, 0);
}

// `form` is the first source as it is encoded.
void Decoder::dpp(u32 form) {
  if (form != kDpp && form != kDpp8 && form != kDpp8FromInactive) return;
  if (!op_->kernel || op_->has(kScalarResult)) return lack("with DPP");
  const u32 word = dword(literal_at_);
  if (form != kDpp) {
    in_.dpp = {Dpp::kSelectsOf8 | word >> 8, true, true, form == kDpp8FromInactive, 15, 15};
    return;
  }
  in_.dpp = {.control = field(word, 16, 8),
             .enabled = true,
             .zero_fill = bit(word, 19),
             .reads_inactive = bit(word, 18),
             .row_mask = u8(field(word, 31, 28)),
             .bank_mask = u8(field(word, 27, 24))};
  if (!is_dpp_control(in_.dpp.control)) reject("its DPP control is reserved");
  // The manuals' table and their text disagree on what such a lane gets from beyond its row.
  if (in_.dpp.reads_inactive && in_.dpp.control > 0x100 && in_.dpp.control < 0x120)
    lack("with a row shift that fetches inactive lanes");
  for (u32 i = 0; i < 2 && literal_at_ == 1; ++i) {  // VOP3 and VOP3P have modifiers of their own.
    in_.src[i].neg = bit(word, 20 + 2 * i);
    in_.src[i].abs = bit(word, 21 + 2 * i);
  }
}

Operand Decoder::vector_source(u32 code, Type type, Slot slot) {
  // Section 4.1 of the CDNA5 ISA: an inline bf16 is the f32, of which OPSEL must pick the high
  // half.
  const bool is_f32 = type == Type::bfloat16 && is_inline_float(code);
  if (is_f32 && literal_at_ == 1) reject("an inline bf16 needs OPSEL, and so VOP3");
  Operand operand = banked(source(code, is_f32 ? Type::float32 : type), slot);
  if (!operand.present()) return operand;
  operand.type = type;
  if (is_16_bit(type)) operand.part = Part::low;
  if (type == Type::bfloat16x2 && is_inline_float(code)) operand.value *= 0x10001;
  // The manuals and LLVM disagree on what the halves of such a constant hold.
  const bool is_inline = operand.reg == reg::constant && code != kLiteral && operand.value != 0;
  if (type == Type::float16x2 && is_inline && !op_->has(kTied)) lack("with an inline constant");
  if (type > Type::mask && !operand.is_vector()) lack("with a wide scalar source");
  return operand;
}

// In the 32-bit encodings, the top bit of a 16-bit VGPR's number picks its half.
Operand Decoder::short_source(u32 code, Type type, Slot slot) {
  const bool high = is_16_bit(type) && code >= reg::v0 + 128;
  Operand operand = vector_source(code - 128 * high, type, slot);
  if (high) operand.part = Part::high;
  // With no OPSEL to do it, an inline constant fills both halves of a pair.
  const bool is_pair = type == Type::float16x2 || op_->has(kPacked);
  if (is_pair && operand.reg == reg::constant && code != kLiteral)
    operand.value = u16(operand.value) * 0x10001u;
  return operand;
}

void Decoder::vector_destination(u32 index, bool high) {
  if (op_->has(kScalarResult)) {
    in_.dst = scalar_result(index, op_->dst);
    return;
  }
  in_.dst = banked(vectors(index, dwords_of(op_->dst), false, op_->dst), kDst);
  if (is_16_bit(op_->dst) && !op_->has(kPacked)) {
    in_.dst.part = half_of(high);
    in_.rest = Rest::preserve;
  }
  if (op_->has(kTied)) {
    u32 last = op_->src.size() - 1;
    while (op_->src[last] == Type::none) --last;
    in_.src[last] = in_.dst;
    in_.src[last].type = op_->src[last];
  }
}

void Decoder::check_modifiers() {
  if (in_.clamp && op_->has(kNoClamp)) lack("with CLAMP");
  if (in_.omod && op_->dst != Type::float32) lack("with an output modifier");
  for (Operand& operand : in_.src) {
    if (operand.abs && has_two_halves(operand.type)) lack("with ABS");
    if ((operand.abs || operand.neg) && !op_->kernel) lack("with input modifiers");
  }
}

// VOP1, VOP2 and VOPC. Lane masks are implicit: they are VCC, but for the result of v_cmpx.
void Decoder::vop(u32 opcode, bool has_destination) {
  const u32 word = dword(0), first = first_source(field(word, 8, 0));
  if (!select(Space::vop3, opcode)) return;
  in_.src[0] = short_source(first, op_->src[0], kSrc0);
  in_.src[1] = short_source(reg::v0 + field(word, 16, 9), op_->src[1],
                            op_->has(kLiteralSecond) ? kSrc2 : kSrc1);
  if (op_->src[2] == Type::mask) in_.src[2] = source(reg::vcc, Type::mask);
  if (op_->has(kLiteralSecond | kLiteralThird))
    in_.src[2] = literal(op_->src[2], op_->src[2] == Type::float64);
  if (op_->has(kLiteralSecond)) std::swap(in_.src[1], in_.src[2]);
  in_.flag = scalar_result(op_->has(kWritesExec) ? reg::exec : reg::vcc, op_->flag);
  if (has_destination) {
    const bool high = is_16_bit(op_->dst) && !op_->has(kPacked) && bit(word, 24);
    vector_destination(field(word, 24, 17) - 128 * high, high);
  }
  if (op_->has(kPacked)) {
    // Its sources are whole registers, all 256 of them.
    if (first >= reg::v0) in_.src[0] = vector_source(first, op_->src[0], kSrc0);
    in_.src[1] = vector_source(reg::v0 + field(word, 16, 9), op_->src[1], kSrc1);
    for (Operand& operand : in_.src) operand.part = Part::low, operand.second_part = Part::high;
  }
  dpp(field(word, 8, 0));
  check_modifiers();
}

void Decoder::vop3() {
  const u64 word = wide();
  literal_at_ = 2;
  const u32 codes[] = {first_source(field(word, 40, 32)), field(word, 49, 41), field(word, 58, 50)};
  if (!select(Space::vop3, field(word, 25, 16))) {
    for (const u32 code : codes) size_for(code);
    return;
  }
  if (op_->has(kLiteralSecond | kLiteralThird | kPacked)) return reject("it has no VOP3 form");

  // With two results (VOP3SD), the second takes the place of ABS and OPSEL.
  const bool two_results = op_->flag != Type::none && op_->dst != Type::none;
  const u32 flag = two_results ? field(word, 14, 8) : field(word, 7, 0);
  in_.flag = scalar_result(op_->has(kWritesExec) ? reg::exec : flag, op_->flag);
  const u32 abs = two_results ? 0 : field(word, 10, 8), neg = field(word, 63, 61);
  in_.op_sel = two_results ? 0 : field(word, 14, 11);
  for (u32 i = 0; i < 3; ++i) {
    in_.src[i] = vector_source(codes[i], op_->src[i], Slot(kSrc0 + i));
    if (is_16_bit(op_->src[i])) in_.src[i].part = half_of(bit(in_.op_sel, i));
  }
  if (op_->src[3] == Type::mask) in_.src[3] = source(reg::vcc, Type::mask);
  vector_destination(field(word, 7, 0), bit(in_.op_sel, 3));
  if (op_->has(kTruthTable)) {
    in_.immediate = field(word, 60, 59) << 6 | abs << 3 | neg;
  } else {
    in_.clamp = bit(word, 15);
    in_.omod = field(word, 60, 59);
    for (u32 i = 0; i < 3; ++i) {
      in_.src[i].abs = bit(abs, i);
      in_.src[i].neg = bit(neg, i);
      in_.src[i].second_neg = bit(neg, i) && has_two_halves(op_->src[i]);
    }
  }
  dpp(field(word, 40, 32));
  check_modifiers();
}

void Decoder::vop3p() {
  const u64 word = wide();
  const u32 opcode = field(word, 23, 16);
  literal_at_ = 2;
  if (target_.is_gfx1250() && (opcode == kLoadScale || opcode == kLoadScale16))
    return scaled_wmma();
  const u32 codes[] = {first_source(field(word, 40, 32)), field(word, 49, 41), field(word, 58, 50)};
  if (!select(Space::vop3p, opcode)) {
    for (const u32 code : codes) size_for(code);
    return;
  }
  if (op_->wmma) return in_.size == 8 ? wmma() : reject("it takes neither a literal nor DPP");

  const u32 op_sel = field(word, 13, 11), op_sel_hi = field(word, 60, 59) | bit(word, 14) << 2;
  const u32 neg = field(word, 63, 61), neg_hi = field(word, 10, 8);
  const bool pairs = op_->has(kPacked) && !is_16_bit(op_->dst);
  if (op_->has(kSignsInNeg)) in_.immediate = neg;
  for (u32 i = 0; i < 3 && op_->src[i] != Type::none; ++i) {
    // The variant of a mixed instruction says whether its halves are bf16.
    const bool is_half = op_->has(kMixed) && bit(op_sel_hi, i);
    const Type type = !is_half ? op_->src[i] : op_->variant ? Type::bfloat16 : Type::float16;
    Operand& operand = in_.src[i] = vector_source(codes[i], type, Slot(kSrc0 + i));
    if (pairs && operand.is_register()) {
      operand = vector_source(codes[i], Type::uint64, Slot(kSrc0 + i));
      operand.type = type;
    }
    // Section 7.7.1 of the CDNA5 ISA: a scalar gives both halves of a pair the same 32 bits.
    const bool selects = !pairs || operand.is_vector();
    const bool two_parts = op_->has(kPacked) || has_two_halves(type);
    if (two_parts || is_half) operand.part = half_of(selects && bit(op_sel, i));
    if (two_parts) operand.second_part = half_of(selects && bit(op_sel_hi, i));
    const bool swizzled = i < 2 && (bit(op_sel, i) || !bit(op_sel_hi, i));
    if (swizzled && !two_parts && !op_->has(kMixed) && operand.is_register()) lack("with OPSEL");
    if (op_->has(kSignsInNeg)) continue;
    operand.neg = bit(neg, i);
    (two_parts ? operand.second_neg : operand.abs) = bit(neg_hi, i);
  }
  vector_destination(field(word, 7, 0), op_->has(kHighHalf));
  if (pairs) in_.dst = banked(vectors(field(word, 7, 0), 2, false, op_->dst), kDst);
  in_.clamp = bit(word, 15);
  dpp(field(word, 40, 32));
  check_modifiers();
}

void Decoder::dual_operation(const DualFields& fields, bool has_three_sources) {
  size_for(fields.src0);
  if (!select(Space::vopd, fields.opcode)) return;
  const bool has_literal = op_->has(kLiteralSecond | kLiteralThird);
  const bool has_third = op_->src[2] != Type::none && !op_->has(kTied) && !has_literal;
  if (has_three_sources ? has_literal : has_third && op_->src[2] != Type::mask)
    return reject("it has no such dual form");
  if (!has_three_sources && op_->has(kTruthTable)) return reject("it has no such dual form");

  in_.src[0] = short_source(fields.src0, op_->src[0], kSrc0);
  in_.src[1] =
      vector_source(reg::v0 + fields.src1, op_->src[1], op_->has(kLiteralSecond) ? kSrc2 : kSrc1);
  if (op_->src[2] == Type::mask) {
    in_.src[2] = source(has_three_sources ? fields.src2 : reg::vcc, Type::mask);
  } else if (op_->has(kTruthTable)) {
    in_.immediate = fields.src2;
    in_.src[2] = constant(0, op_->src[2]);
  } else if (has_third) {
    in_.src[2] = vector_source(reg::v0 + fields.src2, op_->src[2], kSrc2);
  } else if (has_literal) {
    in_.src[2] = literal(op_->src[2]);
  }
  if (op_->has(kLiteralSecond)) std::swap(in_.src[1], in_.src[2]);
  vector_destination(fields.dst, false);
  for (u32 i = 0; i < 3; ++i) in_.src[i].neg = bit(fields.neg, i);
}

// VOPD and VOPD3. This instruction is the X operation, and holds the Y one.
void Decoder::vopd() {
  const u64 word = wide();
  const bool three = field(word, 31, 24) == 0xcf;
  literal_at_ = 2;
  allows_literal_ = !three;
  DualFields x, y;
  if (three) {
    const u32 last = dword(2);
    x = {field(word, 23, 18), field(last, 7, 0),   field(word, 8, 0),
         field(word, 55, 48), field(word, 63, 56), field(word, 43, 41)};
    y = {field(word, 17, 12), field(last, 31, 24), field(word, 40, 32),
         field(last, 15, 8),  field(last, 23, 16), field(word, 46, 44)};
  } else {
    x = {field(word, 25, 22), field(word, 63, 56), field(word, 8, 0), field(word, 16, 9)};
    y = {field(word, 21, 17), field(word, 55, 49) << 1 | !bit(word, 56), field(word, 40, 32),
         field(word, 48, 41)};
  }
  Decoder second = *this;
  second.dual_operation(y, three);
  const Instruction& other = *(in_.dual = std::make_shared<const Instruction>(second.finish()));
  dual_operation(x, three);
  in_.size = std::max(in_.size, other.size);
  if (!other.op) return reject(other.problem ? other.problem : "its second opcode is unknown");
  if (in_.dst.reg < other.dst.reg + other.dst.dwords &&
      other.dst.reg < in_.dst.reg + in_.dst.dwords)
    reject("its two results overlap");
}

// Decodes the last 64 bits of the instruction.
void Decoder::wmma() {
  const u64 word = join(dword(in_.size / 4 - 2), dword(in_.size / 4 - 1));
  const WmmaShape& shape = *op_->wmma;
  allows_literal_ = false;
  in_.op_sel = field(word, 13, 11);
  in_.clamp = bit(word, 15);
  if (shape.a == WmmaElement::f8f6f4) {
    in_.cbsz = field(word, 13, 11);
    in_.blgp = field(word, 60, 59) | bit(word, 14) << 2;
    if (in_.cbsz > 4 || in_.blgp > 4) return reject("it names a reserved format");
  }
  in_.dst = banked(vectors(field(word, 7, 0), sum_dwords(target_, shape.d)), kDst);
  for (u32 i = 0; i < 3; ++i) {
    const u32 code = field(word, 40 + 9 * i, 32 + 9 * i);
    Operand& operand = in_.src[i];
    if (code >= reg::v0) {
      const u32 dwords =
          i < 2 ? input_dwords(target_, shape, in_, i) : sum_dwords(target_, shape.c);
      operand = banked(vectors(code - reg::v0, dwords), Slot(kSrc0 + i));
    } else {
      operand = source(code, shape.c);
      if (is_16_bit(shape.c)) operand.value = u16(operand.value) * 0x10001u;
      if (i < 2 || operand.reg != reg::constant) reject("its operands must be vector registers");
    }
    operand.neg = bit(word, 61 + i);
    (i < 2 ? operand.second_neg : operand.abs) = bit(word, 8 + i);
  }
  if (!takes_modifiers(shape, in_)) lack("with these modifiers");
}

// Section 7.12.6 of the CDNA5 ISA: 64 bits that name the block scales, and then the WMMA.
void Decoder::scaled_wmma() {
  const u64 word = in_.encoding;
  const bool per_16 = field(word, 23, 16) == kLoadScale16;
  dword(3);
  if (!select(Space::vop3p, field(dword(2), 23, 16))) return;
  if (!op_->wmma || op_->wmma->a != WmmaElement::f8f6f4) return reject("it cannot be scaled");
  in_.mnemonic =
      per_16 ? "v_wmma_scale16_f32_16x16x128_f8f6f4" : "v_wmma_scale_f32_16x16x128_f8f6f4";
  wmma();
  if (field(word, 9, 8) || field(word, 62, 61)) lack("with scales other than E8M0");
  for (u32 i = 0; i < 2; ++i) {
    const u32 code = field(word, 40 + 9 * i, 32 + 9 * i);
    Operand& scale = in_.src[3 + i] = source(code, per_16 ? Type::uint64 : Type::uint32);
    if (scale.reg == reg::constant) scale.value = 127;  // The inline zero stands for a scale of 1.
    if (scale.reg == reg::constant && code != 128) reject("its scale is a constant other than 0");
  }
  // Which half of the wave holds the scales of A, and of B.
  in_.immediate = bit(word, 11) | bit(word, 59) << 1;
}

}  // namespace emu::gfx11
