// The HIP module API. Each target is one device, and every call has finished when it returns.
#include <unistd.h>

#include <climits>
#include <cstdlib>
#include <utility>

#include "runtime/interrupt.h"
#include "runtime/runtime.h"

using namespace emu;

namespace {

constexpr size_t kAllocationAlignment = 256;

const Target& device_target(int device) {
  if (device < 0 || size_t(device) >= targets().size()) {
    fail(FaultKind::no_such_device, "there is no device ", device, "; the emulator has ",
         targets().size());
  }
  return targets()[device];
}

// On RDNA, HIP counts workgroup processors, which have two compute units each.
int multiprocessors_of(const Target& target) {
  const bool is_rdna = target.major >= 10 && (target.major < 12 || target.minor < 5);
  return target.compute_units / (is_rdna ? 2 : 1);
}

int attribute_of(const Target& target, HipAttribute attribute) {
  switch (attribute) {
    case hipDeviceAttributeComputeCapabilityMajor: return target.major;
    case hipDeviceAttributeComputeCapabilityMinor: return target.minor;
    case hipDeviceAttributeMaxBlockDimX:
    case hipDeviceAttributeMaxBlockDimY:
    case hipDeviceAttributeMaxBlockDimZ:
    case hipDeviceAttributeMaxThreadsPerBlock: return kMaxWorkgroupSize;
    case hipDeviceAttributeMaxGridDimX:
    case hipDeviceAttributeMaxGridDimY:
    case hipDeviceAttributeMaxGridDimZ: return INT_MAX;
    case hipDeviceAttributeMultiprocessorCount: return multiprocessors_of(target);
    case hipDeviceAttributeMaxSharedMemoryPerBlock:
    case hipDeviceAttributeMaxSharedMemoryPerMultiprocessor: return target.lds_bytes;
    case hipDeviceAttributeWarpSize: return target.lanes;
  }
  fail(FaultKind::invalid_argument, "the emulator has no device attribute ", int{attribute});
}

u64 host_memory_bytes() { return u64(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE); }

HipDeviceProperties properties_of(const Target& target) {
  HipDeviceProperties properties{};
  concat("rocKE emulator (", target.name, ")").copy(properties.name, sizeof properties.name - 1);
  concat(target.name, target.is_gfx9() ? ":sramecc+:xnack-" : "")
      .copy(properties.gcnArchName, sizeof properties.gcnArchName - 1);
  properties.totalGlobalMem = host_memory_bytes();
  properties.sharedMemPerBlock = properties.maxSharedMemoryPerMultiProcessor = target.lds_bytes;
  properties.warpSize = target.lanes;
  properties.maxThreadsPerBlock = kMaxWorkgroupSize;
  std::ranges::fill(properties.maxThreadsDim, kMaxWorkgroupSize);
  std::ranges::fill(properties.maxGridSize, INT_MAX);
  properties.major = target.major;
  properties.minor = target.minor;
  properties.multiProcessorCount = multiprocessors_of(target);
  properties.canMapHostMemory = 1;
  return properties;
}

std::vector<u8> arguments_from_list(const Kernel& kernel, void** values) {
  std::vector<u8> bytes(kernel.kernarg_bytes);
  for (const Argument& argument : kernel.arguments) {
    const void* value = required(*required(values++, "kernelParams"), "an entry of kernelParams");
    std::copy_n(static_cast<const u8*>(value), argument.size, bytes.begin() + argument.offset);
  }
  return bytes;
}

std::vector<u8> arguments_from_buffer(const Kernel& kernel, void** extra) {
  const auto key = [&](u32 index) { return reinterpret_cast<u64>(extra[index]); };
  if (key(0) != kBufferPointer || key(2) != kBufferSize || key(4) != kEndOfParams) {
    fail(FaultKind::invalid_argument,
         "extra must be {BUFFER_POINTER, buffer, BUFFER_SIZE, &size, END}");
  }
  const size_t size = *static_cast<const size_t*>(required(extra[3], "the argument buffer's size"));
  size_t needed = 0;
  for (const Argument& argument : kernel.arguments)
    needed = std::max<size_t>(needed, argument.offset + argument.size);
  if (size < needed) {
    fail(FaultKind::invalid_argument, "kernel ", kernel.name, " takes ", needed,
         " bytes of arguments, not ", size);
  }
  if (needed == 0) return {};
  const auto* buffer = static_cast<const u8*>(required(extra[1], "the argument buffer"));
  return {buffer, buffer + needed};
}

void require_mapped(const void* pointer, size_t size, bool writing) {
  const u64 address = reinterpret_cast<u64>(pointer);
  const AddressSpace space = LockedRuntime()->address_space();
  if (!(writing ? space.writable : space.readable).nearest(address).holds(address, size)) {
    fail(FaultKind::invalid_argument, "the ", size, " bytes at ", Hex{address}, " are not all ",
         writing ? "writable " : "", "device memory");
  }
}

// Of repeated registrations the smallest goes first, and of equal ones a read-only one, so that
// what another user of the address still needs stays mapped.
bool remove_mapping(void* pointer, bool allocated) {
  const LockedRuntime runtime;
  const auto [first, last] = runtime->mappings.equal_range(reinterpret_cast<u64>(pointer));
  const auto reach = [](const Mapping& mapping) {
    return std::pair{mapping.size, mapping.writable};
  };
  auto chosen = last;
  for (auto entry = first; entry != last; ++entry) {
    if (bool(entry->second.allocation) != allocated) continue;
    if (chosen == last || reach(entry->second) < reach(chosen->second)) chosen = entry;
  }
  if (chosen == last) return false;
  runtime->mappings.erase(chosen);
  return true;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

// Devices.

int hipInit(unsigned flags) {
  return guarded([&] {
    if (flags) fail(FaultKind::invalid_argument, "hipInit's flags must be 0, not ", flags);
  });
}

int hipRuntimeGetVersion(int* version) {
  return guarded([&] { *required(version, "version") = kHipVersion; });
}

int hipDriverGetVersion(int* version) { return hipRuntimeGetVersion(version); }

int hipGetDeviceCount(int* count) {
  return guarded([&] { *required(count, "count") = targets().size(); });
}

int hipGetDevice(int* device) {
  return guarded([&] { *required(device, "device") = this_thread().device; });
}

int hipSetDevice(int device) {
  return guarded([&] {
    device_target(device);
    this_thread().device = device;
  });
}

int hipGetDevicePropertiesR0600(HipDeviceProperties* properties, int device) {
  return guarded(
      [&] { *required(properties, "properties") = properties_of(device_target(device)); });
}

int hipDeviceGetAttribute(int* value, HipAttribute attribute, int device) {
  return guarded(
      [&] { *required(value, "value") = attribute_of(device_target(device), attribute); });
}

int hipDeviceSynchronize() { return hipSuccess; }

// Modules.

int hipModuleLoadData(void** module, const void* image) {
  return guarded([&] {
    required(module, "module");
    auto object =
        std::make_shared<const CodeObject>(Elf::copy_from_memory(required(image, "image")));
    const Target& device = device_target(this_thread().device);
    if (&object->target() != &device) {
      fail(FaultKind::wrong_target, "the code object is for ", object->target().name,
           ", but the current device is ", device.name);
    }
    *module = LockedRuntime()->add_module(std::move(object));
  });
}

int hipModuleUnload(void* module) {
  return guarded([&] { LockedRuntime()->remove_module(module); });
}

int hipModuleGetFunction(void** function, void* module, const char* name) {
  return guarded([&] {
    required(function, "function");
    required(name, "name");
    const LockedRuntime runtime;
    std::string known;
    for (void* handle : runtime->modules.at(module).functions) {
      const std::string& candidate = runtime->functions.at(handle).kernel->name;
      if (candidate == name) return void(*function = handle);
      known += concat(known.empty() ? "" : ", ", candidate);
    }
    fail(FaultKind::no_such_kernel, "the code object has no kernel ", name, "; it has ", known);
  });
}

int hipModuleLaunchKernel(void* function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                          unsigned block_x, unsigned block_y, unsigned block_z, unsigned lds_bytes,
                          void* stream, void** kernel_params, void** extra) {
  return guarded([&] {
    if (kernel_params && extra)
      fail(FaultKind::invalid_argument, "give kernelParams or extra, not both");
    LockedRuntime()->require_stream(stream);
    const auto [object, kernel] = Function(LockedRuntime()->functions.at(function));
    AddressSpace memory = LockedRuntime()->address_space();
    ThreadState& thread = this_thread();
    memory.counted = thread.counted;
    const InterruptWatch watch;
    thread.counters += run({
        .object = *object,
        .kernel = *kernel,
        .grid = {grid_x, grid_y, grid_z},
        .block = {block_x, block_y, block_z},
        .dynamic_lds_bytes = lds_bytes,
        .arguments = extra ? arguments_from_buffer(*kernel, extra)
                           : arguments_from_list(*kernel, kernel_params),
        .memory = std::move(memory),
        .checking = thread.checking,
        .workgroups_may_race = workgroups_may_race(),
        .instruction_limit = thread.instruction_limit,
        .interrupted = watch.flag(),
    });
  });
}

// Memory.

int hipMalloc(void** pointer, size_t size) {
  return guarded([&] {
    *required(pointer, "pointer") = nullptr;
    if (size == 0) return;
    void* memory = nullptr;
    // One byte more, so that two allocations never touch and hide an overrun.
    if (size > host_memory_bytes() ||
        posix_memalign(&memory, kAllocationAlignment, size + 1) != 0) {
      fail(FaultKind::out_of_memory, "cannot allocate ", size, " bytes");
    }
    const Mapping mapping{size, true, {std::memset(memory, kPoison, size), std::free}};
    LockedRuntime()->mappings.emplace(reinterpret_cast<u64>(memory), mapping);
    *pointer = memory;
  });
}

int hipFree(void* pointer) {
  return guarded([&] {
    if (pointer && !remove_mapping(pointer, true)) {
      fail(FaultKind::invalid_argument, Hex{reinterpret_cast<u64>(pointer)},
           " is not a live allocation");
    }
  });
}

int hipMemcpyAsync(void* to, const void* from, size_t size, HipMemcpyKind kind, void* stream) {
  return guarded([&] {
    LockedRuntime()->require_stream(stream);
    if (kind < 0 || kind > hipMemcpyDefault)
      fail(FaultKind::invalid_argument, "there is no copy kind ", int{kind});
    if (size == 0) return;
    if (kind == hipMemcpyHostToDevice || kind == hipMemcpyDeviceToDevice)
      require_mapped(to, size, true);
    if (kind == hipMemcpyDeviceToHost || kind == hipMemcpyDeviceToDevice)
      require_mapped(from, size, false);
    std::memmove(required(to, "the destination"), required(from, "the source"), size);
  });
}

int hipMemcpy(void* to, const void* from, size_t size, HipMemcpyKind kind) {
  return hipMemcpyAsync(to, from, size, kind, nullptr);
}

int hipMemsetAsync(void* to, int value, size_t size, void* stream) {
  return guarded([&] {
    LockedRuntime()->require_stream(stream);
    if (size == 0) return;
    require_mapped(to, size, true);
    std::memset(to, value, size);
  });
}

int hipMemset(void* to, int value, size_t size) { return hipMemsetAsync(to, value, size, nullptr); }

int hipHostRegister(void* pointer, size_t size, unsigned flags) {
  return guarded([&] {
    const u64 address = reinterpret_cast<u64>(required(pointer, "pointer"));
    if (size == 0 || address + size < address)
      fail(FaultKind::invalid_argument, "cannot register ", size, " bytes");
    LockedRuntime()->mappings.emplace(address,
                                      Mapping{size, !(flags & hipHostRegisterReadOnly), nullptr});
  });
}

int hipHostGetDevicePointer(void** device_pointer, void* pointer, unsigned) {
  return guarded([&] {
    require_mapped(pointer, 1, false);
    *required(device_pointer, "device_pointer") = pointer;
  });
}

int hipPointerGetAttribute(void* value, HipPointerAttribute attribute, void* pointer) {
  return guarded([&] {
    if (attribute != HIP_POINTER_ATTRIBUTE_DEVICE_ORDINAL)
      fail(FaultKind::invalid_argument, "the emulator has no pointer attribute ", int{attribute});
    const u64 address = reinterpret_cast<u64>(pointer);
    const LockedRuntime runtime;
    for (const auto& [begin, mapping] : runtime->mappings) {
      if (Range{begin, begin + mapping.size}.holds(address, 1))
        return store<int>(required(value, "data"), mapping.device);
    }
    fail(FaultKind::invalid_argument, Hex{address}, " is neither allocated nor registered");
  });
}

// Registrations that overlap count as one allocation.
int hipMemGetAddressRange(void** base, size_t* size, void* pointer) {
  const u64 address = reinterpret_cast<u64>(pointer);
  Range joined{0, 0};
  for (const LockedRuntime runtime; const auto& [begin, mapping] : runtime->mappings) {
    if (begin >= joined.end) {
      if (begin > address) break;
      joined.begin = begin;
    }
    joined.end = std::max(joined.end, begin + mapping.size);
  }
  if (!joined.holds(address, 1)) return this_thread().last_error = hipErrorNotFound;
  if (base) *base = reinterpret_cast<void*>(joined.begin);
  if (size) *size = joined.end - joined.begin;
  return hipSuccess;
}

// It is for memory that `hipMemMap` has mapped, and the emulator has none.
int hipMemGetAccess(unsigned long long*, const void*, void*) {
  return this_thread().last_error = hipErrorInvalidValue;
}

int hipHostUnregister(void* pointer) {
  return guarded([&] {
    if (!remove_mapping(pointer, false)) {
      fail(FaultKind::not_registered, Hex{reinterpret_cast<u64>(pointer)}, " is not registered");
    }
  });
}

// Streams and events.

int hipStreamCreateWithFlags(void** stream, unsigned) {
  return guarded([&] { *required(stream, "stream") = LockedRuntime()->streams.add(true); });
}

int hipStreamCreate(void** stream) { return hipStreamCreateWithFlags(stream, 0); }

int hipStreamDestroy(void* stream) {
  return guarded([&] { LockedRuntime()->streams.remove(stream); });
}

int hipStreamSynchronize(void* stream) {
  return guarded([&] { LockedRuntime()->require_stream(stream); });
}

int hipStreamQuery(void* stream) { return hipStreamSynchronize(stream); }

int hipEventCreateWithFlags(void** event, unsigned) {
  return guarded([&] { *required(event, "event") = LockedRuntime()->events.add(std::nullopt); });
}

int hipEventCreate(void** event) { return hipEventCreateWithFlags(event, 0); }

int hipEventDestroy(void* event) {
  return guarded([&] { LockedRuntime()->events.remove(event); });
}

int hipEventRecord(void* event, void* stream) {
  return guarded([&] {
    const LockedRuntime runtime;
    runtime->require_stream(stream);
    runtime->events.at(event) = Time::clock::now();
  });
}

int hipEventSynchronize(void* event) {
  return guarded([&] { LockedRuntime()->events.at(event); });
}

int hipEventQuery(void* event) { return hipEventSynchronize(event); }

int hipStreamWaitEvent(void* stream, void* event, unsigned) {
  const int status = hipStreamSynchronize(stream);
  return status == hipSuccess ? hipEventSynchronize(event) : status;
}

// The host's time, which says nothing of a GPU's.
int hipEventElapsedTime(float* milliseconds, void* start, void* stop) {
  return guarded([&] {
    const LockedRuntime runtime;
    const std::optional<Time> from = runtime->events.at(start), to = runtime->events.at(stop);
    if (!from || !to) fail(FaultKind::invalid_handle, "an event has not been recorded");
    *required(milliseconds, "milliseconds") =
        std::chrono::duration<float, std::milli>(*to - *from).count();
  });
}

// Errors.

int hipPeekAtLastError() { return this_thread().last_error; }

int hipGetLastError() { return std::exchange(this_thread().last_error, hipSuccess); }

const char* hipGetErrorName(int error) {
#define EMU_NAME(name, value, description) \
  if (error == value) return #name;
  EMU_HIP_ERRORS(EMU_NAME)
#undef EMU_NAME
  return "hipErrorUnknown";
}

const char* hipGetErrorString(int error) {
#define EMU_DESCRIPTION(name, value, description) \
  if (error == value) return description;
  EMU_HIP_ERRORS(EMU_DESCRIPTION)
#undef EMU_DESCRIPTION
  return "unknown error";
}

}  // extern "C"
#pragma GCC visibility pop
