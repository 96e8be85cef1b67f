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
  // What its allocation must hold, if an input that is not stated leaves its size open.
  struct Open {
    Footprint least;  // all of it; or if its outermost axis is the open one, one slice along that
    std::vector<std::string> inputs = {};  // then, those that hold that axis's bound
    Int stride = 0;                        // and its stride in bytes
  };

  const Footprint& reach() const { return bound ? *bound : footprint; }
  // For one that its family does not describe: it may be written, and may have any size.
  void assume_the_worst();

  std::string name;
  int64_t alignment;
  Footprint footprint{1, {}};  // what it is known to cover
  bool is_written = false, may_be_null = true;
  std::span<const std::string> in_place = {};  // those that may be this very array
  // If a size is only an upper bound: all that it may cover, and how to settle that.
  std::optional<Footprint> bound = {};
  std::optional<Open> open = {};
  std::string remedy = {};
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

    // Any one of these inputs, once it is set, makes the size exact.
    struct Settling {
      std::vector<std::string> sizes;    // the array's own size, and those that it follows
      std::vector<std::string> advised;  // those that a caller had best set
    };
    Settling settled_by(Facts facts) const;

    // Whether the inputs that its stride reads all have their defaults.
    bool has_default_stride(const Facts& facts) const;

    Expr size, stride, is_bound;
    std::set<std::string> size_fields, bound_fields;  // those that `size` and `is_bound` read
    std::vector<size_t> stride_flags;  // the slots that say which of the stride's inputs are stated
  };
  class Placement;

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

// Calls `check(w, i)` for each written array and each other one, of those that are not NULL.
void for_each_pair(std::span<const Array> arrays, std::span<const uint64_t> addresses, auto check) {
  for (size_t w = 0; w < arrays.size(); ++w) {
    if (!arrays[w].is_written || !addresses[w]) continue;
    for (size_t i = 0; i < arrays.size(); ++i) {
      if (i != w && addresses[i]) check(w, i);
    }
  }
}

}  // namespace rocke
