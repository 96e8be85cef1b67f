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
    size_t kernel;
    std::array<uint32_t, 3> grid;
    std::vector<Argument> arguments;
  };
  struct Array {
    std::string name;
    int64_t alignment;
  };

  const Candidate* candidate;
  const Program* program;
  bool is_exact;
  size_t workspace_bytes;
  std::vector<Array> arrays;  // the workspace comes first
  std::vector<Step> steps;
};

// Fails with ROCKE_ERROR_UNSUPPORTED or ROCKE_ERROR_ARGUMENT.
Selection select(const Manifest& manifest, std::string_view family, const Fields& fields);

}  // namespace rocke
