// The buffer, global, scratch and flat instructions (chapters 9 and 10).
#include "base/fault.h"
#include "checker/checker.h"
#include "machine/global_memory.h"
#include "semantics/atomics.h"
#include "semantics/buffer.h"
#include "semantics/table.h"
#include "semantics/transfer.h"

namespace emu {
namespace {

using Action = LdsAccess::Action;
using Addresses = std::array<u64, kLanes>;

// One vector memory instruction: gathers its data, moves it lane by lane, and delivers the result.
class Transfer {
 public:
  Transfer(Wave& wave, const Instruction& in)
      : wave_(wave),
        in_(in),
        op_(*in.op),
        action_(op_.update         ? Action::update
                : op_.has(kStores) ? Action::write
                                   : Action::read) {
    if (op_.has(kStores)) gather(wave, in, in.src[kData], payload_);
  }

  void to_global(const Addresses& addresses, u64 lanes) {
    GlobalPort& port = *wave_.env->global;
    auto& data = payload_.lanes;
    observe(addresses, lanes, op_.bytes);
    with_size(op_.bytes, [&]<u32 Size>() {
      if (action_ == Action::read) {
        for (const u32 lane : SetBits{lanes}) port.read<Size>(addresses[lane], data[lane]);
      } else if (action_ == Action::write) {
        for (const u32 lane : SetBits{lanes}) port.write<Size>(addresses[lane], data[lane]);
      } else {
        for (const u32 lane : SetBits{lanes}) update(addresses[lane], data[lane]);
      }
    });
    count(addresses, lanes, op_.bytes);
  }

  // For a lane of which only the first dwords are in range. The rest read as zero.
  void to_global_in_part(const Addresses& addresses, u32 lane, u32 dwords) {
    u32(&data)[4] = payload_.lanes[lane];
    if (action_ != Action::write) std::memset(data, 0, sizeof data);
    if (action_ == Action::update || dwords == 0) return;
    observe(addresses, u64{1} << lane, 4 * dwords);
    const u64 address = addresses[lane];
    GlobalPort& port = *wave_.env->global;
    for (u32 i = 0; i < dwords; ++i) {
      action_ == Action::read ? port.read<4>(address + 4 * i, &data[i])
                              : port.write<4>(address + 4 * i, &data[i]);
    }
    count(addresses, u64{1} << lane, 4 * dwords);
  }

  void to_scratch(const Row& offsets, u64 lanes) {
    const u64 size = wave_.scratch.size() / wave_.lanes();
    for (const u32 lane : SetBits{lanes}) {
      if (u64{offsets[lane]} + op_.bytes > size) {
        fail(FaultKind::scratch_out_of_bounds, "lane ", lane, " touches ", op_.bytes, " bytes at ",
             offsets[lane], " of its ", size, " bytes of scratch");
      }
      u8* memory = &wave_.scratch[lane * size + offsets[lane]];
      if (action_ == Action::read) std::memcpy(payload_.lanes[lane], memory, op_.bytes);
      if (action_ == Action::write) std::memcpy(memory, payload_.lanes[lane], op_.bytes);
      if (action_ == Action::update) update_in_place(op_, memory, payload_.lanes[lane]);
    }
  }

  void to_lds(const Row& offsets, u64 lanes) {
    if (lanes) access_lds(wave_, in_, {action_, offsets, lanes, op_.bytes, payload_});
  }

  void transpose() { transpose_wave32(op_.bytes, payload_); }

  void deliver_to_lds(const Row& offsets, u64 lanes) {
    access_lds(wave_, in_, {Action::write, offsets, lanes, op_.bytes, payload_});
  }

  void deliver() {
    if (in_.dst.present()) scatter(wave_, in_, in_.dst.reg, payload_);
    if (!in_.to_lds) return;
    // Section 9.1.9. The immediate moves the LDS address as well as the global one.
    extend(in_, payload_);
    const u32 base = field(wave_.scalars[reg::m0], 17, 0) + in_.immediate;
    Row offsets;
    for (u32 lane = 0; lane < kLanes; ++lane)
      offsets[lane] = base + lane * (op_.bytes > 4 ? 16 : 4);
    access_lds(wave_, in_,
               {Action::write, offsets, wave_.exec(), std::max(op_.bytes, 4u), payload_});
  }

 private:
  void observe(const Addresses& addresses, u64 lanes, u32 bytes) const {
    if (Checker* checker = wave_.env->checker)
      checker->observe(wave_, in_, {action_, addresses.data(), lanes, bytes, &payload_});
  }

  void update(u64 address, u32 (&data)[4]) {
    const auto value = [&](u32 index) {
      return op_.bytes == 4 ? data[index] : load<u64>(&data[2 * index]);
    };
    const u64 second = op_.has(kTwoValues) ? value(1) : 0;
    store(data, wave_.env->global->update(address, op_.bytes, op_.update, value(0), second));
  }

  void count(const Addresses& addresses, u64 lanes, u32 size) {
    const GlobalPort& port = *wave_.env->global;
    for (const u32 lane : SetBits{port.counts_traffic() ? lanes : 0}) {
      if (action_ != Action::write) port.count(addresses[lane], size, false);
      if (action_ != Action::read) port.count(addresses[lane], size, true);
    }
    const u64 bytes = std::popcount(lanes) * size;
    if (action_ != Action::write) wave_.env->counters->global_bytes_read += bytes;
    if (action_ != Action::read) wave_.env->counters->global_bytes_written += bytes;
  }

  Wave& wave_;
  const Instruction& in_;
  const Semantics& op_;
  const Action action_;
  Payload payload_;
};

constexpr Row kZeros = {};

// The scalar offset is inside the range check. Only gfx1250 adds the other two in more than 32
// bits.
void run_gfx11_buffer(Wave& wave, const Instruction& in) {
  const Resource resource(wave, in.src[kBase]);
  const Row& indices = in.has_index ? wave.row(in.src[kAddress].reg) : kZeros;
  const Row& offsets = in.has_offset ? wave.row(in.src[kAddress].reg + in.has_index) : kZeros;
  const u32 scalar_offset = wave.uniform(in.src[kScalarOffset]);
  const u64 offset_mask = low_bits(wave.env->target->is_gfx1250() ? 45 : 32);

  Transfer transfer(wave, in);
  Addresses addresses;
  u64 whole = wave.exec();
  for (const u32 lane : SetBits{wave.exec()}) {
    const u64 offset = (u64{offsets[lane]} + in.immediate) & offset_mask;
    addresses[lane] =
        resource.base + scalar_offset + indices[lane] * resource.record_bytes() + offset;
    const i64 room = resource.room(indices[lane], offset, scalar_offset);
    if (room >= in.op->bytes) continue;
    whole &= ~(u64{1} << lane);
    transfer.to_global_in_part(addresses, lane, std::max<i64>(room, 0) / 4);
  }
  transfer.to_global(addresses, whole);
  transfer.deliver();
}

// Section 9.1.5.1. The scalar offset is outside the range check. The other two add in 32 bits: LLVM
// moves a constant into the immediate even when that leaves the vector offset negative.
void run_buffer(Wave& wave, const Instruction& in) {
  if (!wave.env->target->is_gfx9()) return run_gfx11_buffer(wave, in);
  const Resource resource(wave, in.src[kBase]);
  const Row& indices = in.has_index ? wave.row(in.src[kAddress].reg) : kZeros;
  const Row& offsets = in.has_offset ? wave.row(in.src[kAddress].reg + in.has_index) : kZeros;
  const bool structured = in.has_index && resource.stride != 0;
  const u64 base = resource.base + u32(wave.uniform(in.src[kScalarOffset]));

  Transfer transfer(wave, in);
  Addresses addresses;
  u64 whole = wave.exec();
  for (const u32 lane : SetBits{wave.exec()}) {
    const u64 offset = u32(offsets[lane] + in.immediate);
    addresses[lane] = base + u64{indices[lane]} * resource.stride + offset;
    if (structured ? indices[lane] < resource.records : offset + in.op->bytes <= resource.records)
      continue;
    whole &= ~(u64{1} << lane);
    const u32 dwords =
        structured || offset > resource.records ? 0 : (resource.records - offset) / 4;
    transfer.to_global_in_part(addresses, lane, dwords);
  }
  transfer.to_global(addresses, whole);
  transfer.deliver();
}

Addresses flat_addresses(const Wave& wave, const Instruction& in) {
  const Operand& vector = in.src[kAddress];
  Addresses addresses;
  addresses.fill(wave.uniform(in.src[kBase]) + in.immediate);
  if (in.signed_offset) {
    const Row& row = wave.row(vector.reg);
    for (u32 lane = 0; lane < kLanes; ++lane)
      addresses[lane] += i64{i32(row[lane])} * in.offset_scale;
    return addresses;
  }
  for (u32 i = 0; i < vector.dwords; ++i) {
    const Row& row = wave.row(vector.reg + i);
    for (u32 lane = 0; lane < kLanes; ++lane) addresses[lane] += u64{row[lane]} << 32 * i;
  }
  return addresses;
}

Row low_dwords(const Addresses& addresses) {
  Row low;
  for (u32 lane = 0; lane < kLanes; ++lane) low[lane] = addresses[lane];
  return low;
}

void run_global(Wave& wave, const Instruction& in) {
  Transfer transfer(wave, in);
  transfer.to_global(flat_addresses(wave, in), wave.exec());
  transfer.deliver();
}

void run_transposing_load(Wave& wave, const Instruction& in) {
  if (!wave.has_all_or_no_lanes("a transposing load")) return;
  Transfer transfer(wave, in);
  transfer.to_global(flat_addresses(wave, in), wave.exec());
  transfer.transpose();
  transfer.deliver();
}

// Section 10.8 of the CDNA5 ISA. The immediate moves the LDS address as well as the global one.
void run_async_copy(Wave& wave, const Instruction& in) {
  Row offsets = wave.row(in.src[kData].reg);
  for (u32& offset : offsets) offset += in.immediate;
  const u64 lanes = without_masked_lanes(wave, offsets, wave.exec());
  Transfer transfer(wave, in);
  transfer.to_global(flat_addresses(wave, in), lanes);
  transfer.deliver_to_lds(offsets, lanes);
}

void run_scratch(Wave& wave, const Instruction& in) {
  Transfer transfer(wave, in);
  transfer.to_scratch(low_dwords(flat_addresses(wave, in)), wave.exec());
  transfer.deliver();
}

void run_flat(Wave& wave, const Instruction& in) {
  const Addresses addresses = flat_addresses(wave, in);
  u64 in_lds = 0, in_scratch = 0;
  // On gfx1250, bits 56:52 of an address in scratch say whose it is.
  const u32 lane_step = wave.env->target->is_gfx1250() ? 1 << 20 : 0;
  for (const u32 lane : SetBits{wave.exec()}) {
    in_lds |= u64{addresses[lane] >> 32 == kLdsAperture} << lane;
    in_scratch |= u64{addresses[lane] >> 32 == kScratchAperture + lane * lane_step} << lane;
  }
  const Row offsets = low_dwords(addresses);
  Transfer transfer(wave, in);
  transfer.to_lds(offsets, in_lds);
  transfer.to_scratch(offsets, in_scratch);
  transfer.to_global(addresses, wave.exec() & ~in_lds & ~in_scratch);
  transfer.deliver();
}

void add_vector_memory(Table& table, std::string_view segment, Handler run) {
  const auto add = [&](std::string_view name, u32 bytes, u32 traits) {
    table.add(concat(segment, name),
              {.run = run, .kind = Kind::vmem, .traits = traits, .bytes = bytes});
  };
  const auto add_load = [&](std::string_view type, u32 bytes, u32 traits = 0) {
    add(concat("load_", type), bytes, kLoads | traits);
    if (run != run_flat) add(concat("load_lds_", type), bytes, kLoads | kToLds | traits);
  };
  const auto add_half_load = [&](std::string_view type, u32 bytes, u32 traits = 0) {
    add(concat("load_", type, "_d16"), bytes, kLoads | kKeepsHalf | traits);
    add(concat("load_", type, "_d16_hi"), bytes, kLoads | kKeepsHalf | kHighHalf | traits);
  };
  for (const auto& [type, bytes] : {std::pair{"byte", 1u}, {"short", 2u}}) {
    add_load(concat("u", type), bytes);
    add_load(concat("s", type), bytes, kSigned);
    add(concat("store_", type), bytes, kStores);
    add(concat("store_", type, "_d16_hi"), bytes, kStores | kHighHalf);
  }
  add_half_load("ubyte", 1);
  add_half_load("sbyte", 1, kSigned);
  add_half_load("short", 2);
  for (u32 dwords = 1; dwords <= 4; ++dwords) {
    const std::string type = dwords == 1 ? "dword" : concat("dwordx", dwords);
    add_load(type, 4 * dwords);
    add("store_" + type, 4 * dwords, kStores);
  }
  for (const Atomic& atomic : atomics()) {
    const Semantics op = atomic.semantics(run, Kind::vmem).with(kLoads);
    if (atomic.global_name) table.add(concat(segment, "atomic_", atomic.global_name), op);
    table.add(concat(segment, "atomic_", atomic.lds_name, "_", atomic.lds_type), op);
  }
}

// GFX11 names an access by its bits.
void add_gfx11_names(Table& table, const std::string& segment) {
  const auto rename = [&](std::string_view now, std::string_view before) {
    table.add(concat(segment, now), table.at(concat(segment, before)));
  };
  for (const auto& [bits, size] : {std::pair{8, "byte"}, {16, "short"}}) {
    rename(concat("load_u", bits), concat("load_u", size));
    rename(concat("load_i", bits), concat("load_s", size));
    rename(concat("store_b", bits), concat("store_", size));
    rename(concat("store_d16_hi_b", bits), concat("store_", size, "_d16_hi"));
  }
  for (const auto& [now, before] : {std::pair{"u8", "ubyte"}, {"i8", "sbyte"}, {"b16", "short"}}) {
    rename(concat("load_d16_", now), concat("load_", before, "_d16"));
    rename(concat("load_d16_hi_", now), concat("load_", before, "_d16_hi"));
  }
  for (u32 dwords = 1; dwords <= 4; ++dwords) {
    const std::string type = dwords == 1 ? "dword" : concat("dwordx", dwords);
    rename(concat("load_b", 32 * dwords), "load_" + type);
    rename(concat("store_b", 32 * dwords), "store_" + type);
  }
}

void add_gfx11_memory(Table& table) {
  for (const char* segment : {"buffer_", "global_", "scratch_", "flat_"})
    add_gfx11_names(table, segment);
  const auto loading = [](Handler run, u32 bytes) {
    return Semantics{.run = run, .kind = Kind::vmem, .traits = kLoads, .bytes = bytes};
  };
  for (const u32 bytes : {1, 4, 8, 16}) {
    table.add(concat("global_load_async_to_lds_b", 8 * bytes),
              loading(run_async_copy, bytes).with(kAsync));
  }
  table.add("global_load_tr16_b128", loading(run_transposing_load, 16));
  table.add("global_load_tr8_b64", loading(run_transposing_load, 8));
}

}  // namespace

void add_memory(Table& table) {
  add_vector_memory(table, "buffer_", run_buffer);
  add_vector_memory(table, "global_", run_global);
  add_vector_memory(table, "scratch_", run_scratch);
  add_vector_memory(table, "flat_", run_flat);
  add_gfx11_memory(table);
}

}  // namespace emu
