// The encodings of GFX9, other than the vector ALU's and those that later generations keep.
#include "isa/decode_gfx9.h"

namespace emu::gfx9 {

constexpr u32 kNoScalarAddress = 0x7f;

Instruction Decoder::decode() {
  dispatch();
  return finish();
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
    case 0x17f: return control();
    case 0x1a7: return vop3p();
  }
  if (field(word, 31, 28) == 0xb) return sopk();
  if (field(word, 31, 30) == 2) return sop2();
  switch (field(word, 31, 26)) {
    case 0x30: return smem();
    case 0x34: return vop3();
    case 0x36: return ds(field(word, 24, 17), bit(word, 16), bit(word, 25));
    case 0x37: return flat();
    case 0x38: return mubuf();
    case 0x3a:
      wide();
      in_.mnemonic = "typed buffer instructions";
      return;
    default: reject("no encoding begins so");
  }
}

void Decoder::control() {
  const u32 word = dword(0);
  if (!sopp() || op_->kind != Kind::wait) return;
  // A count at its maximum still proves something: a wave stalls before a counter overflows.
  in_.waits[kVectorQueue] = field(word, 3, 0) | field(word, 15, 14) << 4;
  wait_for_lgkm(field(word, 11, 8));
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

void Decoder::mubuf() {
  const u64 word = wide();
  allows_literal_ = false;
  if (!select(Space::buffer, field(word, 24, 18)) || op_->bytes == 0) return;
  in_.immediate = field(word, 11, 0);
  in_.has_offset = bit(word, 12);
  in_.has_index = bit(word, 13);
  in_.to_lds = bit(word, 16);
  in_.has_scope = bit(word, 14) || bit(word, 15);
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
  in_.has_scope = bit(word, 16) || bit(word, 25);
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
