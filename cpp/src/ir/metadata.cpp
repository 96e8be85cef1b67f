#include "ir/metadata.hpp"

namespace rocke {
namespace {

std::string llvm_quote(std::string_view text) {
  std::string out = "\"";
  for (size_t at = 0; at < text.size();) {
    const size_t start = at;
    const bool is_surrogate = next_character(text, at) >> 11 == 0x1B;
    for (const char byte : is_surrogate ? "?" : text.substr(start, at - start)) {
      const auto code = static_cast<unsigned char>(byte);
      const bool is_plain = code >= ' ' && code < 0x7F && byte != '"' && byte != '\\';
      out += is_plain ? std::string(1, byte) : "\\" + hexadecimal(code, 2, true);
    }
  }
  return out + '"';
}

}  // namespace

Metadata::Metadata(std::string_view kernel, const std::vector<std::string>& flags,
                   std::string_view line_tables) {
  for (const std::string& flag : flags) flags_.push_back(shared(flag));
  if (line_tables.empty()) return;
  flags_.push_back(shared("!{i32 2, !\"Debug Info Version\", i32 3}"));
  flags_.push_back(shared("!{i32 7, !\"Dwarf Version\", i32 4}"));
  const std::string own = file(kernel);
  unit_ = shared(cat("distinct !DICompileUnit(language: DW_LANG_Python, file: ", own,
                     ", isOptimized: true, emissionKind: ", line_tables, ")"));
  function_ = shared(cat("distinct !DISubprogram(name: ", llvm_quote(kernel), ", file: ", own,
                         ", unit: ", unit_,
                         ", type: !DISubroutineType(types: !{}), spFlags: DISPFlagDefinition)"));
}

std::string Metadata::shared(std::string node) {
  const auto [entry, is_new] = numbers_.try_emplace(std::move(node), numbers_.size());
  if (is_new) write(nodes_, "!", entry->second, " = ", entry->first, "\n");
  return cat("!", entry->second);
}

std::string Metadata::file(std::string_view name) {
  return shared(cat("!DIFile(filename: ", llvm_quote(name), ", directory: \"\")"));
}

std::string_view Metadata::on_instruction(const std::optional<Location>& location) {
  if (function_.empty()) return "";
  const auto [entry, is_new] = attachments_.try_emplace(location);
  if (is_new) {
    std::string scope = function_;
    if (location) {
      scope = shared(cat("!DILexicalBlockFile(scope: ", scope, ", file: ", file(location->file),
                         ", discriminator: 0)"));
    }
    const Int line = location ? location->line & INT32_MAX : 0;
    entry->second = ", !dbg " + shared(cat("!DILocation(line: ", line, ", scope: ", scope, ")"));
  }
  return entry->second;
}

std::string Metadata::on_loop() {
  return shared(cat("distinct !{!", numbers_.size(), ", !{!\"llvm.loop.unroll.disable\"}}"));
}

std::string Metadata::text() const {
  const std::string units = unit_.empty() ? "" : cat("!llvm.dbg.cu = !{", unit_, "}\n");
  return cat("!llvm.module.flags = !{", join(flags_), "}\n", units, nodes_);
}

}  // namespace rocke
