// The decoder of GFX11's encodings, and of GFX12's, which differ mostly in their memory
// instructions (chapter 15 of the RDNA3.5 and RDNA4 ISAs, and chapter 14 of CDNA5's).
#pragma once

#include "isa/decoder.h"

namespace emu::gfx11 {

class Decoder : DecoderBase {
 public:
  // `vgpr_banks` is MODE[19:12] as the code before leaves it, and is updated for the code after.
  Decoder(const Target& target, std::span<const u8> code, u8& vgpr_banks)
      : DecoderBase(target, code), next_banks_(vgpr_banks) {
    in_.vgpr_banks = vgpr_banks;
  }
  Instruction decode();

 private:
  // On gfx1250, each of these has its own bank of 256 VGPRs (section 3.3.2.3).
  enum Slot { kDst, kSrc0, kSrc1, kSrc2 };

  // One operation of a dual issue.
  struct DualFields {
    u32 opcode, dst, src0, src1, src2 = 0, neg = 0;
  };

  // One function an encoding. Each does nothing more if select() fails.
  void dispatch();
  void control();
  void scalar_immediate();
  void smem();
  void lds();
  void mubuf();
  void vbuffer();
  void flat();
  void vflat();
  void vop(u32 opcode, bool has_destination);
  void vop3();
  void vop3p();
  void vopd();
  void wmma();
  void scaled_wmma();

  void graphics(const char* name, u32 dwords);
  void split_wait(u32 counts);
  void follow_banks();
  void buffer_operands(u32 address, u32 data, u32 resource, u32 offset, bool atomic_returns);
  void flat_address(Space segment, u32 vector, u32 scalar, bool scratch_has_vector);
  void place_memory_operands(Slot data);

  void dual_operation(const DualFields& fields, bool has_three_sources);
  u32 first_source(u32 first);
  void dpp(u32 form);
  Operand vector_source(u32 code, Type type, Slot slot);
  Operand short_source(u32 code, Type type, Slot slot);
  void vector_destination(u32 index, bool high);
  void check_modifiers();
  Operand banked(Operand operand, Slot slot);

  u8& next_banks_;
};

}  // namespace emu::gfx11
