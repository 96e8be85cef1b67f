#include "ir/template.hpp"

#include "support/text.hpp"

namespace rocke {
namespace {

// Reads the placeholder that `text` starts with, if it does.
bool read_placeholder(std::string_view text, Template::Piece& piece) {
  const size_t start = text.starts_with("${") ? 2 : 1;
  if (text[0] != '$' || start == text.size() || !is_lower(text[start])) return false;
  size_t end = start;
  while (end < text.size() && is_word(text[end])) ++end;
  const std::string_view name = text.substr(start, end - start);
  if (start == 2) {
    for (const std::string_view part : {"type", "suffix"}) {
      if (text.substr(end).starts_with(cat(".", part, "}"))) piece.part = part;
    }
    end += piece.part.empty() ? 0 : piece.part.size() + 1;
    if (!text.substr(end++).starts_with('}')) return false;
  }
  piece.name = name;
  piece.placeholder = text.substr(0, end);
  return true;
}

}  // namespace

Template::Template(std::string_view text)
    : pieces(1), needs_fresh_name(text.find("$tmp") != text.npos) {
  while (!text.empty()) {
    if (read_placeholder(text, pieces.back())) {
      text.remove_prefix(pieces.back().placeholder.size());
      pieces.emplace_back();
    } else {
      pieces.back().literal += text[0];
      text.remove_prefix(text.starts_with("$$") ? 2 : 1);
    }
  }
}

}  // namespace rocke
