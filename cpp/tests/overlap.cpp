// The search for shared bytes, against lists of all the bytes of small random arrays.

#include "bundle/overlap.hpp"

#include <algorithm>
#include <random>
#include <set>
#include <utility>

#include "check.h"

namespace {

using rocke::Footprint;
using rocke::Int;

std::mt19937 engine(0);

int between(int least, int most) { return least + engine() % (most - least + 1); }

Footprint random_array() {
  std::vector<Footprint::Axis> axes(between(0, 3));
  for (auto& axis : axes) axis = {between(0, 5), between(-40, 40)};
  return {1 << between(0, 2), axes};
}

std::vector<Int> bytes_of(Int address, const Footprint& array) {
  std::vector<Int> bytes;
  for (Int i = 0; i < array.itemsize; ++i) bytes.push_back(address + i);
  for (const auto& [size, stride] : array.axes) {
    for (const Int byte : std::exchange(bytes, {})) {
      for (Int i = 0; i < size; ++i) bytes.push_back(byte + i * stride);
    }
  }
  return bytes;
}

}  // namespace

int main() {
  int shared = 0;
  for (int trial = 0; trial < 20000; ++trial) {
    const Footprint first = random_array(), second = random_array();
    const Int address = between(-60, 60);
    const std::vector<Int> own = bytes_of(0, first);
    const std::set<Int> distinct(own.begin(), own.end());
    const bool meet = std::ranges::any_of(bytes_of(address, second),
                                          [&](Int byte) { return distinct.contains(byte); });
    CHECK(overlap(0, first, address, second) == meet);
    CHECK(overlaps_itself(first) == (distinct.size() < own.size()));
    shared += meet;
  }
  CHECK(shared > 1000);

  // The keys and the values of a million pages, which alternate.
  const Footprint cache(2, {{1 << 20, 65536}, {16, 2048}, {8, 256}, {128, 2}});
  CHECK(!overlap(0, cache, 32768, cache) && overlap(0, cache, 32766, cache));
}
