// The state behind the C interface: what the process has loaded and allocated, and what each thread
// has chosen. Launches are synchronous, so streams and events are only handles.
#pragma once

#include <chrono>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "machine/launch.h"
#include "runtime/hip.h"

namespace emu {

struct ThreadState {
  ThreadState();

  int device = 0;
  bool checking;
  u64 instruction_limit;
  Counters counters;
  std::vector<rocke_emulator_traffic*> counted;
  std::optional<Fault> fault;
  HipError last_error = hipSuccess;
};

ThreadState& this_thread();

// A kernel, and a hold on the code object that it is in.
struct Function {
  std::shared_ptr<const CodeObject> object;
  const Kernel* kernel;
};

// A range that kernels may touch.
struct Mapping {
  u64 size;
  bool writable;
  std::shared_ptr<void> allocation;  // Null if it is the caller's own memory.
  int device = this_thread().device;
};

using Time = std::chrono::steady_clock::time_point;

// Objects by handle. A handle is never reused, so a stale one is always refused.
template <class T>
class Handles {
 public:
  explicit Handles(const char* noun) : noun_(noun) {}

  void* add(T object) {
    objects_.emplace(next_ += 16, std::move(object));
    return reinterpret_cast<void*>(next_);
  }

  T& at(const void* handle) {
    const u64 key = reinterpret_cast<u64>(handle);
    const auto found = objects_.find(key);
    if (found == objects_.end())
      fail(FaultKind::invalid_handle, Hex{key}, " is not a live ", noun_);
    return found->second;
  }

  void remove(const void* handle) {
    at(handle);
    objects_.erase(reinterpret_cast<u64>(handle));
  }

 private:
  const char* noun_;
  u64 next_ = 0x1000;
  std::map<u64, T> objects_;
};

struct Module {
  std::shared_ptr<const CodeObject> object;
  std::vector<void*> functions;  // One handle a kernel.
};

struct Runtime {
  Handles<Module> modules{"module"};
  Handles<Function> functions{"function"};
  Handles<bool> streams{"stream"};
  Handles<std::optional<Time>> events{"event"};
  std::multimap<u64, Mapping> mappings;  // By first address. They may overlap and repeat.

  void* add_module(std::shared_ptr<const CodeObject> object);
  void remove_module(void* module);
  void require_stream(void* stream);
  AddressSpace address_space() const;
};

// Holds the process's one Runtime locked, for as long as it lives.
class LockedRuntime {
 public:
  LockedRuntime();
  Runtime* operator->() const { return &runtime_; }

 private:
  std::unique_lock<std::mutex> lock_;
  Runtime& runtime_;
};

const char* name_of(FaultKind kind);

// Keeps the exception being handled as the thread's fault, and returns its status.
HipError record_failure() noexcept;

// No exception crosses the C interface.
template <class Body>
HipError guarded(Body body) noexcept {
  try {
    body();
    return hipSuccess;
  } catch (...) {
    return record_failure();
  }
}

template <class T>
T* required(T* pointer, const char* name) {
  if (!pointer) fail(FaultKind::invalid_argument, name, " is null");
  return pointer;
}

// What ROCKE_EMULATOR_WORKGROUPS_MAY_RACE says now.
bool workgroups_may_race();

}  // namespace emu
