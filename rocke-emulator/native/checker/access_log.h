// Logs one workgroup's accesses to global memory, with what its releases and acquires cover.
#pragma once

#include <atomic>
#include <optional>

#include "base/fault.h"
#include "checker/clock.h"
#include "semantics/transfer.h"

namespace emu {

struct AccessLog {
  // For each wave and queue, how many operations are covered. It is an offset into `counts`, and 0
  // covers nothing.
  using Frontier = u32;

  // One instruction, as one wave executed it.
  struct Step {
    Site site;
    u32 number;  // In its queue.
    Queue queue;
    LdsAccess::Action action;
    bool is_atomic;         // At the scope of the device. A load or a store can be.
    Frontier acquired = 0;  // The atomics that an acquire puts before it.
    // Of what may be a signal to other workgroups: the accesses that are over, the stores that all
    // can see, and the launch's clock on either side of it.
    Frontier completed = 0, visible = 0;
    u64 started = 0, ended = 0;
  };

  // What a step accessed: `count` pieces of `size` bytes, evenly spaced. A signal has one piece.
  struct Run {
    u64 begin;
    u32 step;
    u32 data;  // Of a store, as an offset into `stored`.
    u32 stride;
    u16 size;
    u8 count;
    bool is_atomic;  // As its step is, or it is the read that starts a compare-and-swap loop.

    u64 piece(u32 index) const { return begin + u64{index} * stride; }
    u64 end() const { return piece(count - 1) + size; }
    bool holds(u64 address) const {
      return address >= begin && address < end() && (address - begin) % stride < size;
    }
  };

  bool covers(Frontier frontier, const Step& step) const {
    return frontier && step.number <= counts[frontier + step.site.wave * kQueues + step.queue];
  }
  size_t bytes() const;

  std::vector<Step> steps;
  std::vector<Run> runs;
  std::vector<u32> signals;  // The runs of the steps that have times.
  std::vector<u32> counts = {0};
  std::vector<u8> stored;
};

// Follows LLVM's memory model for the agent scope (AMDGPUUsage, "Memory Model").
class AccessLogger {
 public:
  // `ordered` has, by wave, what the last barrier put before the other waves' accesses.
  AccessLogger(const Target& target, std::span<const Clock> clocks,
               std::span<const Clock::Counts> ordered, std::atomic<u64>& time);

  void start();
  // Call before the access is made.
  void record(Site site, Queue queue, const GlobalAccess& access);
  // Call after each vector memory instruction or wait, once the clocks show it.
  void follow(Site site);
  void pass_barrier();
  // Nothing, if the log grew too large.
  std::optional<AccessLog> finish();

 private:
  using Frontier = AccessLog::Frontier;

  // What each wave knows by itself, until a barrier shares it.
  struct Knowledge {
    std::vector<Frontier> of_wave;
    bool is_shared = true;
  };
  struct WriteBack {
    Frontier covered = 0;
    u64 number = 0;
  };

  void add_step(Site site, Queue queue, const GlobalAccess& access);
  void add_piece(u64 begin, u32 size, u32 data);
  Frontier behind(u32 wave, const Clock::Counts& own);
  Frontier joined(Frontier a, Frontier b);
  void learn(Knowledge& knowledge, u32 wave, Frontier frontier);
  void excuse_reads_before_swaps();

  const Target& target_;
  std::span<const Clock> clocks_;
  std::span<const Clock::Counts> ordered_;
  std::atomic<u64>& time_;
  AccessLog log_;
  Knowledge acquired_, written_back_;
  std::vector<WriteBack> write_backs_;  // By wave: the one that it has not waited for.
  size_t timed_ = 0;                    // The steps before this one have their times.
  bool is_full_ = false;
  struct {
    size_t steps = 0, runs = 0, stored = 0;
  } expected_;  // As the last workgroup had.
};

}  // namespace emu
