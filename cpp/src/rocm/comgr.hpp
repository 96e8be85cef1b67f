// ROCm's compiler, through the C API of `libamd_comgr`. It fails with ROCKE_ERROR_COMPILE.

#pragma once

#include <string>
#include <vector>

namespace rocke::comgr {

// Of flavors such as "llvm22", the newest that its LLVM is not older than; or else the oldest.
std::string flavor_among(const std::vector<std::string>& flavors);

// A linked code object, with the repairs of `errata.hpp`.
std::string compile(std::string_view llvm_ir, std::string_view triple, std::string_view processor);

}  // namespace rocke::comgr
