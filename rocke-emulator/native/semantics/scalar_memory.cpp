// Scalar loads, the clock, and the instructions that only manage caches (chapter 8).
#include <atomic>
#include <chrono>

#include "checker/checker.h"
#include "machine/global_memory.h"
#include "semantics/buffer.h"
#include "semantics/table.h"

namespace emu {
namespace {

void run_scalar_load(Wave& wave, const Instruction& in) {
  const u64 offset = wave.uniform(in.src[kScalarOffset]) * in.offset_scale + in.immediate;
  u64 base = wave.uniform(in.src[kBase]), size = ~u64{0};
  if (in.op->has(kBuffer)) {
    const Resource resource(wave, in.src[kBase]);
    base = resource.base;
    size = u64{resource.records} * std::max(resource.stride, 1u);
  }
  wave.env->counters->global_bytes_read += in.op->bytes;
  const u64 address = (base + offset) & ~u64{std::min(in.op->bytes, 4u) - 1};
  if (const GlobalPort& port = *wave.env->global; port.counts_traffic() && offset < size)
    port.count(address, in.op->bytes, false);
  if (Checker* checker = wave.env->checker; checker && offset < size) {
    const u32 bytes = std::min<u64>(in.op->bytes, size - offset);
    checker->observe(wave, in, {LdsAccess::Action::read, &address, 1, bytes});
  }
  if (in.op->bytes < 4) {
    u32 value = 0;
    if (offset < size && in.op->bytes == 1) wave.env->global->read<1>(address, &value);
    if (offset < size && in.op->bytes == 2) wave.env->global->read<2>(address, &value);
    return wave.set_uniform(in.dst,
                            in.op->has(kSigned) ? sign_extend(value, 8 * in.op->bytes) : value);
  }
  for (u32 i = 0; i < in.dst.dwords; ++i) {
    u32& value = wave.scalars[in.dst.reg + i] = 0;
    if (offset + 4 * i < size) wave.env->global->read_scalar(address + 4 * i, value);
  }
}

// In ticks of 100 MHz, as the hardware's real-time counter is.
void read_clock(Wave& wave, const Instruction& in) {
  using Ticks = std::chrono::duration<u64, std::ratio<1, 100'000'000>>;
  const auto now = std::chrono::steady_clock::now().time_since_epoch();
  wave.set_uniform(in.dst, std::chrono::duration_cast<Ticks>(now).count());
}

void read_clock_by_message(Wave& wave, const Instruction& in) {
  constexpr i32 kRealTime = 0x83;
  if (in.immediate != kRealTime)
    fail(FaultKind::unsupported_instruction, "the emulator cannot send message ", in.immediate);
  read_clock(wave, in);
}

// There are no caches to write back or invalidate, but the host's threads need the ordering.
void fence(Wave&, const Instruction&) { std::atomic_thread_fence(std::memory_order_seq_cst); }

void add_cache_control(Table& table) {
  for (const char* name : {"buffer_wbl2", "buffer_inv"}) table.add(name, {fence, Kind::vmem});
  for (const char* name : {"s_dcache_inv", "s_dcache_wb", "s_dcache_inv_vol", "s_dcache_wb_vol"}) {
    table.add(name, {fence, Kind::smem});
  }
  table.add("global_inv", {fence, Kind::vmem});
  table.add("s_gl1_inv", {fence, Kind::smem});
  for (const char* name : {"buffer_gl0_inv", "buffer_gl1_inv", "global_wb", "global_wbinv"})
    table.add(name, {.run = fence, .kind = Kind::vmem, .traits = kUncounted});
  // A prefetch cannot fault.
  const Handler ignore = [](Wave&, const Instruction&) {};
  for (const char* name : {"global_prefetch_b8", "flat_prefetch_b8"})
    table.add(name, {.run = ignore, .kind = Kind::vmem, .traits = kUncounted, .bytes = 1});
  const Semantics prefetch{.run = ignore, .kind = Kind::smem, .traits = kUncounted};
  for (const std::string name : {"s_prefetch_inst", "s_prefetch_data"}) {
    table.add(name, prefetch.with(kLoads));
    table.add(name + "_pc_rel", prefetch);
  }
  table.add("s_buffer_prefetch_data", prefetch.with(kLoads | kBuffer));
}

}  // namespace

void add_scalar_memory(Table& table) {
  for (const u32 dwords : {1, 2, 4, 8, 16}) {
    const Semantics load{
        .run = run_scalar_load, .kind = Kind::smem, .traits = kLoads, .bytes = 4 * dwords};
    const std::string type = dwords == 1 ? "dword" : concat("dwordx", dwords);
    table.add("s_load_" + type, load);
    table.add("s_buffer_load_" + type, load.with(kBuffer));
  }
  for (const char* name : {"s_memtime", "s_memrealtime"}) {
    table.add(name, {.run = read_clock, .kind = Kind::smem, .bytes = 8});
  }
  for (const u32 bytes : {1, 2, 4, 8, 12, 16, 32, 64}) {
    for (const auto& [family, traits] :
         {std::pair{"s_load_", 0u}, {"s_buffer_load_", u32{kBuffer}}}) {
      const Semantics load{
          .run = run_scalar_load, .kind = Kind::smem, .traits = kLoads | traits, .bytes = bytes};
      table.add(concat(family, bytes < 4 ? "u" : "b", 8 * bytes), load);
      if (bytes < 4) table.add(concat(family, "i", 8 * bytes), load.with(kSigned));
    }
  }
  for (const Type type : {Type::uint32, Type::uint64}) {
    table.add(concat("s_sendmsg_rtn_b", 32 * dwords_of(type)),
              {.run = read_clock_by_message, .kind = Kind::smem, .dst = type});
  }
  add_cache_control(table);
}

}  // namespace emu
