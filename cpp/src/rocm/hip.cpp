#include "rocm/hip.hpp"

#include <cstring>

#include "rocm/library.hpp"

namespace rocke::hip {
namespace {

struct Function {
  template <typename... Arguments>
  void operator()(Arguments... arguments) const;

  const char* name;
  void* address;
};

struct Api {
  Function find(const char* name) const { return {name, library.symbol(name)}; }

  Library library{"amdhip64", "ROCKE_HIP_LIB", ROCKE_ERROR_LAUNCH};
  Function error_string = find("hipGetErrorString"), get_device = find("hipGetDevice"),
           properties = find("hipGetDevicePropertiesR0600"), load = find("hipModuleLoadData"),
           unload = find("hipModuleUnload"), get_function = find("hipModuleGetFunction"),
           launch = find("hipModuleLaunchKernel"), device_count = find("hipGetDeviceCount"),
           address_range = find("hipMemGetAddressRange"), access = find("hipMemGetAccess"),
           take_error = find("hipGetLastError"), peek_error = find("hipPeekAtLastError"),
           set_device = find("hipSetDevice"), synchronize = find("hipDeviceSynchronize");
};

// Never destroyed: a bundle may be closed while the process exits.
const Api& api() {
  static const Api* const loaded = new Api;
  return *loaded;
}

template <typename... Arguments>
void Function::operator()(Arguments... arguments) const {
  if (const int status = Library::invoke(address, arguments...)) {
    const char* why = reinterpret_cast<const char* (*)(int)>(api().error_string.address)(status);
    fail(ROCKE_ERROR_LAUNCH, name, " failed: ", why ? why : "", " (error ", status, ")");
  }
}

// The fields of `hipDeviceProp_tR0600` that are used.
struct Properties {
  // On RDNA, HIP counts workgroup processors, which have two compute units each.
  Gpu gpu() const {
    const bool is_rdna = major >= 10 && std::pair(major, minor) < std::pair(12, 5);
    return {{gcn_arch_name, strnlen(gcn_arch_name, sizeof gcn_arch_name)},
            multiprocessors * (is_rdna ? 2 : 1)};
  }

  uint64_t before[45];
  int32_t major, minor, between[5], multiprocessors;
  uint64_t further[96];
  char gcn_arch_name[256];
  uint64_t after[7];
};
static_assert(sizeof(Properties) == 1472);

// `hipMemLocation`.
struct Location {
  int32_t type, id;
};
constexpr int32_t kDeviceLocation = 1;

}  // namespace

void* function(const char* name) { return api().library.symbol(name); }

int current_device() {
  int device = 0;
  api().get_device(&device);
  return device;
}

std::string arch_of(int device) {
  Properties properties{};
  api().properties(&properties, device);
  return properties.gpu().arch;
}

std::optional<Allocation> allocation_of(uint64_t address) {
  void *const pointer = reinterpret_cast<void*>(address), *base = nullptr;
  size_t size = 0;
  unsigned long long flags = 0;
  const Location location{kDeviceLocation, current_device()};
  const bool had_error = Library::invoke(api().peek_error.address);
  // `hipMemGetAccess` succeeds only on what `hipMemMap` has mapped.
  const bool is_whole = !Library::invoke(api().address_range.address, &base, &size, pointer) &&
                        Library::invoke(api().access.address, &flags, &location, pointer);
  // Or the caller would take it for an error of its own.
  if (!had_error) Library::invoke(api().take_error.address);
  // Registered host memory may be described by another of its addresses.
  const uint64_t begin = reinterpret_cast<uintptr_t>(base);
  if (!is_whole || address - begin >= size) return std::nullopt;
  return Allocation{begin, begin + size};
}

// It has an `Api` of its own, so that only a launch settles which library launches.
std::vector<Gpu> local_gpus() try {
  const Api hip;
  int current = 0, count = 0;
  if (Library::invoke(hip.device_count.address, &count) ||
      Library::invoke(hip.get_device.address, &current)) {
    return {};
  }
  std::vector<Gpu> gpus;
  for (int i = 0; i < count; ++i) {
    Properties properties{};
    if (Library::invoke(hip.properties.address, &properties, (current + i) % count)) continue;
    gpus.push_back(properties.gpu());
  }
  return gpus;
} catch (const Error&) {
  return {};
}

void finish(int device) noexcept {
  int current = device;
  Library::invoke(api().get_device.address, &current);
  if (Library::invoke(api().set_device.address, device)) return;
  Library::invoke(api().synchronize.address);
  Library::invoke(api().set_device.address, current);
}

Module::Module(const std::string& binary, const std::string& kernel) {
  api().load(&module_, static_cast<const void*>(binary.data()));
  try {
    api().get_function(&function_, module_, kernel.c_str());
  } catch (...) {
    Library::invoke(api().unload.address, module_);
    throw;
  }
}

Module::~Module() { Library::invoke(api().unload.address, module_); }

void launch(void* function, std::array<uint32_t, 3> grid, uint32_t threads, void* stream,
            void** arguments) {
  void** const extra = nullptr;
  api().launch(function, grid[0], grid[1], grid[2], threads, 1u, 1u, 0u, stream, arguments, extra);
}

}  // namespace rocke::hip
