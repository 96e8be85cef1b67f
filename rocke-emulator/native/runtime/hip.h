// The constants and structures of HIP 6 and 7 that the emulator uses, as hip_runtime_api.h has
// them.
#pragma once

#include "base/bits.h"

namespace emu {

// name, value, description
#define EMU_HIP_ERRORS(X)                                                                    \
  X(hipSuccess, 0, "no error")                                                               \
  X(hipErrorInvalidValue, 1, "invalid argument")                                             \
  X(hipErrorOutOfMemory, 2, "out of memory")                                                 \
  X(hipErrorInvalidDevice, 101, "invalid device ordinal")                                    \
  X(hipErrorInvalidImage, 200, "device kernel image is invalid")                             \
  X(hipErrorNoBinaryForGpu, 209, "no kernel image is available for execution on the device") \
  X(hipErrorInvalidHandle, 400, "invalid resource handle")                                   \
  X(hipErrorNotFound, 500, "named symbol not found")                                         \
  X(hipErrorIllegalAddress, 700, "an illegal memory access was encountered")                 \
  X(hipErrorLaunchTimeOut, 702, "the launch timed out and was terminated")                   \
  X(hipErrorHostMemoryNotRegistered, 713,                                                    \
    "pointer does not correspond to a registered memory region")                             \
  X(hipErrorLaunchFailure, 719, "unspecified launch failure")                                \
  X(hipErrorUnknown, 999, "unknown error")

enum HipError : int {
#define EMU_ENUMERATOR(name, value, description) name = value,
  EMU_HIP_ERRORS(EMU_ENUMERATOR)
#undef EMU_ENUMERATOR
};

enum HipAttribute : int {
  hipDeviceAttributeComputeCapabilityMajor = 23,
  hipDeviceAttributeMaxBlockDimX = 26,
  hipDeviceAttributeMaxBlockDimY = 27,
  hipDeviceAttributeMaxBlockDimZ = 28,
  hipDeviceAttributeMaxGridDimX = 29,
  hipDeviceAttributeMaxGridDimY = 30,
  hipDeviceAttributeMaxGridDimZ = 31,
  hipDeviceAttributeMaxThreadsPerBlock = 56,
  hipDeviceAttributeComputeCapabilityMinor = 61,
  hipDeviceAttributeMultiprocessorCount = 63,
  hipDeviceAttributeMaxSharedMemoryPerBlock = 74,
  hipDeviceAttributeWarpSize = 87,
  hipDeviceAttributeMaxSharedMemoryPerMultiprocessor = 10002,
};

enum HipPointerAttribute : int { HIP_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9 };

enum HipMemcpyKind : int {
  hipMemcpyHostToHost,
  hipMemcpyHostToDevice,
  hipMemcpyDeviceToHost,
  hipMemcpyDeviceToDevice,
  hipMemcpyDefault,
};

// The keys of hipModuleLaunchKernel's `extra`.
enum HipLaunchParam : u64 { kBufferPointer = 1, kBufferSize = 2, kEndOfParams = 3 };

inline constexpr unsigned hipHostRegisterReadOnly = 0x08;
inline constexpr u64 hipStreamPerThread = 2;  // With 0 and 1, the streams that always exist.
inline constexpr int kHipVersion = 70200000;

// hipDeviceProp_tR0600. The fields that the emulator leaves at zero are not named.
struct HipDeviceProperties {
  char name[256];
  u8 identity[32];
  size_t totalGlobalMem, sharedMemPerBlock;
  int regsPerBlock, warpSize;
  size_t memPitch;
  int maxThreadsPerBlock, maxThreadsDim[3], maxGridSize[3], clockRate;
  size_t totalConstMem;
  int major, minor;
  size_t textureAlignment, texturePitchAlignment;
  int deviceOverlap, multiProcessorCount, kernelExecTimeoutEnabled, integrated, canMapHostMemory;
  u8 limits[756];
  char gcnArchName[256];
  size_t maxSharedMemoryPerMultiProcessor;
  u8 features[48];
};
static_assert(sizeof(HipDeviceProperties) == 1472 &&
              offsetof(HipDeviceProperties, gcnArchName) == 1160);

}  // namespace emu
