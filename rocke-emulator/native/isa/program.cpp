// Decodes a code segment from start to end, and links its branches.
#include "isa/program.h"

#include <algorithm>

#include "base/fault.h"
#include "isa/decode_gfx9.h"

namespace emu {
namespace {

constexpr u64 kMaxCodeBytes = 16 << 20;

void run_off_the_end(Wave&, const Instruction&) {
  fail(FaultKind::illegal_instruction, "execution ran past the end of the code");
}

}  // namespace

std::string register_name(u32 first, u32 count) {
  const char* file = first >= reg::a0 ? "a" : first >= reg::v0 ? "v" : "s";
  const u32 index = first % 256;
  return count == 1 ? concat(file, index) : concat(file, "[", index, ":", index + count - 1, "]");
}

Program::Program(const Target& target, std::span<const u8> code, u64 address) {
  if (code.size() > kMaxCodeBytes) {
    fail(FaultKind::invalid_code_object, "the code object has ", code.size(),
         " bytes of code > the limit of ", kMaxCodeBytes);
  }
  for (size_t offset = 0; offset + 4 <= code.size(); offset += instructions_.back().size) {
    instructions_.push_back(gfx9::decode(target, code.subspan(offset)));
    instructions_.back().address = address + offset;
  }
  Instruction& end = instructions_.emplace_back();
  end.run = run_off_the_end;
  end.address = address + code.size();
  end.mnemonic = "(end of code)";

  for (Instruction& in : instructions_) {
    if (!in.op) continue;
    if (in.op->has(kRelative)) in.target = at(i64{in.address} + in.size + 4 * in.immediate);
    note_registers(in.dst);
    for (const Operand& source : in.src) note_registers(source);
  }
}

const Instruction* Program::at(u64 address) const {
  const auto found = std::ranges::lower_bound(instructions_, address, {}, &Instruction::address);
  return found != instructions_.end() && found->address == address ? &*found : nullptr;
}

void Program::note_registers(const Operand& operand) {
  if (!operand.is_vector()) return;
  u32& count = operand.reg >= reg::a0 ? agprs_ : vgprs_;
  count = std::max(count, operand.reg % 256u + operand.dwords);
}

}  // namespace emu
