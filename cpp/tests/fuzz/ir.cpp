#include "fuzz.hpp"

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const auto target =
      rocke::Target::parse(contents_of(TESTS "/bundle-v1/gfx942/target.json"));
  std::string text;
  try {
    const rocke::Kernel kernel = rocke::parse({reinterpret_cast<const char*>(data), size});
    text = rocke::serialize(kernel, true);
    compile(kernel, target, true);
  } catch (const rocke::Error&) {
  }
  CHECK(text.empty() || rocke::serialize(rocke::parse(text), true) == text);
  return 0;
}
