// Keeps a negated vector clear of a fault in LLVM. `rocke_backend_amdgpu._negation` explains it,
// and gives the same text.

#pragma once

#include <string>
#include <string_view>

namespace rocke {

// The optimised LLVM IR, with each vector negated element by element.
std::string with_scalar_negations(std::string_view optimized);

}  // namespace rocke
