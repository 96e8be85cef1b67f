// The tables from a target's opcodes to mnemonics and their meanings.
#pragma once

#include <vector>

#include "base/target.h"
#include "isa/instruction.h"

namespace emu {

// The spaces in which opcodes are numbered. VOP1, VOP2 and VOPC lie within VOP3's.
enum class Space {
  sop2,
  sopk,
  sop1,
  sopc,
  sopp,
  smem,
  vop3,
  vop3p,
  vopd,
  ds,
  buffer,
  flat,
  scratch,
  global
};

struct Opcode {
  std::string mnemonic;  // Empty if no target of the family has the opcode.
  bool on_target = false;
  const Semantics* semantics = nullptr;
};

const Opcode& find_opcode(const Target& target, Space space, u32 number);

class OpcodeTable {
 public:
  using Lookup = const Semantics* (*)(const std::string& mnemonic);

  OpcodeTable(const Target& target, Lookup lookup) : target_(target), lookup_(lookup) {}

  // A list numbers its entries consecutively from `base`, and "12:entry" restarts the count.
  // "name@gfx12" is only on the targets whose names begin so, and "name@rdna" on gfx1151 and
  // gfx1201. Of "one@gfx11|other", a target takes the first that it has.
  void add_list(Space space, std::string_view list, std::string_view prefix = "", u32 base = 0);
  void add(Space space, u32 number, const std::string& mnemonic, std::string_view only_on = {});
  const Opcode& find(Space space, u32 number) const;

 private:
  const Target& target_;
  Lookup lookup_;
  std::array<std::vector<Opcode>, u32(Space::global) + 1> spaces_;
  Opcode unknown_;
};

namespace gfx9 {
OpcodeTable opcodes(const Target& target);
}

namespace gfx11 {
OpcodeTable opcodes(const Target& target);
}

}  // namespace emu
