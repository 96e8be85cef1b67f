// What the engine reads from a target pack: the limits, the ops, and how LLVM IR is spelt.

#pragma once

#include <map>
#include <memory>
#include <unordered_map>

#include "ir/opdef.hpp"

namespace rocke {

template <typename Item>
using ByName = std::map<std::string, Item, std::less<>>;

struct Flavor {
  std::string datalayout, kernel_attributes;
  // Its own and the dialect's. A key is an op's name, or `name.type`.
  std::unordered_map<std::string, std::shared_ptr<const Template>> templates;
};

struct Target {
  // Fails with ROCKE_ERROR_FORMAT or ROCKE_ERROR_VERSION.
  static Target parse(std::string_view pack);

  const OpDef* find(const std::string& op) const {
    const auto found = ops.find(op);
    return found == ops.end() ? nullptr : &found->second;
  }
  // Fails with ROCKE_ERROR_IR.
  const OpDef& declared(const std::string& op) const;

  std::string name;
  int64_t max_threads, shared_bytes;
  std::unordered_map<std::string, OpDef> ops;

  std::string triple, calling_convention, default_flavor, line_tables;
  std::vector<std::string> module_flags;
  ByName<int64_t> address_spaces;
  ByName<std::string> parameter_attributes;
  ByName<Flavor> flavors;
};

}  // namespace rocke
