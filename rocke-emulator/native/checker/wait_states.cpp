// The tables of required wait states. Where the two manuals differ on one rule, and for what a load
// writes, they follow LLVM.
#include "checker/wait_states.h"

#include "semantics/matrix.h"

namespace emu {
namespace {

constexpr u32 kAddend = 2;
constexpr u32 kValuToMfma = 2, kDotToOther = 3, kExecToMfma = 4, kLongest = 20;

// The manuals' XDL, SGEMM and DGEMM.
enum class Unit { xdl, f32, f64 };

Unit unit_of(const Instruction& mfma) {
  const Element input = mfma.op->matrix->a;
  return input == Element::f32 ? Unit::f32 : input == Element::f64 ? Unit::f64 : Unit::xdl;
}

// Of four cycles each (table 28 of both manuals).
u32 passes(const Target& target, const Instruction& mfma) {
  const MatrixShape& shape = *mfma.op->matrix;
  if (shape.size == 4) return 2;
  if (shape.a == Element::f64) return target.is_gfx950() ? 16 : 8;
  const bool has_bytes = shape.a == Element::f8f6f4 && (mfma.cbsz < 2 || mfma.blgp < 2);
  const bool is_slow = shape.blocks > 1 || shape.a == Element::f32 || has_bytes;
  return shape.size / (is_slow ? 2 : 4);
}

// Until its result is in the registers.
u32 latency(const Target& target, const Instruction& mfma) {
  const u32 count = passes(target, mfma);
  switch (unit_of(mfma)) {
    case Unit::xdl: return count + 3 + (target.is_gfx950() && count > 2);
    case Unit::f32: return count + 2;
    default: return count + 3;
  }
}

// Until a second MFMA may add to its result.
u32 addend_latency(const Target& target, const Instruction& first, const Instruction& second) {
  const u32 count = passes(target, first);
  const Operand& addend = second.src[kAddend];
  if (addend.reg == first.dst.reg && addend.dwords == first.dst.dwords &&
      passes(target, second) == count) {
    return count == 2 ? 2 : 0;
  }
  const bool to_xdl = unit_of(second) == Unit::xdl;
  switch (unit_of(first)) {
    case Unit::xdl: return count + 1 + (target.is_gfx950() && (to_xdl || count > 2));
    case Unit::f32: return to_xdl ? 0 : count;
    default: return to_xdl ? 0 : count + 1;
  }
}

u32 before_read(const Target& target, const Instruction& writer, const Instruction& reader,
                u32 source) {
  constexpr u32 kF64ToMemory = 18;
  if (writer.op->has(kDot)) return reader.op == writer.op && source == kAddend ? 0 : kDotToOther;
  if (writer.kind != Kind::mfma) return reader.kind == Kind::mfma ? kValuToMfma : 0;
  if (reader.kind == Kind::mfma && source == kAddend) return addend_latency(target, writer, reader);
  const bool to_memory = reader.kind == Kind::vmem || reader.kind == Kind::lds;
  return to_memory && unit_of(writer) == Unit::f64 ? kF64ToMemory : latency(target, writer);
}

// Of anything but an MFMA.
u32 before_write(const Target& target, const Instruction& first, const Instruction& second) {
  if (first.op->has(kDot)) return second.op == first.op ? 0 : kDotToOther;
  return first.kind == Kind::mfma ? latency(target, first) : 0;
}

}  // namespace

WaitStates::WaitStates(const Target& target, u32 wave)
    : target_(target), wave_(wave), registers_(target.vector_registers) {}

void WaitStates::settle() { now_ += kLongest; }

void WaitStates::step(const Instruction& in) {
  const bool is_mfma = in.kind == Kind::mfma;
  if (is_mfma || now_ < quiet_) {
    for (u32 source = 0; source < in.src.size(); ++source) {
      if (in.src[source].is_vector()) check_read(in, source);
    }
    if (is_mfma) require(exec_write_, kExecToMfma, " is read", reg::exec);
    if (!is_mfma && in.dst.is_vector()) check_write(in, in.dst);
    if (in.op->has(kWritesSource) && in.src[0].is_vector()) check_write(in, in.src[0]);
  }
  now_ += in.op->has(kNop) ? field(in.immediate, 3, 0) + 1 : 1;

  if (is_mfma) {
    const u32 lasting = unit_of(in) == Unit::f64 ? kLongest : latency(target_, in);
    note(in, in.dst, &History::write, lasting);
    if (unit_of(in) == Unit::xdl)
      note(in, in.src[kAddend], &History::addend, passes(target_, in) - 1);
    quiet_ = std::max(quiet_, now_ + lasting);
  } else if (in.kind == Kind::valu) {
    note(in, in.dst, &History::write, in.op->has(kDot) ? kDotToOther : kValuToMfma);
    if (in.op->has(kDot)) quiet_ = std::max(quiet_, now_ + kDotToOther);
    if (in.op->has(kWritesSource)) note(in, in.src[0], &History::write, kValuToMfma);
    if (in.op->has(kWritesExec)) exec_write_ = {&in, now_, now_ + kExecToMfma};
  }
}

inline void WaitStates::check_read(const Instruction& in, u32 source) const {
  const Operand& operand = in.src[source];
  for (u32 number = operand.reg; number < operand.reg + operand.dwords; ++number) {
    const Use& write = registers_[number - reg::v0].write;
    if (now_ < write.settled)
      require(write, before_read(target_, *write.instruction, in, source), " is read", number);
  }
}

inline void WaitStates::check_write(const Instruction& in, const Operand& operand) const {
  for (u32 number = operand.reg; number < operand.reg + operand.dwords; ++number) {
    const auto& [write, addend] = registers_[number - reg::v0];
    if (now_ < write.settled)
      require(write, before_write(target_, *write.instruction, in), " is written", number);
    require(addend, addend.settled - addend.end, " is written", number);
  }
}

inline void WaitStates::require(const Use& first, u32 needed, const char* what, u32 number) const {
  if (now_ >= first.settled || now_ - first.end >= needed) [[likely]]
    return;
  const u64 passed = now_ - first.end;
  throw Fault{FaultKind::missing_wait_states,
              concat(number == reg::exec ? "EXEC" : register_name(target_, number), what, " after ",
                     passed, " of the ", needed, " wait states that ", first.instruction->mnemonic,
                     " needs; it lacks an s_nop ", std::min<u64>(needed - passed, 16) - 1,
                     needed - passed > 16 ? ", and another" : ""),
              {wave_, first.instruction}};
}

inline void WaitStates::note(const Instruction& in, const Operand& operand, Use History::* use,
                             u32 lasting) {
  for (u32 i = 0; operand.is_vector() && i < operand.dwords; ++i)
    registers_[operand.reg - reg::v0 + i].*use = {&in, now_, now_ + lasting};
}

}  // namespace emu
