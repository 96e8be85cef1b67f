// Operands, and the scalar and memory encodings of GFX9.
#include "isa/decode_gfx9.h"

#include <algorithm>

#include "base/fault.h"
#include "base/floats.h"
#include "machine/wave.h"

namespace emu::gfx9 {
namespace {

constexpr u32 kLiteral = 255, kNoScalarAddress = 0x7f;

void refuse_illegal(Wave& wave, const Instruction& in) {
  fail(FaultKind::illegal_instruction, "the instruction ", Hex{in.encoding}, " is not legal on ",
       wave.env->target->name, ": ", in.problem);
}

void refuse_unimplemented(Wave&, const Instruction& in) {
  fail(FaultKind::unsupported_instruction, "the emulator does not implement ", in.mnemonic);
}

Operand constant(u64 value, Type type) {
  return {.reg = reg::constant, .dwords = u8(dwords_of(type)), .type = type, .value = value};
}

u64 inline_float(u32 index, Type type) {
  constexpr double kInverseTwoPi = bit_cast<double>(0x3fc45f306dc9c882);
  constexpr double kValues[] = {0.5, -0.5, 1, -1, 2, -2, 4, -4, kInverseTwoPi};
  const double value = kValues[index];
  if (type == Type::float16 || type == Type::float16x2) return to_f16(value);
  if (type == Type::bfloat16 || type == Type::bfloat16x2) return bit_cast<u32>(float(value)) >> 16;
  return dwords_of(type) == 2 ? bit_cast<u64>(value) : bit_cast<u32>(float(value));
}

}  // namespace

Instruction decode(const Target& target, std::span<const u8> code) {
  return Decoder(target, code).decode();
}

Decoder::Decoder(const Target& target, std::span<const u8> code) : target_(target), code_(code) {
  in_.encoding = dword(0);
  in_.mnemonic = "(unknown)";
}

Instruction Decoder::decode() {
  dispatch();
  if (in_.problem || !op_) {
    in_.run = in_.problem ? refuse_illegal : refuse_unimplemented;
  } else {
    in_.op = op_;
    in_.run = op_->run;
    in_.kind = op_->kind;
  }
  return in_;
}

void Decoder::dispatch() {
  const u32 word = dword(0);
  if (field(word, 31, 25) == 0x3f) {
    // VOP1 has room for opcodes that would land among those which only VOP3 has.
    return bit(word, 16) ? reject("its opcode is unknown") : vop(320 + field(word, 15, 9), true);
  }
  if (field(word, 31, 25) == 0x3e) return vop(field(word, 24, 17), false);
  if (!bit(word, 31)) return vop(256 + field(word, 30, 25), true);
  switch (field(word, 31, 23)) {
    case 0x17d: return sop1();
    case 0x17e: return sopc();
    case 0x17f: return sopp();
    case 0x1a7: return vop3p();
  }
  if (field(word, 31, 28) == 0xb) return sopk();
  if (field(word, 31, 30) == 2) return sop2();
  switch (field(word, 31, 26)) {
    case 0x30: return smem();
    case 0x34: return vop3();
    case 0x36: return ds();
    case 0x37: return flat();
    case 0x38: return mubuf();
    case 0x3a:
      wide();
      in_.mnemonic = "typed buffer instructions";
      return;
    default: reject("no encoding begins so");
  }
}

bool Decoder::select(Space space, u32 number) {
  const Opcode& opcode = find_opcode(space, number);
  if (opcode.mnemonic.empty()) {
    reject("its opcode is unknown");
    return false;
  }
  in_.mnemonic = opcode.mnemonic;
  if (!opcode.only_on.empty() && opcode.only_on != target_.name) reject("the target lacks it");
  op_ = opcode.semantics;
  return op_ != nullptr;
}

void Decoder::reject(const char* problem) {
  if (!in_.problem) in_.problem = problem;
}

u32 Decoder::dword(u32 index) {
  const u32 end = 4 * (index + 1);
  in_.size = std::max<u32>(in_.size, end);
  if (end <= code_.size()) return load<u32>(&code_[end - 4]);
  reject("the code ends inside it");
  return 0;
}

Operand Decoder::source(u32 code, Type type) {
  if (type == Type::none) return {};
  const u32 dwords = dwords_of(type);
  if (code >= reg::v0) {
    if (type == Type::mask) reject("a lane mask must be in scalar registers");
    return vectors(code - reg::v0, dwords, false, type);
  }
  if (code < reg::scalar_count) return scalars(code, dwords, type);
  if (code <= 192) return constant(code - 128, type);
  if (code <= 208) return constant(192 - i64{code}, type);
  if (code >= 235 && code <= 238) {  // The bases and limits of the apertures.
    const u32 aperture = code <= 236 ? kLdsAperture : kScratchAperture;
    return constant(join(code % 2 ? 0 : ~0u, aperture), type);
  }
  if (code >= 240 && code <= 248) return constant(inline_float(code - 240, type), type);
  if (code >= reg::vccz && code <= reg::scc) return {u16(code), u8(dwords), type};
  if (code == kLiteral && allows_literal_) return literal(type);
  reject("it has a reserved operand");
  return {};
}

// Section 6.2.1.1 says how a literal grows to 64 bits.
Operand Decoder::literal(Type type) {
  const u64 value = dword(1);
  if (type == Type::float64) return constant(value << 32, type);
  return constant(type == Type::int64 ? sign_extend(value, 32) : value, type);
}

Operand Decoder::scalars(u32 first, u32 dwords, Type type) {
  if (dwords == 0) return {};
  if (first + dwords > reg::scalar_count) reject("it names scalar registers that do not exist");
  return {u16(first), u8(dwords), type};
}

Operand Decoder::vectors(u32 index, u32 dwords, bool accumulator, Type type) {
  if (dwords == 0) return {};
  if (index + dwords > 256) reject("it names vector registers that do not exist");
  return {u16((accumulator ? reg::a0 : reg::v0) + index), u8(dwords), type};
}

void Decoder::sop2() {
  const u32 word = dword(0);
  if (field(word, 7, 0) == kLiteral || field(word, 15, 8) == kLiteral) wide();
  if (!select(Space::sop2, field(word, 29, 23))) return;
  in_.dst = scalar_result(field(word, 22, 16), op_->dst);
  in_.src[0] = source(field(word, 7, 0), op_->src[0]);
  in_.src[1] = source(field(word, 15, 8), op_->src[1]);
}

// The one register is the destination, the first source, or both. The immediate is the last source.
void Decoder::sopk() {
  const u32 word = dword(0), index = field(word, 22, 16);
  in_.immediate = i16(word);
  if (!select(Space::sopk, field(word, 27, 23))) return;
  in_.dst = scalar_result(index, op_->dst);
  const u32 last = op_->src[1] != Type::none;
  if (last)
    in_.src[0] = op_->has(kLiteralSecond) ? literal(op_->src[0]) : source(index, op_->src[0]);
  const Type type = op_->src[last];
  if (type != Type::none)
    in_.src[last] = constant(type == Type::int32 ? i16(word) : u16(word), type);
}

void Decoder::sop1() {
  const u32 word = dword(0);
  if (field(word, 7, 0) == kLiteral) wide();
  if (!select(Space::sop1, field(word, 15, 8))) return;
  in_.dst = scalar_result(field(word, 22, 16), op_->dst);
  in_.src[0] = source(field(word, 7, 0), op_->src[0]);
  if (op_->has(kTied)) in_.src[1] = in_.dst;
}

void Decoder::sopc() {
  const u32 word = dword(0);
  if (!select(Space::sopc, field(word, 22, 16))) return;
  in_.src[0] = source(field(word, 7, 0), op_->src[0]);
  in_.src[1] = source(field(word, 15, 8), op_->src[1]);
  in_.immediate = field(word, 15, 8);
}

void Decoder::sopp() {
  const u32 word = dword(0);
  if (!select(Space::sopp, field(word, 22, 16))) return;
  in_.immediate = i16(word);
  if (op_->src[0] == Type::mask) in_.src[0] = scalars(op_->variant, 2, Type::mask);
  if (op_->kind == Kind::wait) {
    // A count at its maximum still proves something: a wave stalls before a counter overflows.
    in_.immediate = field(word, 3, 0) | field(word, 15, 14) << 4;
    in_.second_immediate = field(word, 11, 8);
  }
}

void Decoder::smem() {
  const u64 word = wide();
  if (!select(Space::smem, field(word, 25, 18))) return;
  in_.dst = scalars(field(word, 12, 6), op_->bytes / 4);
  if (!op_->has(kLoads)) return;
  in_.src[kBase] = scalars(2 * field(word, 5, 0), op_->has(kBuffer) ? 4 : 2);
  const bool has_immediate = bit(word, 17);
  if (has_immediate) in_.immediate = sign_extend(field(word, 52, 32), 21);
  if (bit(word, 14)) {
    in_.src[kScalarOffset] = scalars(field(word, 63, 57), 1);
  } else if (!has_immediate) {
    in_.src[kScalarOffset] = scalars(field(word, 38, 32), 1);
  }
}

void Decoder::ds() {
  const u64 word = wide();
  if (!select(Space::ds, field(word, 24, 17))) return;
  if (bit(word, 16)) reject("there is no global data share");
  const bool accumulator = bit(word, 25), two_addresses = op_->has(kTwoAddresses);
  const u32 dwords = (op_->bytes + 3) / 4;
  in_.immediate = two_addresses ? field(word, 7, 0) * op_->variant : field(word, 15, 0);
  if (two_addresses) in_.second_immediate = field(word, 15, 8) * op_->variant;
  if (!op_->has(kNoAddress)) in_.src[kAddress] = vectors(field(word, 39, 32), 1);
  if (op_->has(kStores)) {
    in_.src[kData] = vectors(field(word, 47, 40), dwords, accumulator);
    if (two_addresses || op_->has(kTwoValues)) {
      in_.src[kSecondData] = vectors(field(word, 55, 48), dwords, accumulator);
    }
  }
  if (op_->has(kLoads))
    in_.dst = vectors(field(word, 63, 56), dwords << two_addresses, accumulator);
}

void Decoder::memory_data(u32 data, u32 result, bool accumulator, bool atomic_returns) {
  const u32 dwords = (op_->bytes + 3) / 4;
  if (op_->has(kStores))
    in_.src[kData] = vectors(data, dwords << op_->has(kTwoValues), accumulator);
  if (in_.to_lds) {
    if (op_->has(kStores | kKeepsHalf) || op_->bytes == 8 || op_->bytes == 0 ||
        op_->bytes > target_.widest_load_to_lds) {
      reject("the target cannot do this with LDS as the destination");
    }
    in_.src[kData] = scalars(reg::m0, 1);
  } else if (op_->has(kLoads) && (atomic_returns || !op_->update)) {
    in_.dst = vectors(result, dwords, accumulator);
  }
}

void Decoder::mubuf() {
  const u64 word = wide();
  allows_literal_ = false;
  if (!select(Space::buffer, field(word, 24, 18)) || op_->bytes == 0) return;
  in_.immediate = field(word, 11, 0);
  in_.has_offset = bit(word, 12);
  in_.has_index = bit(word, 13);
  in_.to_lds = bit(word, 16);
  in_.src[kAddress] = vectors(field(word, 39, 32), in_.has_offset + in_.has_index);
  in_.src[kBase] = scalars(4 * field(word, 52, 48), 4);
  in_.src[kScalarOffset] = source(field(word, 63, 56), Type::uint32);
  memory_data(field(word, 47, 40), field(word, 47, 40), bit(word, 55), bit(word, 14));
}

void Decoder::flat() {
  const u64 word = wide();
  constexpr Space kSegments[] = {Space::flat, Space::scratch, Space::global};
  if (field(word, 15, 14) == 3) return reject("its segment is reserved");
  const Space segment = kSegments[field(word, 15, 14)];
  if (!select(segment, field(word, 24, 18))) return;
  const u32 vector = field(word, 39, 32), scalar = field(word, 54, 48);
  const bool has_base = segment != Space::flat && scalar != kNoScalarAddress;
  in_.immediate = segment == Space::flat ? field(word, 11, 0) : sign_extend(word, 13);
  in_.to_lds = op_->has(kToLds);
  if (segment == Space::scratch) {
    in_.src[kAddress] = vectors(vector, bit(word, 13));
    in_.src[kBase] = scalars(scalar, has_base);
  } else {
    in_.src[kAddress] = vectors(vector, has_base ? 1 : 2);
    in_.src[kBase] = scalars(scalar, has_base ? 2 : 0);
  }
  memory_data(field(word, 47, 40), field(word, 63, 56), bit(word, 55), bit(word, 16));
}

}  // namespace emu::gfx9
