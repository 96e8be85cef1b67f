#include "bundle/arrays.hpp"

#include <algorithm>
#include <utility>

namespace rocke {
namespace {

constexpr int64_t kWorkspaceAlignment = 16, kMaxItemBytes = 1 << 16;
constexpr size_t kMaxAxes = 64;  // the search for a shared byte recurses once for each

}  // namespace

Extent::Axis::Axis(const Json& json, Names& names)
    : size(json["size"], names), stride(json["stride"], names), is_bound(json["is_bound"], names) {}

Extent::Extent(const Json& json, Names& names)
    : itemsize_(json["itemsize"], names),
      is_written_(json["is_written"], names),
      axes_(read_list<Axis>(json["axes"], names)),
      in_place_(json["in_place"].texts()) {
  if (axes_.size() > kMaxAxes) {
    fail(ROCKE_ERROR_FORMAT, "an array has ", axes_.size(), " axes; the limit is ", kMaxAxes);
  }
}

void Extent::describe(Array& array, const Facts& facts) const {
  const Int itemsize = integer_of(itemsize_.evaluate(facts), 1, kMaxItemBytes, "an element's size");
  std::vector<Footprint::Axis> axes;
  bool is_exact = true;
  for (const Axis& axis : axes_) {
    const int64_t size = integer_of(axis.size.evaluate(facts), 0, INT64_MAX, "a size");
    const bool is_bound = is_true(axis.is_bound.evaluate(facts));
    const Int stride = integer_of(axis.stride.evaluate(facts), INT64_MIN, INT64_MAX, "a stride");
    axes.push_back({is_bound ? std::min<int64_t>(size, 1) : size, stride * itemsize});
    is_exact &= !is_bound;
  }
  array.is_written = is_true(is_written_.evaluate(facts));
  array.in_place = in_place_;
  if (std::ranges::count(axes, 0, &Footprint::Axis::size)) {
    array.footprint = {itemsize, {{0, 0}}};
    return;
  }

  Int room = INT64_MAX - itemsize;
  bool repeats = false;
  for (const auto& [size, stride] : axes) {
    const Int step = stride < 0 ? -stride : stride;
    if (step && size - 1 > room / step) {
      fail(ROCKE_ERROR_ARGUMENT, array.name, " has ", size, " elements that are ", stride,
           " bytes apart, and so spans over 2^63 bytes; check its sizes and strides");
    }
    room -= (size - 1) * step;
    repeats |= size > 1 && !step;
  }
  array.footprint = {itemsize, std::move(axes)};
  array.may_be_null = !is_exact;
  if (array.is_written && (repeats || overlaps_itself(array.footprint))) {
    fail(ROCKE_ERROR_ARGUMENT, array.name,
         " is written, but overlaps itself; check its sizes and strides");
  }
}

Array workspace_of(size_t bytes) {
  return {"workspace", kWorkspaceAlignment, {1, {{bytes, 1}}}, true};
}

std::vector<uint64_t> addresses_of(std::span<const Array> wanted,
                                   std::span<const rocke_array> given, void* workspace,
                                   size_t workspace_bytes) {
  const Int needed = wanted[0].footprint.high;
  if (needed > (workspace ? workspace_bytes : 0)) {
    fail(ROCKE_ERROR_ARGUMENT, "the workspace has ", workspace ? workspace_bytes : 0,
         " bytes, but this problem needs ", needed);
  }
  std::vector<std::optional<uint64_t>> found(wanted.size());
  found[0] = reinterpret_cast<uintptr_t>(needed ? workspace : nullptr);
  for (const rocke_array& array : given) {
    const std::string_view name = array.name ? array.name : "";
    const auto place = std::ranges::find(wanted, name, &Array::name);
    if (place == wanted.end()) {
      std::vector<std::string> known;
      for (const Array& each : wanted.subspan(1)) known.push_back(each.name);
      fail(ROCKE_ERROR_ARGUMENT, "this problem has no array ", quote(name, 40), "; ",
           choices(name, known));
    }
    if (std::exchange(found[place - wanted.begin()], reinterpret_cast<uintptr_t>(array.data))) {
      fail(ROCKE_ERROR_ARGUMENT, name, " is given twice");
    }
  }
  std::vector<uint64_t> addresses;
  for (size_t i = 0; i < wanted.size(); ++i) {
    if (!found[i]) fail(ROCKE_ERROR_ARGUMENT, "the array ", wanted[i].name, " is missing");
    if (*found[i] % wanted[i].alignment) {
      fail(ROCKE_ERROR_ARGUMENT, wanted[i].name, " is not aligned to ", wanted[i].alignment,
           " bytes; align it, or state its alignment in the problem");
    }
    addresses.push_back(*found[i]);
  }
  return addresses;
}

void require_in_memory(std::span<const Array> arrays, std::span<const uint64_t> addresses) {
  for (size_t i = 0; i < arrays.size(); ++i) {
    const Array& array = arrays[i];
    if (!addresses[i] && !array.may_be_null) {
      fail(ROCKE_ERROR_ARGUMENT, array.name, " is NULL, but the problem gives it elements");
    }
    if (addresses[i] + array.footprint.low < 0 ||
        addresses[i] + array.footprint.high > UINT64_MAX) {
      fail(ROCKE_ERROR_ARGUMENT, array.name,
           " would reach past an end of the address space; check its address and its strides");
    }
  }
}

void require_apart(std::span<const Array> arrays, std::span<const uint64_t> addresses) {
  for (size_t w = 0; w < arrays.size(); ++w) {
    const Array& written = arrays[w];
    if (!written.is_written || !addresses[w]) continue;
    for (size_t i = 0; i < arrays.size(); ++i) {
      const Array& other = arrays[i];
      if (i == w || !addresses[i] ||
          !overlap(addresses[w], written.footprint, addresses[i], other.footprint)) {
        continue;
      }
      const bool may_be_it = std::ranges::count(written.in_place, other.name);
      if (may_be_it && addresses[w] == addresses[i] && written.footprint == other.footprint) {
        continue;
      }
      fail(ROCKE_ERROR_ARGUMENT, written.name, " is written, but overlaps ", other.name,
           "; give it memory of its own", may_be_it ? ", or the same address and strides" : "");
    }
  }
}

}  // namespace rocke
