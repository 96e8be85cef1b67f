// Behind the checksum, which a fuzzer would never get past.

#include "bundle/select.hpp"
#include "fuzz.hpp"

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  try {
    const rocke::Manifest manifest({reinterpret_cast<const char*>(data), size}, "gfx942");
    rocke::checksum_of(manifest.json);
    for (const int64_t m : {int64_t{33}, int64_t{64}, int64_t{1} << 61}) {
      rocke::select(manifest, "gemm", {{"M", m}, {"N", m}, {"K", m}});
    }
  } catch (const rocke::Error&) {
  }
  return 0;
}
