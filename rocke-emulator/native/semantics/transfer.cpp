// Transposes between registers, which hold a dword of every lane, and each lane's bytes.
#include "semantics/transfer.h"

#include "base/simd.h"
#include "checker/checker.h"
#include "loader/code_object.h"

namespace emu {
namespace {

template <u32 Dwords, u32 Lanes>
void transpose_out(const Payload& payload, Row* rows) {
  EMU_LANES_ARE_INDEPENDENT
  for (u32 lane = 0; lane < Lanes; ++lane) {
#pragma GCC unroll 4
    for (u32 i = 0; i < Dwords; ++i) rows[i][lane] = payload.lanes[lane][i];
  }
}

u64 lanes_in_range(const LdsAccess& access, size_t size) {
  u32 highest = 0;
  for (u32 lane = 0; lane < 32; ++lane) highest = std::max(highest, access.addresses[lane]);
  if (access.lanes >> 32) {
    for (u32 lane = 0; lane < 32; ++lane) highest = std::max(highest, access.addresses[32 + lane]);
  }
  if (u64{highest} + access.bytes <= size) return access.lanes;
  u64 lanes = 0;
  for (const u32 lane : SetBits{access.lanes}) {
    lanes |= u64{u64{access.addresses[lane]} + access.bytes <= size} << lane;
  }
  return lanes;
}

}  // namespace

void gather(const Wave& wave, const Instruction& in, const Operand& source, Payload& payload,
            u32 first) {
  const u32 shift = in.op->has(kHighHalf) ? 16 : 0;
  for (u32 i = 0; i < source.dwords; ++i) {
    const Row& row = wave.row(source.reg + i);
    for (u32 lane = 0; lane < kLanes; ++lane) payload.lanes[lane][first + i] = row[lane] >> shift;
  }
}

void extend(const Instruction& in, Payload& payload) {
  if (in.op->bytes >= 4) return;
  const u32 unused = 32 - 8 * in.op->bytes;
  const bool is_signed = in.op->has(kSigned);
  for (auto& dwords : payload.lanes) {
    dwords[0] = is_signed ? i32(dwords[0] << unused) >> unused : dwords[0] << unused >> unused;
  }
}

void scatter(Wave& wave, const Instruction& in, u32 first, Payload& payload) {
  const Semantics& op = *in.op;
  extend(in, payload);
  if (op.has(kKeepsHalf)) {
    const u32 shift = op.has(kHighHalf) ? 16 : 0;
    const u32 keep = wave.env->object->has_sram_ecc() ? 0 : 0xffff0000 >> shift;
    for (u32 lane = 0; lane < kLanes; ++lane) {
      u32& value = payload.lanes[lane][0];
      value = (value & 0xffff) << shift | (wave.row(first)[lane] & keep);
    }
  }
  const u64 lanes = wave.exec();
  Row* rows = &wave.row(first);
  with_size(op.bytes, [&]<u32 Size>() {
    constexpr u32 kDwords = (Size + 3) / 4;
    if (lanes == kAllLanes) return transpose_out<kDwords, kLanes>(payload, rows);
    if (lanes == kLowLanes) return transpose_out<kDwords, 32>(payload, rows);
    for (const u32 lane : SetBits{lanes}) {
      for (u32 i = 0; i < kDwords; ++i) rows[i][lane] = payload.lanes[lane][i];
    }
  });
}

// The figure in section 10.9.2 of the CDNA5 ISA. Lane l receives element l % 8 of 8 lanes: of its
// own 8 if they are 16 bits wide, and else of two runs of 4 that lie 8 lanes apart.
void transpose_wave32(u32 bytes, Payload& payload) {
  u8 before[32][16];
  std::memcpy(before, payload.lanes, sizeof before);
  for (u32 lane = 0; lane < 32; ++lane) {
    u8* const after = reinterpret_cast<u8*>(payload.lanes[lane]);
    for (u32 item = 0; item < 8; ++item) {
      if (bytes == 16) {
        std::memcpy(after + 2 * item, &before[(lane & 24) + item][lane % 8 * 2], 2);
      } else {
        after[item] = before[(lane & 16) + (lane & 8) / 2 + item % 4 + item / 4 * 8][lane % 8];
      }
    }
  }
}

void update_in_place(const Semantics& op, u8* memory, u32 (&payload)[4]) {
  u64 old = 0, data = 0, second = 0;
  std::memcpy(&old, memory, op.bytes);
  std::memcpy(&data, payload, op.bytes);
  if (op.has(kTwoValues)) std::memcpy(&second, payload + op.bytes / 4, op.bytes);
  const u64 updated = op.update(old, data, second);
  std::memcpy(memory, &updated, op.bytes);
  store(payload, old);
}

u64 without_masked_lanes(const Wave& wave, const Row& addresses, u64 lanes) {
  if (!wave.env->target->is_gfx1250()) return lanes;
  for (const u32 lane : SetBits{lanes}) {
    if (addresses[lane] - 0x7fffffff < 1 << 23) lanes &= ~(u64{1} << lane);
  }
  return lanes;
}

void access_lds(Wave& wave, const Instruction& in, LdsAccess access) {
  using enum LdsAccess::Action;
  const Environment& env = *wave.env;
  const u64 lanes = lanes_in_range(access, env.lds.size());
  if (lanes != access.lanes && access.action == write)
    access.lanes = without_masked_lanes(wave, access.addresses, access.lanes);
  if (env.checker) env.checker->observe(wave, in, access, access.lanes & ~lanes);
  const u64 moved = std::popcount(lanes) * access.bytes;
  if (access.action != write) env.counters->lds_bytes_read += moved;
  if (access.action != read) env.counters->lds_bytes_written += moved;

  u8* const lds = env.lds.data();
  const Row& addresses = access.addresses;
  auto& data = access.payload.lanes;
  for (const u32 lane : SetBits{access.lanes & ~lanes})
    std::memset(data[lane], 0, sizeof data[lane]);
  with_size(access.bytes, [&]<u32 Size>() {
    if (access.action == read) {
      for (const u32 lane : SetBits{lanes}) std::memcpy(data[lane], lds + addresses[lane], Size);
    } else if (access.action == write) {
      for (const u32 lane : SetBits{lanes}) std::memcpy(lds + addresses[lane], data[lane], Size);
    } else {
      for (const u32 lane : SetBits{lanes})
        update_in_place(*in.op, lds + addresses[lane], data[lane]);
    }
  });
}

}  // namespace emu
