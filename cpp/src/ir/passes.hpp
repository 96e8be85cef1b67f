// What the engine does with a kernel. Each step matches the Python engine's, byte for byte, in
// its output and in its errors.

#pragma once

#include "ir/kernel.hpp"
#include "ir/target.hpp"

namespace rocke {

inline constexpr int kIrVersion = 1;

Kernel parse(std::string_view text);
std::string serialize(const Kernel& kernel, bool locations);

std::vector<std::string> verify(const Kernel& kernel, const Target& target);
void require_none(const Kernel& kernel, const std::vector<std::string>& faults);

// The rest take a verified kernel.
void eliminate_dead_code(Kernel& kernel, const Target& target);
void optimize(Kernel& kernel, const Target& target);
std::string lower(const Kernel& kernel, const Target& target, std::string_view flavor, bool lines);

}  // namespace rocke
