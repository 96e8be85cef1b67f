// A reader may refuse any input, but only with the engine's own error.

#pragma once

#include <fstream>
#include <sstream>

#include "../check.h"
#include "ir/passes.hpp"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size);

inline std::string contents_of(const std::string& path) {
  std::ostringstream text;
  CHECK(text << std::ifstream(path, std::ios::binary).rdbuf());
  return text.str();
}

// What verifies stays so when it is optimised.
inline void compile(rocke::Kernel kernel, const rocke::Target& target, bool is_trusted) {
  rocke::require_none(kernel, rocke::verify(kernel, target));
  rocke::lower(kernel, target, target.default_flavor, true);
  rocke::optimize(kernel, target);
  CHECK(!is_trusted || rocke::verify(kernel, target).empty());
  rocke::lower(kernel, target, target.default_flavor, false);
}
