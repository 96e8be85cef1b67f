// Drives the emulator as a HIP program with no Python would, compiled against HIP's own headers.
// Its argument is a gfx950 code object whose kernel `test` doubles 64 floats into its second array.
#include <hip/hip_runtime_api.h>
#include <sys/mman.h>

#include <cmath>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <iterator>
#include <numeric>
#include <string>
#include <vector>

#include "rocke_emulator.h"

static int failures = 0;

#define EXPECT(condition) \
  if (!(condition)) ++failures, std::printf("line %d: %s\n", __LINE__, #condition)
#define OK(call) EXPECT((call) == hipSuccess)

constexpr size_t kBytes = 64 * sizeof(float);

static hipError_t launch(hipFunction_t function, void* in, void* out,
                         hipStream_t stream = nullptr) {
  void* params[] = {&in, &out};
  return hipModuleLaunchKernel(function, 1, 1, 1, 64, 1, 1, 0, stream, params, nullptr);
}

static bool lies_in(void* pointer, void* allocation) {
  hipDeviceptr_t base = nullptr;
  size_t size = 0;
  static_assert(sizeof(hipMemLocation) == 8 && hipMemLocationTypeDevice == 1);
  const hipMemLocation device{hipMemLocationTypeDevice, 0};
  unsigned long long access = 0;
  EXPECT(hipMemGetAccess(&access, &device, pointer) == hipErrorInvalidValue);
  EXPECT(hipGetLastError() == hipErrorInvalidValue);
  return hipMemGetAddressRange(&base, &size, pointer) == hipSuccess && base == allocation &&
         size == kBytes;
}

static void describe_devices() {
  int count = 0, version = 0, value = 0;
  OK(hipInit(0));
  OK(hipRuntimeGetVersion(&version));
  OK(hipGetDeviceCount(&count));
  EXPECT(version >= 60000000 && count == 5);
  EXPECT(hipSetDevice(count) == hipErrorInvalidDevice);
  EXPECT(hipGetLastError() == hipErrorInvalidDevice && hipGetLastError() == hipSuccess);

  hipDeviceProp_t device;
  OK(hipGetDeviceProperties(&device, 0));
  EXPECT(std::string(device.gcnArchName).starts_with("gfx942:") &&
         device.multiProcessorCount == 304);
  for (const auto& [index, name] : {std::pair{2, "gfx1151"}, {3, "gfx1201"}, {4, "gfx1250"}}) {
    OK(hipGetDeviceProperties(&device, index));
    EXPECT(std::string(device.gcnArchName) == name && device.warpSize == 32);
  }
  EXPECT(device.sharedMemPerBlock == 327680);
  OK(hipGetDeviceProperties(&device, 1));
  EXPECT(std::string(device.gcnArchName).starts_with("gfx950:") && device.major == 9 &&
         device.minor == 5);
  EXPECT(device.sharedMemPerBlock == 163840 && device.maxSharedMemoryPerMultiProcessor == 163840);
  EXPECT(device.warpSize == 64 && device.maxThreadsDim[2] == 1024 && device.canMapHostMemory);
  const std::pair<hipDeviceAttribute_t, int> attributes[] = {
      {hipDeviceAttributeMultiprocessorCount, 256},
      {hipDeviceAttributeWarpSize, 64},
      {hipDeviceAttributeMaxThreadsPerBlock, 1024},
      {hipDeviceAttributeMaxBlockDimZ, 1024},
      {hipDeviceAttributeMaxGridDimX, 0x7fffffff},
      {hipDeviceAttributeMaxSharedMemoryPerBlock, 163840},
      {hipDeviceAttributeMaxSharedMemoryPerMultiprocessor, 163840},
      {hipDeviceAttributeComputeCapabilityMajor, 9},
      {hipDeviceAttributeComputeCapabilityMinor, 5},
  };
  for (const auto& [attribute, expected] : attributes) {
    EXPECT(hipDeviceGetAttribute(&value, attribute, 1) == hipSuccess && value == expected);
  }
}

// hipModuleLoadData is given no size, so a truncated image may end where mapped memory does.
static void load_truncated(const std::vector<char>& image) {
  constexpr size_t kRegion = 1 << 16, kKept = 200;
  char* region =
      static_cast<char*>(mmap(nullptr, 2 * kRegion, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  mprotect(region, kRegion, PROT_READ | PROT_WRITE);
  hipModule_t module;
  EXPECT(hipModuleLoadData(&module, std::memcpy(region + kRegion - kKept, image.data(), kKept)) ==
         hipErrorInvalidImage);
  EXPECT(std::strstr(rocke_emulator_take_fault(nullptr), "truncated"));
}

static void use_device_memory(hipFunction_t function) {
  std::vector<float> host(64);
  void *in, *out;
  OK(hipMalloc(&in, kBytes));
  OK(hipMalloc(&out, kBytes));
  int device, owner = -1;
  const auto kOrdinal = HIP_POINTER_ATTRIBUTE_DEVICE_ORDINAL;
  OK(hipGetDevice(&device));
  OK(hipPointerGetAttribute(&owner, kOrdinal, static_cast<char*>(out) + kBytes - 1));
  EXPECT(owner == device);
  EXPECT(hipPointerGetAttribute(&owner, kOrdinal, host.data()) == hipErrorInvalidValue);
  EXPECT(lies_in(static_cast<char*>(out) + kBytes - 1, out) && lies_in(in, in));
  EXPECT(!lies_in(static_cast<char*>(out) + kBytes, out) && hipGetLastError() == hipErrorNotFound);
  OK(hipMemcpy(host.data(), out, kBytes, hipMemcpyDeviceToHost));
  EXPECT(std::isnan(host[0]) && std::isnan(host[63]));
  std::iota(host.begin(), host.end(), 0);
  OK(hipMemcpy(in, host.data(), kBytes, hipMemcpyHostToDevice));
  EXPECT(hipMemcpy(in, host.data(), kBytes + 1, hipMemcpyHostToDevice) == hipErrorInvalidValue);
  OK(launch(function, in, out));

  void* buffer[] = {out, in};
  size_t size = sizeof buffer;
  void* extra[] = {HIP_LAUNCH_PARAM_BUFFER_POINTER, buffer, HIP_LAUNCH_PARAM_BUFFER_SIZE, &size,
                   HIP_LAUNCH_PARAM_END};
  OK(hipModuleLaunchKernel(function, 1, 1, 1, 64, 1, 1, 0, hipStreamPerThread, nullptr, extra));
  OK(hipDeviceSynchronize());
  OK(hipMemset(in, 0, 8));
  OK(hipMemcpy(host.data(), in, kBytes, hipMemcpyDefault));
  EXPECT(host[1] == 0 && host[2] == 8 && host[63] == 252);
  size = 8;
  EXPECT(hipModuleLaunchKernel(function, 1, 1, 1, 64, 1, 1, 0, nullptr, nullptr, extra) ==
         hipErrorInvalidValue);

  OK(hipFree(out));
  EXPECT(launch(function, in, out) == hipErrorIllegalAddress);
  const char* kind = nullptr;
  EXPECT(rocke_emulator_take_fault(&kind) && std::string(kind) == "global_out_of_bounds");
  EXPECT(hipFree(out) == hipErrorInvalidValue);
  OK(hipFree(in));
  EXPECT(hipMalloc(&in, size_t{1} << 60) == hipErrorOutOfMemory);
}

static void use_host_memory(hipFunction_t function) {
  std::vector<float> host(64, 1);
  void* device = nullptr;
  OK(hipHostRegister(host.data(), kBytes, hipHostRegisterReadOnly));
  EXPECT(hipHostGetDevicePointer(&device, host.data(), 0) == hipSuccess && device == host.data());
  EXPECT(launch(function, device, device) == hipErrorIllegalAddress);
  OK(hipHostRegister(host.data(), kBytes, hipHostRegisterDefault));
  OK(hipHostRegister(&host[8], 4, hipHostRegisterReadOnly));
  EXPECT(lies_in(&host[8], host.data()) && lies_in(&host[63], host.data()));
  OK(launch(function, device, device));
  OK(hipHostUnregister(&host[8]));
  OK(hipHostUnregister(host.data()));
  OK(launch(function, device, device));
  EXPECT(host[8] == 4);
  OK(hipHostUnregister(host.data()));
  EXPECT(launch(function, device, device) == hipErrorIllegalAddress);
  EXPECT(hipHostUnregister(host.data()) == hipErrorHostMemoryNotRegistered);
}

static void use_streams_and_events(hipFunction_t function) {
  hipStream_t stream;
  hipEvent_t start, stop;
  void* memory;
  float milliseconds = -1;
  rocke_emulator_counters counters;
  rocke_emulator_take_counters(&counters);
  OK(hipMalloc(&memory, kBytes));
  OK(hipStreamCreate(&stream));
  OK(hipEventCreate(&start));
  OK(hipEventCreate(&stop));
  OK(hipEventRecord(start, stream));
  OK(launch(function, memory, memory, stream));
  OK(launch(function, memory, memory, stream));
  EXPECT(hipEventElapsedTime(&milliseconds, start, stop) == hipErrorInvalidHandle);
  OK(hipEventRecord(stop, stream));
  OK(hipEventSynchronize(stop));
  OK(hipStreamSynchronize(stream));
  EXPECT(hipEventElapsedTime(&milliseconds, start, stop) == hipSuccess && milliseconds > 0);
  rocke_emulator_take_counters(&counters);
  EXPECT(counters.workgroups == 2 && counters.global_bytes_written == 2 * kBytes);
  OK(hipEventDestroy(start));
  OK(hipEventDestroy(stop));
  OK(hipStreamDestroy(stream));
  EXPECT(launch(function, memory, memory, stream) == hipErrorInvalidHandle);
  OK(hipFree(memory));
}

int main(int, char** argv) {
  std::ifstream file(argv[1], std::ios::binary);
  const std::vector<char> image(std::istreambuf_iterator<char>(file), {});
  describe_devices();

  hipModule_t module;
  hipFunction_t function;
  EXPECT(hipModuleLoadData(&module, image.data()) == hipErrorNoBinaryForGpu);
  OK(hipSetDevice(1));
  load_truncated(image);
  OK(hipModuleLoadData(&module, image.data()));
  EXPECT(hipModuleGetFunction(&function, module, "other") == hipErrorNotFound);
  OK(hipModuleGetFunction(&function, module, "test"));
  use_device_memory(function);
  use_host_memory(function);
  use_streams_and_events(function);
  OK(hipModuleUnload(module));
  EXPECT(launch(function, nullptr, nullptr) == hipErrorInvalidHandle);
  EXPECT(std::string(hipGetErrorName(hipErrorLaunchFailure)) == "hipErrorLaunchFailure");
  EXPECT(std::string(hipGetErrorName(hipErrorLaunchTimeOut)) == "hipErrorLaunchTimeOut");
  EXPECT(std::string(hipGetErrorString(hipErrorOutOfMemory)) == "out of memory");
  return failures;
}
