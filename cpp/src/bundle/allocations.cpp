#include "bundle/allocations.hpp"

#include <algorithm>

#include "rocm/hip.hpp"

namespace rocke {
namespace {

// Whether every array is NULL that one of these inputs would cut.
bool are_all_null(std::span<const Array> arrays, std::span<const uint64_t> addresses,
                  const std::vector<std::string>& inputs) {
  for (size_t i = 0; i < arrays.size(); ++i) {
    if (!addresses[i] || !arrays[i].open) continue;
    if (std::ranges::find_first_of(inputs, arrays[i].open->inputs) != inputs.end()) return false;
  }
  return true;
}

}  // namespace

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
  if (std::ranges::none_of(arrays, [](const Array& array) { return array.open.has_value(); })) {
    return sizes;
  }
  for (size_t i = 0; i < arrays.size(); ++i) {
    const Array& array = arrays[i];
    // The strides of a result may follow from a bound, as they may from any size.
    if (!array.open && !(array.is_written && addresses[i])) continue;
    const auto allocation = addresses[i] ? hip::allocation_of(addresses[i]) : std::nullopt;
    const Int before = allocation ? addresses[i] - allocation->begin : 0;
    const Int after = allocation ? allocation->end - addresses[i] : 0;
    const auto fits = [&](const Footprint& each) {
      return -each.low <= before && each.high <= after;
    };
    if (!array.open) {
      if (!allocation || fits(array.footprint)) continue;
      fail(ROCKE_ERROR_ARGUMENT, array.name, " is written, but passes the end of its allocation; ",
           "check its sizes and strides, and those that their defaults follow");
    }
    if (fits(*array.bound)) continue;
    const auto& [least, inputs, stride] = *array.open;
    const bool is_empty =
        !addresses[i] && !inputs.empty() && are_all_null(arrays, addresses, inputs);
    if (!is_empty && (!fits(least) || inputs.empty())) {
      fail(ROCKE_ERROR_ARGUMENT, "the problem does not say where ", array.name, " ends, and ",
           !addresses[i] ? "it is NULL"
           : allocation  ? "its allocation is too small for the default"
                         : "HIP does not know its allocation",
           "; ", array.remedy);
    }
    const Int room = stride > 0 ? after - least.high : before + least.low;
    const Int most = is_empty ? 0 : 1 + room / (stride > 0 ? stride : -stride);
    for (const std::string& input : inputs) {
      Int& size = sizes.try_emplace(input, most).first->second;
      size = std::min(size, most);
    }
  }
  return sizes;
}

}  // namespace rocke
