// A problem's arrays: what a family declares of them, and the checks on a launch's addresses.

#pragma once

#include <set>
#include <span>

#include "bundle/expr.hpp"
#include "bundle/overlap.hpp"
#include "rocke/runtime.h"

namespace rocke {

// By default nothing is known of one but its first byte, and it may be empty.
struct Array {
  std::string name;
  int64_t alignment;
  Footprint footprint{1, {}};  // what it is known to cover
  bool is_written = false, may_be_null = true;
  std::span<const std::string> in_place = {};  // those that may be this very array
  // If a size is only an upper bound: all that it may cover, and the inputs that would settle that.
  std::optional<Footprint> bound = {};
  std::string unstated = {};
};

// `rocke.plugin.Extent`.
class Extent {
 public:
  Extent(const Json& json, Names& names);

  // Fails with ROCKE_ERROR_ARGUMENT if no array can lie so.
  void describe(Array& array, const Facts& facts) const;

 private:
  struct Axis {
    Axis(const Json& json, Names& names);

    // The inputs of which any one, once it is set, makes the size exact.
    std::vector<std::string> settled_by(Facts facts) const;

    Expr size, stride, is_bound;
    std::set<std::string> size_fields, bound_fields;  // those that `size` and `is_bound` read
  };

  Expr itemsize_, is_written_;
  std::vector<Axis> axes_;
  std::vector<std::string> in_place_;
};

Array workspace_of(size_t bytes);

// The address of each wanted array, of which the workspace is the first. All of these fail with
// ROCKE_ERROR_ARGUMENT.
std::vector<uint64_t> addresses_of(std::span<const Array> wanted,
                                   std::span<const rocke_array> given, void* workspace,
                                   size_t workspace_bytes);
void require_in_memory(std::span<const Array> arrays, std::span<const uint64_t> addresses);
void require_apart(std::span<const Array> arrays, std::span<const uint64_t> addresses);
// No array leaves its allocation, so two whose bounds meet are apart if their allocations are.
// HIP is asked about no others.
void require_bounds_apart(std::span<const Array> arrays, std::span<const uint64_t> addresses);

}  // namespace rocke
