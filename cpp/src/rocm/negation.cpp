#include "rocm/negation.hpp"

#include <regex>

#include "support/error.hpp"

namespace rocke {
namespace {

std::string scalarised(std::string_view line) {
  static const std::regex negation(R"(  %(\S+) = fneg [a-z ]*(<(\d+) x (\w+)>) (%[^,\s]+)(.*)\n)");
  std::cmatch found;
  if (line.find(" = fneg ") == line.npos ||
      !std::regex_match(line.data(), line.data() + line.size(), found, negation)) {
    return std::string(line);
  }
  const std::string out = found[1], type = found[2], element = found[4], a = found[5];
  const int count = std::stoi(found[3]);
  std::string lines, so_far = "poison";
  for (int index = 0; index < count; ++index) {
    const std::string own = cat("%negation.", out, ".", index);
    const std::string result = index == count - 1 ? cat("%", out) : own;
    lines += cat("  ", own, ".a = extractelement ", type, " ", a, ", i32 ", index, "\n");
    lines += cat("  ", own, ".b = fneg ", element, " ", own, ".a", found.str(6), "\n");
    lines += cat("  ", result, " = insertelement ", type, " ", so_far, ", ", element, " ", own,
                 ".b, i32 ", index, "\n");
    so_far = result;
  }
  return lines;
}

}  // namespace

std::string with_scalar_negations(std::string_view optimized) {
  std::string repaired;
  while (!optimized.empty()) {
    const size_t length = std::min(optimized.find('\n'), optimized.size() - 1) + 1;
    repaired += scalarised(optimized.substr(0, length));
    optimized.remove_prefix(length);
  }
  return repaired;
}

}  // namespace rocke
