#include "rocm/hip.hpp"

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
           launch = find("hipModuleLaunchKernel");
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

// The one field of `hipDeviceProp_tR0600` that is used.
struct Properties {
  uint64_t before[145];
  char gcn_arch_name[256];
  uint64_t after[7];
};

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
  properties.gcn_arch_name[sizeof properties.gcn_arch_name - 1] = '\0';
  return properties.gcn_arch_name;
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
