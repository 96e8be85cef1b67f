// The bytes that a strided array covers, and whether two arrays share one.

#pragma once

#include <vector>

#include "support/text.hpp"

namespace rocke {

struct Footprint {
  struct Axis {
    bool operator==(const Axis&) const = default;

    Int size, stride;  // the stride counts bytes
  };

  Footprint(Int itemsize, std::vector<Axis> axes);
  // Equal ones put each element at the same offset.
  bool operator==(const Footprint&) const = default;

  bool is_empty() const { return low == high; }

  Int itemsize;
  std::vector<Axis> axes;
  Int low = 0, high = 0;  // from the first element: the lowest byte, and the one after the highest
};

// Exact, but for strides so irregular that the search is given up: those count as overlapping.
bool overlap(Int address, const Footprint& array, Int other_address, const Footprint& other);
bool overlaps_itself(const Footprint& array);

}  // namespace rocke
