// Chooses the host's vector unit at run time, so that one build serves every CPU.
#pragma once

namespace emu {

enum class Simd { baseline, avx2, avx512 };

#if defined(__x86_64__)
#define EMU_AVX2 [[gnu::target("avx2,fma"), gnu::flatten]]
#define EMU_AVX512 [[gnu::target("avx512f,avx2,fma"), gnu::flatten]]

inline Simd host_simd() {
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return Simd::baseline;
  return __builtin_cpu_supports("avx512f") ? Simd::avx512 : Simd::avx2;
}
#else
#define EMU_AVX2
#define EMU_AVX512

inline Simd host_simd() { return Simd::baseline; }
#endif

// Before a loop: no iteration reads what another writes. Clang finds that out at run time.
#if defined(__clang__)
#define EMU_LANES_ARE_INDEPENDENT
#else
#define EMU_LANES_ARE_INDEPENDENT _Pragma("GCC ivdep")
#endif

// `Vectorised<f>::best()` is f, compiled once more for AVX2 if the host has it.
template <auto Function>
struct Vectorised;

template <class... Args, void (*Function)(Args...)>
struct Vectorised<Function> {
  EMU_AVX2 static void avx2(Args... args) { Function(args...); }
  static auto best() { return host_simd() == Simd::baseline ? Function : &avx2; }
};

}  // namespace emu
