// Operands, and the scalar ALU and LDS encodings.
#include "isa/decoder.h"

#include <algorithm>

#include "base/fault.h"
#include "base/floats.h"
#include "machine/wave.h"
#include "semantics/table.h"

namespace emu {
namespace {

void refuse_illegal(Wave& wave, const Instruction& in) {
  fail(FaultKind::illegal_instruction, "the instruction ", Hex{in.encoding}, " is not legal on ",
       wave.env->target->name, ": ", in.problem);
}

void refuse_unimplemented(Wave&, const Instruction& in) {
  fail(FaultKind::unsupported_instruction, "the emulator does not implement ", in.mnemonic,
       in.problem ? " " : "", in.problem ? in.problem : "");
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

DecoderBase::DecoderBase(const Target& target, std::span<const u8> code)
    : target_(target), code_(code) {
  in_.encoding = dword(0);
  in_.mnemonic = "(unknown)";
}

Instruction DecoderBase::finish() {
  if (in_.problem) {
    in_.run = refuse_illegal;
  } else if (lacked_ || !op_) {
    in_.run = refuse_unimplemented;
    in_.problem = lacked_;
  } else {
    in_.op = op_;
    in_.run = in_.dual ? run_dual : op_->run;
    in_.kind = op_->kind;
    in_.queue = queue();
  }
  return in_;
}

Queue DecoderBase::queue() const {
  if (op_->has(kUncounted)) return kQueues;
  switch (op_->kind) {
    case Kind::lds: return kLdsQueue;
    case Kind::smem: return kScalarQueue;
    case Kind::vmem:
      if (op_->has(kAsync)) return kAsyncQueue;
      // After GFX9, what returns no data has a counter of its own, on which no register depends.
      return target_.is_gfx9() || !op_->has(kStores) || in_.dst.present() ? kVectorQueue
                                                                          : kStoreQueue;
    default: return kQueues;
  }
}

bool DecoderBase::select(Space space, u32 number) {
  const Opcode& opcode = find_opcode(target_, space, number);
  if (opcode.mnemonic.empty()) {
    reject("its opcode is unknown");
    return false;
  }
  in_.mnemonic = opcode.mnemonic;
  if (!opcode.on_target) reject("the target lacks it");
  op_ = opcode.semantics;
  return op_ != nullptr;
}

void DecoderBase::reject(const char* problem) {
  if (!in_.problem) in_.problem = problem;
}

void DecoderBase::lack(const char* form) { lacked_ = form; }

u32 DecoderBase::dword(u32 index) {
  const u32 end = 4 * (index + 1);
  in_.size = std::max<u32>(in_.size, end);
  if (end <= code_.size()) return load<u32>(&code_[end - 4]);
  reject("the code ends inside it");
  return 0;
}

void DecoderBase::size_for(u32 code) {
  const bool has_64_bits = code == kLiteral64 && target_.is_gfx1250();
  if (code != kLiteral && !has_64_bits) return;
  wide();
  dword(literal_at_ + has_64_bits);
}

Operand DecoderBase::constant(u64 value, Type type) const {
  return {.reg = reg::constant, .dwords = u8(size_of(type)), .type = type, .value = value};
}

Operand DecoderBase::source(u32 code, Type type) {
  if (type == Type::none) return {};
  if (code >= reg::v0) {
    if (type == Type::mask) reject("a lane mask must be in scalar registers");
    return vectors(code - reg::v0, size_of(type), false, type);
  }
  if (code == kNull && !target_.is_gfx9()) return constant(0, type);
  if (code < reg::scalar_count) return scalars(code, size_of(type), type);
  if (code <= 192) return constant(code - 128, type);
  if (code <= 208) return constant(192 - i64{code}, type);
  if (is_inline_float(code)) return constant(inline_float(code - 240, type), type);
  if (code == kLiteral && allows_literal_) return literal(type);
  return special_source(code, type);
}

Operand DecoderBase::special_source(u32 code, Type type) {
  if (target_.is_gfx1250()) {
    if (code == kLiteral64 && literal_at_ == 1) return literal(type, true);
    // The two halves of the base of the wave's scratch, as a flat address.
    if (code == 230 || (code == 231 && size_of(type) == 2))
      return constant(join(0, kScratchAperture), type);
    if (code == 231) return constant(kScratchAperture, type);
  }
  if (code >= 235 && code <= (target_.is_gfx1250() ? 236 : 238)) {
    // The bases and limits of the apertures.
    const u32 aperture = code <= 236 ? kLdsAperture : kScratchAperture;
    return constant(join(code % 2 ? 0 : ~0u, aperture), type);
  }
  if (code >= (target_.is_gfx9() ? reg::vccz : reg::scc) && code <= reg::scc)
    return {u16(code), u8(size_of(type)), type};
  reject("it has a reserved operand");
  return {};
}

// Section 6.2.1.1 of the CDNA4 ISA says how a literal grows to 64 bits.
Operand DecoderBase::literal(Type type, bool has_64_bits) {
  const u64 value = dword(literal_at_);
  if (has_64_bits) return constant(join(value, dword(literal_at_ + 1)), type);
  if (type == Type::float64) return constant(value << 32, type);
  return constant(type == Type::int64 ? sign_extend(value, 32) : value, type);
}

Operand DecoderBase::scalars(u32 first, u32 dwords, Type type) {
  if (dwords == 0) return {};
  if (first + dwords > reg::scalar_count) reject("it names scalar registers that do not exist");
  if (target_.is_gfx9()) return {u16(first), u8(dwords), type};
  // GFX11 puts NULL where M0 was, and M0 after it.
  if (first == kNull) return {reg::discard, 1, type};
  return {u16(first == kNull + 1 ? reg::m0 : first), u8(dwords), type};
}

Operand DecoderBase::scalar_result(u32 first, Type type) {
  return scalars(first, size_of(type), type);
}

Operand DecoderBase::vectors(u32 index, u32 dwords, bool accumulator, Type type) {
  if (dwords == 0) return {};
  if (index + dwords > (target_.is_gfx9() ? 256 : target_.vector_registers))
    reject("it names vector registers that do not exist");
  return {u16((accumulator ? reg::a0 : reg::v0) + index), u8(dwords), type};
}

void DecoderBase::sop2() {
  const u32 word = dword(0);
  size_for(field(word, 7, 0));
  size_for(field(word, 15, 8));
  if (!select(Space::sop2, field(word, 29, 23))) return;
  in_.dst = scalar_result(field(word, 22, 16), op_->dst);
  in_.src[0] = source(field(word, 7, 0), op_->src[0]);
  in_.src[1] = source(field(word, 15, 8), op_->src[1]);
  if (op_->has(kTied)) in_.src[2] = source(field(word, 22, 16), op_->src[2]);
  if (op_->has(kLiteralSecond | kLiteralThird)) in_.src[2] = literal(op_->src[2]);
  if (op_->has(kLiteralSecond)) std::swap(in_.src[1], in_.src[2]);
}

// The one register is the destination, the first source, or both. The immediate is the last source.
void DecoderBase::sopk() {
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

void DecoderBase::sop1() {
  const u32 word = dword(0);
  size_for(field(word, 7, 0));
  if (!select(Space::sop1, field(word, 15, 8))) return;
  in_.dst = scalar_result(field(word, 22, 16), op_->dst);
  in_.src[0] = source(field(word, 7, 0), op_->src[0]);
  in_.immediate = field(word, 7, 0);
  if (op_->has(kHighHalf)) in_.src[0].part = Part::high;
  if (op_->has(kTied)) in_.src[1] = in_.dst;
}

void DecoderBase::sopc() {
  const u32 word = dword(0);
  if (!select(Space::sopc, field(word, 22, 16))) return;
  in_.src[0] = source(field(word, 7, 0), op_->src[0]);
  in_.src[1] = source(field(word, 15, 8), op_->src[1]);
  in_.immediate = field(word, 15, 8);
}

bool DecoderBase::sopp() {
  const u32 word = dword(0);
  if (!select(Space::sopp, field(word, 22, 16))) return false;
  in_.immediate = i16(word);
  if (op_->src[0] == Type::mask) in_.src[0] = source(op_->variant, Type::mask);
  return true;
}

// Scalar loads share this counter, but whichever of them are outstanding, no more than `count` LDS
// operations are.
void DecoderBase::wait_for_lgkm(u32 count) {
  in_.waits[kLdsQueue] = count;
  if (count == 0) in_.waits[kScalarQueue] = 0;
}

void DecoderBase::ds(u32 opcode, bool global_share, bool accumulator) {
  const u64 word = wide();
  if (!select(Space::ds, opcode)) return;
  if (global_share && target_.generation == Generation::gfx11) return lack("on the GDS");
  if (global_share) reject("there is no global data share");
  const bool two_addresses = op_->has(kTwoAddresses);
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

void DecoderBase::memory_data(u32 data, u32 result, bool accumulator, bool atomic_returns) {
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

}  // namespace emu
