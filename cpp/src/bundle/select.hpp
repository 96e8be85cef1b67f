// Dispatch, from a manifest's rules: which kernels serve a problem, and how they are launched.

#pragma once

#include <array>

#include "bundle/manifest.hpp"

namespace rocke {

struct Selection {
  // A value's bytes, or the array to whose address it will be set.
  struct Argument {
    uint64_t bits;
    std::optional<size_t> array;
  };
  struct Step {
    bool is_empty() const { return !grid[0] || !grid[1] || !grid[2]; }

    size_t kernel;
    std::array<uint32_t, 3> grid;
    std::vector<Argument> arguments;
  };

  std::string family;
  Fields fields;
  Spec<Fact> counts;  // the run-time ones
  const Candidate* candidate;
  const Program* program;
  bool is_exact;
  size_t workspace_bytes;
  std::vector<Array> arrays;  // the workspace comes first
  std::vector<Step> steps;
  std::string missing = {};  // unless it is exact, the problem as a line of a file of shapes
};

// For a GPU of so many compute units, or else of as many as the bundle was built for.
// Fails with ROCKE_ERROR_UNSUPPORTED or ROCKE_ERROR_ARGUMENT.
Selection select(const Manifest& manifest, std::string_view family, const Fields& fields,
                 std::optional<int> compute_units = {});

// The same kernels and arrays, with the grids and arguments that these smaller sizes give.
Selection narrow(const Manifest& manifest, const Selection& chosen, const Sizes& smaller);

}  // namespace rocke
