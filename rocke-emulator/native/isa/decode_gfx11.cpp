// The control and memory encodings of GFX11 and GFX12.
#include "isa/decode_gfx11.h"

namespace emu::gfx11 {
namespace {

constexpr Space kSegments[] = {Space::flat, Space::scratch, Space::global};
constexpr u32 kModeRegister = 1, kFirstTypedBuffer = 128;

}  // namespace

Instruction Decoder::decode() {
  dispatch();
  if (target_.is_gfx1250()) follow_banks();
  return finish();
}

void Decoder::dispatch() {
  const u32 word = dword(0);
  if (field(word, 31, 25) == 0x3f) {
    // VOP1 has room for opcodes that would land among those which only VOP3 has.
    return bit(word, 16) ? reject("its opcode is unknown") : vop(384 + field(word, 15, 9), true);
  }
  if (field(word, 31, 25) == 0x3e) return vop(field(word, 24, 17), false);
  if (!bit(word, 31)) return vop(256 + field(word, 30, 25), true);
  switch (field(word, 31, 23)) {
    case 0x17d: return sop1();
    case 0x17e: return sopc();
    case 0x17f: return control();
  }
  if (field(word, 31, 28) == 0xb) return scalar_immediate();
  if (field(word, 31, 30) == 2) return sop2();
  const bool is_gfx12 = target_.since(Generation::gfx12), draws = !target_.is_gfx1250();
  switch (field(word, 31, 26)) {
    case 0x31:
      if (is_gfx12) return vbuffer();
      break;
    case 0x32: return vopd();
    case 0x33:
      if (field(word, 25, 24) == 0) return vop3p();
      if (field(word, 25, 24) == 3 && !draws) return vopd();
      if (field(word, 25, 24) != 3 && draws) return graphics("interpolation", bit(word, 24) + 1);
      break;
    case 0x34:
      if (is_gfx12) return graphics(draws ? "image instructions" : "tensor instructions", 3);
      break;
    case 0x35: return vop3();
    case 0x36: return lds();
    case 0x37:
      if (!is_gfx12) return flat();
      break;
    case 0x38:
      if (!is_gfx12) return mubuf();
      break;
    case 0x39:
      if (is_gfx12 && draws) return graphics("image instructions", 3);
      break;
    case 0x3a:
      if (!is_gfx12) return graphics("typed buffer instructions", 2);
      break;
    case 0x3b:
      if (is_gfx12) return vflat();
      break;
    case 0x3c:
      if (!is_gfx12) return graphics("image instructions", 2 + bit(word, 0));
      break;
    case 0x3d: return smem();
    case 0x3e:
      if (draws) return graphics("exports", 2);
      break;
  }
  reject("no encoding begins so");
}

// A whole encoding that is not implemented.
void Decoder::graphics(const char* name, u32 dwords) {
  dword(dwords - 1);
  in_.mnemonic = name;
}

// The banks are followed through the code as it is laid out, and a jump checks that they are the
// same at both of its ends. LLVM returns to the first banks before every branch.
void Decoder::follow_banks() {
  const std::string_view name = in_.mnemonic;
  if (name == "s_set_vgpr_msb") next_banks_ = std::rotl(u8(in_.immediate), 2);
  if (name == "s_endpgm" || name == "s_branch" || name == "s_set_pc_i64") next_banks_ = 0;
  if (!name.starts_with("s_setreg") || field(in_.immediate, 5, 0) != kModeRegister) return;
  const u32 first = field(in_.immediate, 10, 6), last = first + field(in_.immediate, 15, 11);
  if (name == "s_setreg_imm32_b32" && (first == 0 || first > 19 || last < 12)) {
    // Whatever field it names, LLVM takes it to set the banks from these bits of the literal.
    next_banks_ = field(in_.src[0].value, 19, 12);
  } else if (first <= 19 && last >= 12) {
    lack("on the banks of the VGPRs");
  }
}

Operand Decoder::banked(Operand operand, Slot slot) {
  if (!operand.is_vector()) return operand;
  operand.reg += 256 * field(in_.vgpr_banks, 2 * slot + 1, 2 * slot);
  if (operand.reg + operand.dwords > reg::end)
    reject("it names vector registers that do not exist");
  return operand;
}

void Decoder::control() {
  if (!sopp() || op_->kind != Kind::wait) return;
  const u32 counts = u16(in_.immediate);
  const bool is_combined = in_.mnemonic == "s_waitcnt";
  if (in_.mnemonic == "s_wait_idle" || (is_combined && target_.since(Generation::gfx12))) {
    in_.waits.fill(0);
  } else if (is_combined) {
    in_.waits[kVectorQueue] = field(counts, 15, 10);
    wait_for_lgkm(field(counts, 9, 4));
  } else {
    split_wait(counts);
  }
}

// No register and no place in memory depends on the counters that are not named here.
void Decoder::split_wait(u32 counts) {
  const std::string_view name = in_.mnemonic;
  const u8 count = field(counts, 5, 0);
  if (name == "s_wait_loadcnt" || name == "s_waitcnt_vmcnt") in_.waits[kVectorQueue] = count;
  if (name == "s_wait_loadcnt_dscnt") in_.waits[kVectorQueue] = field(counts, 13, 8);
  if (name == "s_wait_storecnt" || name == "s_waitcnt_vscnt") in_.waits[kStoreQueue] = count;
  if (name == "s_wait_storecnt_dscnt") in_.waits[kStoreQueue] = field(counts, 13, 8);
  if (name.ends_with("_dscnt")) in_.waits[kLdsQueue] = count;
  if (name == "s_wait_asynccnt") in_.waits[kAsyncQueue] = count;
  if (name == "s_wait_kmcnt" && count % 32 == 0) in_.waits[kScalarQueue] = 0;
  if (name == "s_waitcnt_lgkmcnt") wait_for_lgkm(count);
}

void Decoder::scalar_immediate() {
  sopk();
  if (!op_ || op_->kind != Kind::wait) return;
  if (field(dword(0), 22, 16) != kNull) return lack("with a count in a register");
  split_wait(in_.immediate);
}

void Decoder::smem() {
  const u64 word = wide();
  const bool is_gfx12 = target_.since(Generation::gfx12);
  if (!select(Space::smem, is_gfx12 ? field(word, 18, 13) : field(word, 25, 18))) return;
  if (!op_->has(kLoads)) return;
  in_.dst = scalars(field(word, 12, 6), (op_->bytes + 3) / 4);
  if (2 * field(word, 5, 0) == kNull) return reject("its base is NULL");
  in_.src[kBase] = scalars(2 * field(word, 5, 0), op_->has(kBuffer) ? 4 : 2);
  in_.src[kScalarOffset] = source(field(word, 63, 57), Type::uint32);
  in_.immediate = sign_extend(word >> 32, is_gfx12 ? 24 : 21);
  if (target_.is_gfx1250() && bit(word, 56) && !op_->has(kBuffer)) in_.offset_scale = op_->bytes;
}

// Puts the registers in their banks, and marks the half that a narrow access uses.
void Decoder::place_memory_operands(Slot data) {
  in_.src[kAddress] = banked(in_.src[kAddress], kSrc0);
  in_.src[kData] = banked(in_.src[kData], data);
  in_.src[kSecondData] = banked(in_.src[kSecondData], kSrc2);
  in_.dst = banked(in_.dst, kDst);
  const Part half = half_of(op_->has(kHighHalf));
  if (op_->has(kStores) && op_->bytes <= 2) in_.src[kData].part = half;
  // With its ECC, gfx1250 writes the whole register.
  if (op_->has(kKeepsHalf) && !target_.is_gfx1250()) in_.dst.part = half;
}

void Decoder::lds() {
  const u32 word = dword(0);
  ds(field(word, 25, 18), bit(word, 17), false);
  if (op_) place_memory_operands(kSrc1);
}

void Decoder::buffer_operands(u32 address, u32 data, u32 resource, u32 offset,
                              bool atomic_returns) {
  allows_literal_ = false;
  if (resource >= kNull) reject("it has no buffer resource");
  in_.src[kAddress] = vectors(address, in_.has_offset + in_.has_index);
  in_.src[kBase] = scalars(resource, 4);
  in_.src[kScalarOffset] = source(offset, Type::uint32);
  memory_data(data, data, false, atomic_returns);
  place_memory_operands(kDst);
}

void Decoder::mubuf() {
  const u64 word = wide();
  if (!select(Space::buffer, field(word, 25, 18)) || op_->bytes == 0) return;
  if (bit(word, 53)) lack("with TFE");
  in_.immediate = field(word, 11, 0);
  in_.has_offset = bit(word, 54);
  in_.has_index = bit(word, 55);
  in_.has_scope = bit(word, 14);
  buffer_operands(field(word, 39, 32), field(word, 47, 40), 4 * field(word, 52, 48),
                  field(word, 63, 56), bit(word, 14));
}

void Decoder::vbuffer() {
  const u64 word = wide();
  const u32 last = dword(2), opcode = field(word, 21, 14);
  if (opcode >= kFirstTypedBuffer && !target_.is_gfx1250())
    return graphics("typed buffer instructions", 3);
  if (!select(Space::buffer, opcode) || op_->bytes == 0) return;
  if (bit(word, 22)) lack("with TFE");
  if (bit(last, 31)) reject("its offset is negative");
  in_.immediate = field(last, 31, 8);
  in_.has_offset = bit(word, 62);
  in_.has_index = bit(word, 63);
  in_.has_scope = field(word, 51, 50) != 0;
  buffer_operands(field(last, 7, 0), field(word, 39, 32), field(word, 49, 41), field(word, 6, 0),
                  bit(word, 52));
}

void Decoder::flat_address(Space segment, u32 vector, u32 scalar, bool scratch_has_vector) {
  const bool has_base =
      scalar != kNull && scalar != 0x7f && (segment != Space::flat || target_.is_gfx1250());
  if (segment == Space::scratch) {
    in_.src[kAddress] = vectors(vector, scratch_has_vector);
    in_.src[kBase] = scalars(scalar, has_base);
  } else {
    in_.src[kAddress] = vectors(vector, has_base ? 1 : 2);
    in_.src[kBase] = scalars(scalar, has_base ? 2 : 0);
  }
}

void Decoder::flat() {
  const u64 word = wide();
  if (field(word, 17, 16) == 3) return reject("its segment is reserved");
  const Space segment = kSegments[field(word, 17, 16)];
  if (!select(segment, field(word, 24, 18)) || op_->bytes == 0) return;
  in_.immediate = segment == Space::flat ? field(word, 11, 0) : sign_extend(word, 13);
  in_.has_scope = bit(word, 14);
  flat_address(segment, field(word, 39, 32), field(word, 54, 48), bit(word, 55));
  memory_data(field(word, 47, 40), field(word, 63, 56), false, bit(word, 14));
  place_memory_operands(kSrc1);
}

void Decoder::vflat() {
  const u64 word = wide();
  const u32 last = dword(2);
  if (field(word, 25, 24) == 3) return reject("its segment is reserved");
  const Space segment = kSegments[field(word, 25, 24)];
  if (!select(segment, field(word, 21, 14)) || op_->bytes == 0) return;
  in_.immediate = sign_extend(last >> 8, 24);
  in_.has_scope = field(word, 51, 50) != 0;
  flat_address(segment, field(last, 7, 0), field(word, 6, 0), bit(word, 49));
  if (target_.is_gfx1250() && in_.src[kAddress].dwords == 1) {
    in_.signed_offset = true;
    if (bit(word, 48)) in_.offset_scale = op_->bytes;
  }
  if (op_->has(kAsync)) {
    in_.to_lds = true;
    in_.src[kData] = vectors(field(word, 39, 32), 1);
    return place_memory_operands(kDst);
  }
  memory_data(field(word, 62, 55), field(word, 39, 32), false, bit(word, 52));
  place_memory_operands(kSrc1);
}

}  // namespace emu::gfx11
