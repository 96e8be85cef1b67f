// An array whose size the problem does not state ends where its allocation does.

#pragma once

#include "bundle/arrays.hpp"
#include "bundle/problem.hpp"

namespace rocke {

// No array leaves its allocation, so two whose bounds meet are apart if their allocations are.
// HIP is asked only about arrays that have a bound, and about those that they may meet.
void require_bounds_apart(std::span<const Array> arrays, std::span<const uint64_t> addresses);

// The unstated sizes whose defaults pass the end of an allocation, each with the most that fits.
// Both fail with ROCKE_ERROR_ARGUMENT where only the caller can say.
Sizes sizes_that_fit(std::span<const Array> arrays, std::span<const uint64_t> addresses);

}  // namespace rocke
