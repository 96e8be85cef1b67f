#include "bundle/allocations.hpp"

#include <algorithm>

#include "rocm/hip.hpp"

namespace rocke {

void require_bounds_apart(std::span<const Array> arrays, std::span<const uint64_t> addresses) {
  std::vector<std::optional<hip::Allocation>> known;  // those that HIP has named so far
  const auto allocation_of = [&](size_t at) {
    known.resize(arrays.size());
    return known[at] ? known[at] : known[at] = hip::allocation_of(addresses[at]);
  };
  for_each_pair(arrays, addresses, [&](size_t w, size_t i) {
    const Array &written = arrays[w], &other = arrays[i];
    const auto meet = [&](const Footprint& of_written, const Footprint& of_other) {
      return overlap(addresses[w], of_written, addresses[i], of_other);
    };
    // If the known parts meet too, `require_apart` has found them to be in place.
    if ((!written.bound && !other.bound) || !meet(written.reach(), other.reach()) ||
        meet(written.footprint, other.footprint)) {
      return;
    }
    const bool are_known = allocation_of(w) && allocation_of(i);
    if (are_known && known[w]->begin != known[i]->begin) return;
    const bool is_others = !written.bound || meet(written.footprint, other.reach());
    const Array& open = is_others ? other : written;
    fail(ROCKE_ERROR_ARGUMENT, written.name, " is written, and may overlap ", other.name, ": ",
         are_known ? "they are in one allocation" : "HIP does not know their allocations",
         ", and the problem does not say where ", open.name, " ends; ", open.remedy);
  });
}

Sizes sizes_that_fit(std::span<const Array> arrays, std::span<const uint64_t> addresses) {
  Sizes sizes;
  for (size_t i = 0; i < arrays.size(); ++i) {
    const Array& array = arrays[i];
    if (array.open_axes.empty()) continue;
    const auto refuse = [&](std::string_view why) {
      fail(ROCKE_ERROR_ARGUMENT, "the problem does not say where ", array.name, " ends, and ", why,
           "; ", array.remedy);
    };
    // A NULL array has no room at all.
    const std::optional<hip::Allocation> allocation =
        addresses[i] ? hip::allocation_of(addresses[i]) : hip::Allocation{0, 0};
    if (!allocation) refuse("HIP does not know its allocation");
    const Int before = addresses[i] - allocation->begin, after = allocation->end - addresses[i];
    const auto fits = [&](const Footprint& each) {
      return -each.low <= before && each.high <= after;
    };
    if (fits(*array.bound)) continue;
    const Footprint& first = array.footprint;
    if (fits(first) && array.open_axes.size() > 1) refuse("its allocation cannot settle two sizes");
    for (const auto& [inputs, stride] : array.open_axes) {
      Int most = 0;
      if (fits(first)) {
        most = 1 + (stride > 0 ? (after - first.high) / stride : (before + first.low) / -stride);
      }
      for (const std::string& input : inputs) {
        Int& size = sizes.try_emplace(input, most).first->second;
        size = std::min(size, most);
      }
    }
  }
  return sizes;
}

}  // namespace rocke
