// An op's LLVM text, taken apart once into literals and placeholders.

#pragma once

#include <string>
#include <vector>

namespace rocke {

struct Template {
  // A literal, and then `$name`, `${name}`, `${name.type}`, `${name.suffix}` or nothing.
  struct Piece {
    std::string literal, placeholder, name, part;
  };

  explicit Template(std::string_view text);

  std::vector<Piece> pieces;
  bool needs_fresh_name;
};

}  // namespace rocke
