// The HIP module API, of ROCm's library or of an emulator's. It fails with ROCKE_ERROR_LAUNCH.

#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace rocke::hip {

void* function(const char* name);
int current_device();
std::string arch_of(int device);

struct Allocation {
  uint64_t begin, end;
};

// The one that holds the address, if HIP knows it. What `hipMemMap` maps has none: HIP would give
// one piece, and an array may span many. This uses no stream, so a graph's capture may be under
// way.
std::optional<Allocation> allocation_of(uint64_t address);

struct Gpu {
  std::string arch;
  int compute_units;
};

// With the current one first. There are none if HIP is missing or does not start.
std::vector<Gpu> local_gpus();

// Waits for all that is queued on a device on which a module has been loaded.
void finish(int device) noexcept;

// One kernel, loaded on the current device.
class Module {
 public:
  Module(const std::string& binary, const std::string& kernel);
  Module(const Module&) = delete;
  ~Module();

  void* function() const { return function_; }

 private:
  void *module_ = nullptr, *function_ = nullptr;
};

void launch(void* function, std::array<uint32_t, 3> grid, uint32_t threads, void* stream,
            void** arguments);

}  // namespace rocke::hip
