// Decodes a code segment from start to end, and links its branches.
#include "isa/program.h"

#include <algorithm>

#include "base/fault.h"
#include "isa/decode_gfx11.h"
#include "isa/decode_gfx9.h"

namespace emu {
namespace {

constexpr u64 kMaxCodeBytes = 16 << 20;

void run_off_the_end(Wave&, const Instruction&) {
  fail(FaultKind::illegal_instruction, "execution ran past the end of the code");
}

bool is_agpr(const Target& target, u32 number) { return target.is_gfx9() && number >= reg::a0; }

}  // namespace

std::string register_name(const Target& target, u32 first, u32 count) {
  const u32 start = is_agpr(target, first) ? reg::a0 : first >= reg::v0 ? reg::v0 : 0;
  const char* file = start == reg::a0 ? "a" : start == reg::v0 ? "v" : "s";
  const u32 index = first - start;
  return count == 1 ? concat(file, index) : concat(file, "[", index, ":", index + count - 1, "]");
}

Program::Program(const Target& target, std::span<const u8> code, u64 address) {
  if (code.size() > kMaxCodeBytes) {
    fail(FaultKind::invalid_code_object, "the code object has ", code.size(),
         " bytes of code > the limit of ", kMaxCodeBytes);
  }
  u8 vgpr_banks = 0;
  for (size_t offset = 0; offset + 4 <= code.size(); offset += instructions_.back().size) {
    const std::span rest = code.subspan(offset);
    instructions_.push_back(target.is_gfx9() ? gfx9::Decoder(target, rest).decode()
                                             : gfx11::Decoder(target, rest, vgpr_banks).decode());
    instructions_.back().address = address + offset;
  }
  Instruction& end = instructions_.emplace_back();
  end.run = run_off_the_end;
  end.address = address + code.size();
  end.mnemonic = "(end of code)";

  for (Instruction& in : instructions_) {
    if (!in.op) continue;
    if (in.op->has(kRelative)) in.target = at(i64{in.address} + in.size + 4 * in.immediate);
    for (const Instruction* part = &in; part; part = part->dual.get()) {
      note_registers(target, part->dst);
      for (const Operand& source : part->src) note_registers(target, source);
    }
  }
}

const Instruction* Program::at(u64 address) const {
  const auto found = std::ranges::lower_bound(instructions_, address, {}, &Instruction::address);
  return found != instructions_.end() && found->address == address ? &*found : nullptr;
}

void Program::note_registers(const Target& target, const Operand& operand) {
  if (!operand.is_vector()) return;
  const bool accumulator = is_agpr(target, operand.reg);
  u32& count = accumulator ? agprs_ : vgprs_;
  count = std::max<u32>(count, operand.reg - (accumulator ? reg::a0 : reg::v0) + operand.dwords);
}

}  // namespace emu
