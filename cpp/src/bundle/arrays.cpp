#include "bundle/arrays.hpp"

#include <algorithm>
#include <functional>
#include <utility>

namespace rocke {
namespace {

constexpr int64_t kWorkspaceAlignment = 16, kMaxItemBytes = 1 << 16;
constexpr size_t kMaxAxes = 64;  // the search for a shared byte recurses once for each
constexpr Int kAddressSpaceBytes = Int{1} << 64;
constexpr std::string_view kStated = "stated.";
constexpr std::string_view kNoInput =
    "give it an allocation of its own, or give its family exact `extents`";

// The rule must have been read as an `Expr`, which checks its form and its depth.
std::set<std::string> fields_of(const Json& rule) {
  const Json::List* list = rule.get<Json::List>();
  if (!list) return {};
  if (list->front().text() == "field") return {list->back().text()};
  std::set<std::string> fields;
  for (const Json& operand : *list) fields.merge(fields_of(operand));
  return fields;
}

}  // namespace

void Array::assume_the_worst() {
  is_written = true;
  bound.emplace(1, std::vector<Footprint::Axis>{{kAddressSpaceBytes, 1}});
  remedy = kNoInput;
}

Extent::Axis::Axis(const Json& json, Names& names)
    : size(json["size"], names),
      stride(json["stride"], names),
      is_bound(json["is_bound"], names),
      size_fields(fields_of(json["size"])),
      bound_fields(fields_of(json["is_bound"])) {
  for (const std::string& field : fields_of(json["stride"])) {
    if (const auto slot = names.find(cat(kStated, field))) stride_flags.push_back(*slot);
  }
}

bool Extent::Axis::has_default_stride(const Facts& facts) const {
  const auto is_stated = [&](size_t slot) { return is_true(facts.values[slot]); };
  return !stride_flags.empty() && std::ranges::none_of(stride_flags, is_stated);
}

// Each is tried in turn: either that it is stated ends the doubt, or its value becomes the size.
Extent::Axis::Settling Extent::Axis::settled_by(Facts facts) const {
  const Fact tried = Int{1};
  std::vector<std::string> own, sources, values;
  for (const std::string& field : bound_fields) {
    const bool is_flag = field.starts_with(kStated);
    const std::string input = field.substr(is_flag ? kStated.size() : 0);
    const bool is_size = size_fields.contains(input);
    if (!is_flag && !(is_size && facts.names.find(cat(kStated, input)))) continue;
    Fact& fact = facts.values[*facts.names.find(field)];
    const Fact before = std::exchange(fact, tried);
    if (!is_true(is_bound.evaluate(facts)) && (is_flag || size.evaluate(facts) == tried)) {
      (!is_flag ? values : is_size ? own : sources).push_back(input);
    }
    fact = before;
  }
  // A size that follows another array's may not be less than that, so that is the one to set.
  Settling inputs{sources, sources.empty() ? own : sources};
  inputs.sizes.insert(inputs.sizes.end(), own.begin(), own.end());
  inputs.advised.insert(inputs.advised.end(), values.begin(), values.end());
  return inputs;
}

Extent::Extent(const Json& json, Names& names)
    : itemsize_(json["itemsize"], names),
      is_written_(json["is_written"], names),
      axes_(read_list<Axis>(json["axes"], names)),
      in_place_(json["in_place"].texts()) {
  if (axes_.size() > kMaxAxes) {
    fail(ROCKE_ERROR_FORMAT, "an array has ", axes_.size(), " axes; the limit is ", kMaxAxes);
  }
}

// An extent as one problem has it.
class Extent::Placement {
 public:
  Placement(const Extent& extent, const Facts& facts)
      : itemsize_(
            integer_of(extent.itemsize_.evaluate(facts), 1, kMaxItemBytes, "an element's size")) {
    for (const Axis& axis : extent.axes_) {
      const int64_t size = integer_of(axis.size.evaluate(facts), 0, INT64_MAX, "a size");
      const int64_t stride =
          integer_of(axis.stride.evaluate(facts), INT64_MIN, INT64_MAX, "a stride");
      const bool is_bound = is_true(axis.is_bound.evaluate(facts));
      axes_.push_back({size, stride * itemsize_, is_bound, axis.has_default_stride(facts),
                       is_bound ? axis.settled_by(facts) : Axis::Settling{}});
      Placed& added = axes_.back();
      const Int addressable = added.step() ? kAddressSpaceBytes / added.step() + 1 : 2;
      if (is_bound) added.size = std::min(added.size, addressable);
    }
    outermost_ = std::ranges::max_element(axes_, {}, [](const Placed& axis) {
      return axis.size > 1 || axis.is_bound ? axis.step() : 0;
    });
  }
  Placement(const Placement&) = delete;

  void describe(Array& array) const {
    if (std::ranges::count(axes_, 0, &Placed::size)) {
      array.footprint = {itemsize_, {{0, 0}}};
      return;
    }
    require_addressable(array);
    array.footprint = cut(1, &Placed::is_bound);
    array.may_be_null = std::ranges::any_of(axes_, &Placed::is_bound);
    if (array.may_be_null) describe_bounds(array);
    require_distinct(array);
  }

 private:
  struct Placed {
    Int step() const { return stride < 0 ? -stride : stride; }
    bool is_open() const { return !inputs.sizes.empty() && stride; }

    Int size, stride;  // the stride counts bytes
    bool is_bound, has_default_stride;
    Axis::Settling inputs;
  };

  // With so many elements along the axes that `is_cut` picks.
  Footprint cut(Int most, auto is_cut) const {
    std::vector<Footprint::Axis> kept;
    for (const Placed& axis : axes_) {
      kept.push_back(
          {std::invoke(is_cut, axis) ? std::min(axis.size, most) : axis.size, axis.stride});
    }
    return {itemsize_, std::move(kept)};
  }

  // Only the outermost axis can end early with no harm to the others. An open one within it is
  // taken at its bound.
  Footprint ended_after(Int most) const {
    return cut(most, [&](const Placed& axis) {
      return axis.is_bound && (&axis == &*outermost_ || !axis.is_open());
    });
  }

  void require_addressable(const Array& array) const {
    Int room = INT64_MAX - itemsize_;
    for (const Placed& axis : axes_) {
      if (axis.is_bound || !axis.stride) continue;
      if (axis.size - 1 > room / axis.step()) {
        fail(ROCKE_ERROR_ARGUMENT, array.name, " has ", axis.size, " elements that are ",
             axis.stride,
             " bytes apart, and so spans over 2^63 bytes; check its sizes and strides");
      }
      room -= (axis.size - 1) * axis.step();
    }
  }

  void describe_bounds(Array& array) const {
    array.bound = cut(0, [](const Placed&) { return false; });
    for (const Placed& axis : axes_) {
      if (!axis.is_bound) continue;
      const std::string any = join(axis.inputs.advised, std::identity{}, " or ");
      write(array.remedy, array.remedy.empty() ? "" : ", and ",
            any.empty() ? cat(kNoInput) : cat("set ", any));
    }
    if (outermost_->is_open()) {
      array.open = {ended_after(1), outermost_->inputs.sizes, outermost_->stride};
    } else if (std::ranges::any_of(axes_, &Placed::is_open)) {
      array.open = {ended_after(1)};
    }
  }

  void require_distinct(const Array& array) const {
    const bool overlaps = overlaps_itself(ended_after(2));
    const auto repeats = [](const Placed& axis) { return axis.size > 1 && !axis.stride; };
    const std::string or_else = array.bound ? cat(", and ", array.remedy) : "";
    if (array.is_written && (overlaps || std::ranges::any_of(axes_, repeats))) {
      fail(ROCKE_ERROR_ARGUMENT, array.name,
           " is written, but overlaps itself; check its sizes and strides", or_else);
    }
    // One that is only read may overlap itself, as sliding windows do, but hardly by way of a
    // default other than a stride of 1.
    const auto has_default = [&](const Placed& axis) {
      return axis.is_bound || (axis.has_default_stride && axis.step() != itemsize_);
    };
    if (overlaps && !overlaps_itself(cut(1, has_default))) {
      fail(ROCKE_ERROR_ARGUMENT, array.name,
           " overlaps itself, with the sizes and strides that are not stated; set all its strides",
           or_else);
    }
  }

  Int itemsize_;
  std::vector<Placed> axes_;
  std::vector<Placed>::const_iterator outermost_;
};

void Extent::describe(Array& array, const Facts& facts) const {
  array.is_written = is_true(is_written_.evaluate(facts));
  array.in_place = in_place_;
  Placement(*this, facts).describe(array);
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
  for_each_pair(arrays, addresses, [&](size_t w, size_t i) {
    const Array &written = arrays[w], &other = arrays[i];
    if (!overlap(addresses[w], written.footprint, addresses[i], other.footprint)) return;
    const bool may_be_it = std::ranges::count(written.in_place, other.name);
    if (may_be_it && addresses[w] == addresses[i] && written.footprint == other.footprint &&
        written.bound == other.bound) {
      return;
    }
    fail(ROCKE_ERROR_ARGUMENT, written.name, " is written, but overlaps ", other.name,
         "; give it memory of its own", may_be_it ? ", or the same address and strides" : "");
  });
}

}  // namespace rocke
