// The metadata of an LLVM module: its flags, loop hints and source lines.

#pragma once

#include <map>
#include <unordered_map>

#include "ir/kernel.hpp"

namespace rocke {

// Numbers nodes in the order of their first use.
class Metadata {
 public:
  // With no `line_tables`, nothing gets a source line.
  Metadata(std::string_view kernel, const std::vector<std::string>& flags,
           std::string_view line_tables);

  std::string on_function() const { return function_.empty() ? "" : " !dbg " + function_; }
  std::string_view on_instruction(const std::optional<Location>& location);
  // Authors unroll while they build, so a loop that is left in the IR is meant to stay one.
  std::string on_loop();
  std::string text() const;

 private:
  std::string shared(std::string node);
  std::string file(std::string_view name);

  std::unordered_map<std::string, size_t> numbers_;
  std::string nodes_, unit_, function_;
  std::vector<std::string> flags_;
  std::map<std::optional<Location>, std::string> attachments_;
};

}  // namespace rocke
