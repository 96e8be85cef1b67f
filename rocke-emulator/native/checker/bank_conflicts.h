// Counts the cycles that an LDS access loses to bank conflicts.
#pragma once

#include "semantics/transfer.h"

namespace emu {

// In each phase, the most distinct dwords that fall in one bank, less one; summed over the phases.
u32 bank_conflicts(const Target& target, const LdsAccess& access);

}  // namespace emu
