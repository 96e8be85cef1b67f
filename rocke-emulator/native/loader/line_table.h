// Finds the source line of an instruction, from DWARF's .debug_line.
#pragma once

#include <string>

#include "loader/elf.h"

namespace emu {

// "file:line", or nothing if the object does not say. Damaged debug data is not an error.
std::string source_line(const Elf& elf, u64 address);

}  // namespace emu
