// The decoder of the GFX9 encodings, which CDNA3 and CDNA4 use (chapter 13 of the CDNA4 ISA).
#pragma once

#include "isa/decoder.h"

namespace emu::gfx9 {

class Decoder : DecoderBase {
 public:
  Decoder(const Target& target, std::span<const u8> code) : DecoderBase(target, code) {}
  Instruction decode();

 private:
  // One function an encoding. Each does nothing more if select() fails.
  void dispatch();
  void control();
  void smem();
  void mubuf();
  void flat();
  void vop(u32 opcode, bool has_destination);
  void vop3();
  void vop3p();
  void mfma();
  void scaled_mfma();

  void sdwa(bool is_compare);
  void dpp();
  void vector_destination(u32 index);
};

}  // namespace emu::gfx9
