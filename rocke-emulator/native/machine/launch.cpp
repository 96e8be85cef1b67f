// Checks a launch, writes its arguments and dispatch packet, and schedules its workgroups.
#include "machine/launch.h"

#include <cfenv>
#include <map>
#include <mutex>
#include <system_error>
#include <thread>

#include "machine/workgroup.h"

#ifdef __linux__
#include <sched.h>
#endif

namespace emu {
namespace {

// hsa_kernel_dispatch_packet_t
struct Packet {
  u16 header, dimensions, block[3], reserved0;
  u32 grid[3], scratch_bytes, lds_bytes;
  u64 kernel_object, kernarg, reserved1, signal;
};

void validate(const Launch& launch) {
  const auto refuse = [&](const auto&... parts) {
    fail(FaultKind::invalid_argument, "cannot launch ", launch.kernel.name, ": ", parts...);
  };
  const auto show = [](const Dimensions& d) {
    return concat("(", d[0], ", ", d[1], ", ", d[2], ")");
  };
  double work_items = 1, workgroups = 1;
  for (u32 axis = 0; axis < 3; ++axis) {
    const u64 extent = u64{launch.grid[axis]} * launch.block[axis];
    if (extent == 0 || extent > ~0u) {
      refuse("grid ", show(launch.grid), " times block ", show(launch.block),
             " must be from 1 to 2^32 - 1 on each axis");
    }
    work_items *= launch.block[axis];
    workgroups *= launch.grid[axis];
  }
  if (workgroups >= 0x1p63) refuse("grid ", show(launch.grid), " has 2^63 workgroups or more");
  if (work_items > launch.kernel.max_workgroup_size) {
    refuse("block ", show(launch.block), " has more than the kernel's limit of ",
           launch.kernel.max_workgroup_size, " work-items");
  }
  const Target& target = launch.object.target();
  if (target.since(Generation::gfx12) && std::max(launch.grid[1], launch.grid[2]) > 1 << 16)
    refuse("grid ", show(launch.grid), " has more than 65536 workgroups in y or z on ",
           target.name);
  if (const char* feature = launch.kernel.lacked) {
    fail(FaultKind::unsupported_instruction, "kernel ", launch.kernel.name, " uses ", feature,
         ", which the emulator lacks on ", target.name);
  }
  const u64 lds_bytes = u64{launch.kernel.descriptor.lds_bytes} + launch.dynamic_lds_bytes;
  if (lds_bytes > target.lds_bytes) {
    refuse("LDS ", lds_bytes, " > ", target.lds_bytes, " bytes on ", target.name);
  }
}

u32 dimensions_used(const Launch& launch) {
  u32 count = 3;
  while (count > 1 && launch.grid[count - 1] == 1 && launch.block[count - 1] == 1) --count;
  return count;
}

// Those not named here, such as offsets, remainders and the printf buffer, are zero.
u64 hidden_value(const Launch& launch, std::string_view kind) {
  const u32 axis = kind.back() - 'x';
  if (axis < 3 && kind.starts_with("hidden_block_count_")) return launch.grid[axis];
  if (axis < 3 && kind.starts_with("hidden_group_size_")) return launch.block[axis];
  if (kind == "hidden_grid_dims") return dimensions_used(launch);
  if (kind == "hidden_dynamic_lds_size") return launch.dynamic_lds_bytes;
  if (kind == "hidden_shared_base") return kLdsAperture;
  if (kind == "hidden_private_base") return kScratchAperture;
  return 0;
}

std::vector<u8> write_kernarg(const Launch& launch) {
  constexpr u32 kWidestLoad = 64;  // The compiler rounds its loads of arguments up.
  const Descriptor& descriptor = launch.kernel.descriptor;
  const u32 preloaded = descriptor.preload_offset() + 4 * descriptor.preload_dwords();
  std::vector<u8> kernarg = launch.arguments;
  kernarg.resize(std::max(launch.kernel.kernarg_bytes, preloaded) + kWidestLoad);
  for (const Argument& argument : launch.kernel.hidden_arguments) {
    const u64 value = hidden_value(launch, argument.kind);
    std::memcpy(&kernarg[argument.offset], &value, std::min<size_t>(argument.size, sizeof value));
  }
  return kernarg;
}

Packet write_packet(const Launch& launch, Bytes kernarg) {
  Packet packet{};
  packet.dimensions = dimensions_used(launch);
  for (u32 axis = 0; axis < 3; ++axis) {
    packet.block[axis] = launch.block[axis];
    packet.grid[axis] = launch.grid[axis] * launch.block[axis];
  }
  packet.scratch_bytes = launch.kernel.descriptor.scratch_bytes;
  packet.lds_bytes = launch.lds_bytes();
  packet.kernarg = reinterpret_cast<u64>(kernarg.data());
  return packet;
}

u32 available_threads() {
#ifdef __linux__
  if (cpu_set_t cpus; sched_getaffinity(0, sizeof cpus, &cpus) == 0) return CPU_COUNT(&cpus);
#endif
  return std::max(1u, std::thread::hardware_concurrency());
}

// The host program may round otherwise, or flush subnormals. The emulated arithmetic must not.
class DefaultFloatingPoint {
 public:
  DefaultFloatingPoint() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatingPoint() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
};

// Workgroups start in order, and each runs to its end, unless it seems to wait for another. Then
// it is parked and later ones start, as if each compute unit held one.
//
// Threads live for one launch only, so that a forked process inherits nothing half-alive.
class Scheduler {
 public:
  Scheduler(const Launch& launch, const Dispatch& dispatch)
      : launch_(launch),
        dispatch_(dispatch),
        total_(u64{launch.grid[0]} * launch.grid[1] * launch.grid[2]) {
    if (launch.checking && !launch.workgroups_may_race && total_ > 1)
      log_ = std::make_unique<GridLog>();
  }

  Counters run() {
    const DefaultFloatingPoint floating_point;  // New threads inherit it.
    do {
      start_in_parallel();
      if (!failures_.empty()) std::rethrow_exception(failures_.begin()->second);
      resume_parked();
    } while (next_ < total_ || !parked_.empty());
    if (const auto race = log_ ? log_->find_race(launch_.object.target()) : std::nullopt)
      throw explain(launch_, *race);
    return counters_;
  }

 private:
  void retire(u64 number, Workgroup& group) {
    counters_ += group.counters();
    if (log_) log_->add(number, group.take_log());
  }

  void start_in_parallel() {
    const u64 helpers_wanted = std::min<u64>(available_threads(), total_ - next_);
    std::vector<std::thread> helpers;
    helpers.reserve(helpers_wanted);
    try {
      while (helpers.size() + 1 < helpers_wanted) helpers.emplace_back([this] { work(); });
    } catch (const std::system_error&) {
      // Fewer threads do the same work.
    }
    work();
    for (std::thread& helper : helpers) helper.join();
  }

  void work() {
    std::unique_ptr<Workgroup> group;
    std::unique_lock lock(mutex_);
    while (next_ < total_ && failures_.empty() &&
           parked_.size() < launch_.object.target().compute_units) {
      const u64 number = next_++;
      lock.unlock();
      try {
        if (!group) group = std::make_unique<Workgroup>(launch_, dispatch_, log_.get());
        group->start(number);
        const bool finished = group->run() == Workgroup::Stop::ended;
        lock.lock();
        if (finished) retire(number, *group);
        if (!finished) parked_[number] = std::move(group);
      } catch (...) {
        if (!lock) lock.lock();
        failures_[number] = std::current_exception();
      }
    }
  }

  // Nothing else runs meanwhile, so if none of them ends or changes memory, the stalled ones never
  // will. Those that poll may yet give up, and share one instruction limit.
  void resume_parked() {
    bool progress = parked_.empty();
    const Workgroup* polling = nullptr;
    for (auto entry = parked_.begin(); entry != parked_.end();) {
      Workgroup& group = *entry->second;
      const u64 changes = group.global_changes(), executed = group.executed();
      const Workgroup::Stop stop = group.run();
      const bool finished = stop == Workgroup::Stop::ended;
      progress |= finished || group.global_changes() != changes;
      executed_in_vain_ += group.executed() - executed;
      if (stop == Workgroup::Stop::polling && !polling) polling = &group;
      if (finished) retire(entry->first, group);
      entry = finished ? parked_.erase(entry) : std::next(entry);
    }
    if (progress) executed_in_vain_ = 0;
    if (!progress && !polling) parked_.begin()->second->report_deadlock();
    if (executed_in_vain_ > launch_.instruction_limit) polling->report_endless();
  }

  const Launch& launch_;
  const Dispatch& dispatch_;
  const u64 total_;
  std::unique_ptr<GridLog> log_;
  std::mutex mutex_;
  u64 next_ = 0, executed_in_vain_ = 0;
  std::map<u64, std::unique_ptr<Workgroup>> parked_;
  std::map<u64, std::exception_ptr> failures_;
  Counters counters_;
};

}  // namespace

Counters run(Launch launch) {
  validate(launch);
  const std::vector<u8> kernarg = write_kernarg(launch);
  const Packet packet = write_packet(launch, kernarg);
  const Dispatch dispatch{kernarg, {reinterpret_cast<const u8*>(&packet), sizeof packet}};
  for (const Bytes bytes : {dispatch.kernarg, dispatch.packet}) {
    const u64 begin = reinterpret_cast<u64>(bytes.data());
    launch.memory.add({begin, begin + bytes.size()}, false);
  }
  for (const Elf::Segment& segment : launch.object.elf().loadable_segments()) {
    const u64 begin = launch.object.base() + segment.address;
    launch.memory.add({begin, begin + segment.memory_size}, segment.writable());
  }
  return Scheduler(launch, dispatch).run();
}

}  // namespace emu
