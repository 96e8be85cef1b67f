// A kernel as plain data: values, ops, regions.

#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "ir/types.hpp"
#include "support/error.hpp"

namespace rocke {

inline constexpr int kMaxNesting = 64;

using Value = uint32_t;  // an index into the kernel's types
using Values = std::vector<Value>;
using Attribute = std::variant<Int, std::string, std::vector<Int>>;

struct Location {
  auto operator<=>(const Location&) const = default;

  Int line;
  std::string file;
};

inline void append(std::string& out, const Location& at) { write(out, at.file, ":", at.line); }

struct Region;

struct Op {
  const Attribute* find(std::string_view attribute) const {
    for (const auto& [key, value] : attributes) {
      if (key == attribute) return &value;
    }
    return nullptr;
  }

  // An attribute that the engine relies on. Only a damaged target pack lets it be missing.
  template <typename Kind>
  const Kind& get(std::string_view attribute) const {
    if (const Kind* value = std::get_if<Kind>(find(attribute))) return *value;
    fail(ROCKE_ERROR_FORMAT, "the target pack declares ", name, " without its ", attribute);
  }

  // How a message about this op begins.
  std::string where() const { return location ? cat(*location) : "kernel"; }

  std::string name;
  Values operands, results;
  std::vector<std::pair<std::string, Attribute>> attributes;
  std::vector<Region> regions;
  std::optional<Location> location;
};

struct Region {
  const Values& yielded() const { return ops.back().operands; }

  Values arguments;
  std::vector<Op> ops;
};

struct Kernel {
  Value define(Type type) {
    types.push_back(std::move(type));
    return static_cast<Value>(types.size() - 1);
  }

  std::vector<Type> types_of(std::span<const Value> values) const {
    std::vector<Type> found;
    for (const Value value : values) found.push_back(types[value]);
    return found;
  }

  std::string name;
  Int threads = 0;
  std::vector<std::pair<std::string, Value>> parameters;
  std::vector<Op> ops;
  std::vector<Type> types;
};

}  // namespace rocke
