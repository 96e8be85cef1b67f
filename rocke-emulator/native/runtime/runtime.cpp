// The process's and the threads' state, and the translation of faults into HIP's statuses.
#include "runtime/runtime.h"

#include <pthread.h>
#include <strings.h>

#include <cstdlib>

namespace emu {
namespace {

constexpr u64 kDefaultInstructionLimit = u64{1} << 25;

std::mutex runtime_mutex;

Runtime& runtime() {
  // Never destroyed, so that a thread which outlives main() can still use it.
  static Runtime& instance = *new Runtime;
  return instance;
}

// A child must not inherit the lock from a thread that does not exist in it.
[[maybe_unused]] const int kForkHandlers = pthread_atfork(
    [] { runtime_mutex.lock(); }, [] { runtime_mutex.unlock(); }, [] { runtime_mutex.unlock(); });

// 0 if the variable is unset, or is not a number.
u64 number_from_environment(const char* name) {
  const char* text = std::getenv(name);
  return text ? std::strtoull(text, nullptr, 10) : 0;
}

// On unless it plainly says otherwise, so that no spelling of "yes" leaves a kernel unchecked.
bool flag_from_environment(const char* name) {
  const char* text = std::getenv(name);
  if (!text) return false;
  for (const char* no : {"", "0", "false", "no", "off"}) {
    if (strcasecmp(text, no) == 0) return false;
  }
  return true;
}

struct Translation {
  const char* name;
  HipError status;
};

Translation translate(FaultKind kind) {
  switch (kind) {
#define EMU_TRANSLATE(name, status) \
  case FaultKind::name: return {#name, status}
    EMU_TRANSLATE(invalid_code_object, hipErrorInvalidImage);
    EMU_TRANSLATE(wrong_target, hipErrorNoBinaryForGpu);
    EMU_TRANSLATE(invalid_argument, hipErrorInvalidValue);
    EMU_TRANSLATE(invalid_handle, hipErrorInvalidHandle);
    EMU_TRANSLATE(no_such_device, hipErrorInvalidDevice);
    EMU_TRANSLATE(not_registered, hipErrorHostMemoryNotRegistered);
    EMU_TRANSLATE(no_such_kernel, hipErrorNotFound);
    EMU_TRANSLATE(out_of_memory, hipErrorOutOfMemory);
    EMU_TRANSLATE(illegal_instruction, hipErrorLaunchFailure);
    EMU_TRANSLATE(unsupported_instruction, hipErrorLaunchFailure);
    EMU_TRANSLATE(trap, hipErrorLaunchFailure);
    EMU_TRANSLATE(global_out_of_bounds, hipErrorIllegalAddress);
    EMU_TRANSLATE(lds_out_of_bounds, hipErrorIllegalAddress);
    EMU_TRANSLATE(scratch_out_of_bounds, hipErrorIllegalAddress);
    EMU_TRANSLATE(missing_wait, hipErrorLaunchFailure);
    EMU_TRANSLATE(missing_wait_states, hipErrorLaunchFailure);
    EMU_TRANSLATE(hardware_bug, hipErrorLaunchFailure);
    EMU_TRANSLATE(lds_race, hipErrorLaunchFailure);
    EMU_TRANSLATE(global_race, hipErrorLaunchFailure);
    EMU_TRANSLATE(divergence, hipErrorLaunchFailure);
    EMU_TRANSLATE(uninitialised_lds, hipErrorLaunchFailure);
    EMU_TRANSLATE(deadlock, hipErrorLaunchTimeOut);
    EMU_TRANSLATE(instruction_limit, hipErrorLaunchTimeOut);
    EMU_TRANSLATE(interrupted, hipErrorLaunchFailure);
#undef EMU_TRANSLATE
    case FaultKind::internal_error: break;
  }
  return {"internal_error", hipErrorUnknown};
}

}  // namespace

ThreadState::ThreadState()
    : checking(flag_from_environment("ROCKE_EMULATOR_CHECK")),
      instruction_limit(number_from_environment("ROCKE_EMULATOR_INSTRUCTION_LIMIT")) {
  if (instruction_limit == 0) instruction_limit = kDefaultInstructionLimit;
}

ThreadState& this_thread() {
  thread_local ThreadState state;
  return state;
}

LockedRuntime::LockedRuntime() : lock_(runtime_mutex), runtime_(runtime()) {}

void* Runtime::add_module(std::shared_ptr<const CodeObject> object) {
  Module module{object, {}};
  for (const Kernel& kernel : object->kernels())
    module.functions.push_back(functions.add({object, &kernel}));
  return modules.add(std::move(module));
}

void Runtime::remove_module(void* module) {
  for (void* function : modules.at(module).functions) functions.remove(function);
  modules.remove(module);
}

void Runtime::require_stream(void* stream) {
  if (reinterpret_cast<u64>(stream) > hipStreamPerThread) streams.at(stream);
}

AddressSpace Runtime::address_space() const {
  AddressSpace space;
  for (const auto& [begin, mapping] : mappings) {
    space.add({begin, begin + mapping.size}, mapping.writable);
    if (mapping.allocation) space.allocations.push_back(mapping.allocation);
  }
  return space;
}

const char* name_of(FaultKind kind) { return translate(kind).name; }

HipError record_failure() noexcept {
  ThreadState& thread = this_thread();
  try {
    throw;
  } catch (Fault& fault) {
    thread.fault = std::move(fault);
  } catch (const std::bad_alloc&) {
    thread.fault = Fault{FaultKind::out_of_memory, "out of memory"};
  } catch (const std::exception& error) {
    thread.fault = Fault{FaultKind::internal_error, concat("the emulator failed: ", error.what())};
  }
  return thread.last_error = translate(thread.fault->kind).status;
}

bool workgroups_may_race() { return flag_from_environment("ROCKE_EMULATOR_WORKGROUPS_MAY_RACE"); }

}  // namespace emu
