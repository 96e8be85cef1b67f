// The instructions that read and write the local data share (chapter 11).
#include <utility>

#include "base/fault.h"
#include "semantics/atomics.h"
#include "semantics/table.h"
#include "semantics/transfer.h"

namespace emu {
namespace {

using enum LdsAccess::Action;

Row addresses_of(const Wave& wave, const Instruction& in, u32 offset) {
  Row addresses;
  if (in.op->has(kNoAddress)) {
    const u32 offset_mask = wave.env->target->is_gfx1250() ? 0xfffff : 0xffff;
    for (u32 lane = 0; lane < kLanes; ++lane)
      addresses[lane] = (wave.scalars[reg::m0] & offset_mask) + 4 * lane;
  } else {
    addresses = wave.row(in.src[kAddress].reg);
  }
  for (u32& address : addresses) address += offset;
  return addresses;
}

void access(Wave& wave, const Instruction& in, LdsAccess::Action action, u32 offset,
            Payload& payload) {
  access_lds(wave, in,
             {action, addresses_of(wave, in, offset), wave.exec(), in.op->bytes, payload});
}

void run_read(Wave& wave, const Instruction& in) {
  Payload first, second;
  const bool two = in.op->has(kTwoAddresses);
  access(wave, in, read, in.immediate, first);
  if (two) access(wave, in, read, in.second_immediate, second);
  scatter(wave, in, in.dst.reg, first);
  if (two) scatter(wave, in, in.dst.reg + in.dst.dwords / 2, second);
}

void run_write(Wave& wave, const Instruction& in) {
  Payload payload;
  gather(wave, in, in.src[kData], payload);
  access(wave, in, write, in.immediate, payload);
  if (!in.op->has(kTwoAddresses)) return;
  gather(wave, in, in.src[kSecondData], payload);
  access(wave, in, write, in.second_immediate, payload);
}

void run_atomic(Wave& wave, const Instruction& in) {
  Payload payload;
  gather(wave, in, in.src[kData], payload);
  gather(wave, in, in.src[kSecondData], payload, in.op->bytes / 4);
  access(wave, in, update, in.immediate, payload);
  if (in.dst.present()) scatter(wave, in, in.dst.reg, payload);
}

// Section 11.4. Each 16 lanes read a matrix with rows of 16 elements, 64 bits a lane in row-major
// order, and lane l of them receives column l.
template <u32 Bits>
void run_transposing_read(Wave& wave, const Instruction& in) {
  constexpr u32 kItems = 64 / Bits, kLanesARow = 16 / kItems;
  if (wave.exec() != kAllLanes) {
    fail(FaultKind::illegal_instruction, "a transposing read needs every lane active, but EXEC is ",
         Hex{wave.exec()});
  }
  Payload rows, columns;
  access(wave, in, read, in.immediate, rows);
  for (u32 lane = 0; lane < kLanes; ++lane) {
    u64 column = 0;
#pragma GCC unroll 16
    for (u32 item = 0; item < kItems; ++item) {
      const u32 reader = (lane & ~15) + kLanesARow * item + lane % 16 / kItems;
      const u64 element = load<u64>(rows.lanes[reader]) >> lane % kItems * Bits & low_bits(Bits);
      column |= element << item * Bits;
    }
    store(columns.lanes[lane], column);
  }
  scatter(wave, in, in.dst.reg, columns);
}

// Section 11.2.4 of the CDNA5 ISA: unless it is skipped, it acts as if every lane were active.
void run_wave32_transposing_read(Wave& wave, const Instruction& in) {
  if (!wave.exec()) return;
  const u32 exec = std::exchange(wave.scalars[reg::exec], ~0u);
  Payload payload;
  access(wave, in, read, in.immediate, payload);
  transpose_wave32(in.op->bytes, payload);
  scatter(wave, in, in.dst.reg, payload);
  wave.scalars[reg::exec] = exec;
}

Semantics reading(u32 bytes, Handler run = run_read) {
  return {.run = run, .kind = Kind::lds, .traits = kLoads, .bytes = bytes};
}

Semantics writing(u32 bytes) {
  return {.run = run_write, .kind = Kind::lds, .traits = kStores, .bytes = bytes};
}

}  // namespace

void add_lds(Table& table) {
  for (const u32 bytes : {1, 2, 4, 8, 12, 16}) {
    table.add(concat("ds_write_b", 8 * bytes), writing(bytes));
    table.add(concat("ds_read_b", 8 * bytes), reading(bytes));
  }
  for (const u32 bytes : {1, 2}) {
    table.add(concat("ds_write_b", 8 * bytes, "_d16_hi"), writing(bytes).with(kHighHalf));
    for (const auto& [sign, op] :
         {std::pair{"u", reading(bytes)}, {"i", reading(bytes).with(kSigned)}}) {
      const std::string name = concat("ds_read_", sign, 8 * bytes);
      table.add(name, op);
      table.add(name + "_d16", op.with(kKeepsHalf));
      table.add(name + "_d16_hi", op.with(kKeepsHalf | kHighHalf));
    }
  }
  for (const u32 bytes : {4, 8}) {
    // The variant is the unit of the two offsets.
    for (const auto& [form, unit] : {std::pair{"2_b", bytes}, {"2st64_b", 64 * bytes}}) {
      table.add(concat("ds_read", form, 8 * bytes),
                reading(bytes).with(kTwoAddresses).as_variant(unit));
      table.add(concat("ds_write", form, 8 * bytes),
                writing(bytes).with(kTwoAddresses).as_variant(unit));
    }
  }
  table.add("ds_read_addtid_b32", reading(4).with(kNoAddress));
  table.add("ds_write_addtid_b32", writing(4).with(kNoAddress));
  table.add("ds_read_b64_tr_b16", reading(8, run_transposing_read<16>));
  table.add("ds_read_b64_tr_b8", reading(8, run_transposing_read<8>));
  table.add("ds_read_b64_tr_b4", reading(8, run_transposing_read<4>));
  table.add("ds_load_tr16_b128", reading(16, run_wave32_transposing_read));
  table.add("ds_load_tr8_b64", reading(8, run_wave32_transposing_read));
  for (const Atomic& atomic : atomics()) {
    const Semantics op = atomic.semantics(run_atomic, Kind::lds);
    table.add(concat("ds_", atomic.lds_name, "_", atomic.lds_type), op);
    table.add(concat("ds_", atomic.lds_name, "_rtn_", atomic.lds_type), op.with(kLoads));
  }
}

}  // namespace emu
