// Keeps gfx950's code clear of a packed-f32 encoding that the chip miscomputes, and adds the wait
// state that LLVM can miss after a 16-pass MFMA. `rocke_backend_amdgpu._errata` explains both, and
// gives the same bytes.

#pragma once

#include <string>
#include <string_view>

namespace rocke::errata {

constexpr std::string_view kProcessor = "gfx950";

// Without the ban on packed f32, which only a compiler whose code is not repaired needs.
std::string with_packed_f32(std::string llvm_ir);

// Of a linked code object with one kernel and no line table. It fails with ROCKE_ERROR_COMPILE.
std::string repaired(std::string code_object);

}  // namespace rocke::errata
