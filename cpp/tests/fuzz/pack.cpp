#include "fuzz.hpp"

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const auto kernel = rocke::parse(contents_of(TESTS "/corpus/ir/small.ir"));
  try {
    compile(kernel, rocke::Target::parse({reinterpret_cast<const char*>(data), size}), false);
  } catch (const rocke::Error&) {
  }
  return 0;
}
