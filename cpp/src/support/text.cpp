#include "support/text.hpp"

#include <algorithm>
#include <charconv>
#include <cstdint>

namespace rocke {
namespace {

constexpr char32_t kReplacement = 0xFFFD;

// The characters in the longest common run, and in those found likewise to each side of it.
size_t matching(std::string_view a, std::string_view b) {
  size_t best = 0, in_a = 0, in_b = 0;
  for (size_t i = 0; i < a.size(); ++i) {
    for (size_t j = 0; j < b.size(); ++j) {
      size_t run = 0;
      while (i + run < a.size() && j + run < b.size() && a[i + run] == b[j + run]) ++run;
      if (run > best) best = run, in_a = i, in_b = j;
    }
  }
  if (!best) return 0;
  return best + matching(a.substr(0, in_a), b.substr(0, in_b)) +
         matching(a.substr(in_a + best), b.substr(in_b + best));
}

std::optional<char32_t> code_unit(std::string_view text, size_t at) {
  uint32_t unit = 0;
  if (at + 6 > text.size() || text.substr(at, 2) != "\\u") return std::nullopt;
  const char* digits = text.data() + at + 2;
  if (std::from_chars(digits, digits + 4, unit, 16).ptr != digits + 4) return std::nullopt;
  return unit;
}

}  // namespace

void append(std::string& out, Int number) {
  char digits[24];
  if (number == static_cast<int64_t>(number)) {
    out.append(digits, std::to_chars(digits, digits + 24, static_cast<int64_t>(number)).ptr);
    return;
  }
  append(out, number / 10);
  out += static_cast<char>('0' + (number < 0 ? -(number % 10) : number % 10));
}

std::string join(const std::vector<std::string>& items) {
  return join(items, [](const std::string& item) -> std::string_view { return item; });
}

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  for (size_t end; (end = text.find(separator)) != text.npos; text.remove_prefix(end + 1)) {
    parts.push_back(text.substr(0, end));
  }
  parts.push_back(text);
  return parts;
}

std::string_view trimmed(std::string_view text) {
  while (!text.empty() && is_space(text.front())) text.remove_prefix(1);
  while (!text.empty() && is_space(text.back())) text.remove_suffix(1);
  return text;
}

std::string lowercase(std::string_view text) {
  std::string out(text);
  for (char& c : out) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c + 32) : c;
  return out;
}

std::string hexadecimal(unsigned long long number, int least_digits, bool upper) {
  std::string digits;
  for (; number || least_digits > 0; number >>= 4, --least_digits) {
    digits += (upper ? "0123456789ABCDEF" : "0123456789abcdef")[number & 15];
  }
  std::reverse(digits.begin(), digits.end());
  return digits;
}

char32_t next_character(std::string_view text, size_t& at) {
  const auto first = static_cast<unsigned char>(text[at++]);
  if (first < 0x80) return first;
  const size_t more = first >= 0xF8 ? 0 : first >= 0xF0 ? 3 : first >= 0xE0 ? 2 : first >= 0xC0;
  if (!more || at + more > text.size()) return kReplacement;
  char32_t character = first & (0x3F >> more);
  for (const char byte : text.substr(at, more)) {
    if ((byte & 0xC0) != 0x80) return kReplacement;
    character = character << 6 | (byte & 0x3F);
  }
  constexpr char32_t kLeast[] = {0, 0x80, 0x800, 0x10000};
  if (character < kLeast[more] || character > 0x10FFFF) return kReplacement;
  at += more;
  return character;
}

bool is_utf8(std::string_view text) {
  for (size_t at = 0; at < text.size();) {
    const size_t start = at;
    if (next_character(text, at) == kReplacement && at == start + 1) return false;
  }
  return true;
}

size_t count_characters(std::string_view text) {
  return std::count_if(text.begin(), text.end(), [](char c) { return (c & 0xC0) != 0x80; });
}

void append_character(std::string& out, char32_t character) {
  const int more = (character >= 0x80) + (character >= 0x800) + (character >= 0x10000);
  out += static_cast<char>((more ? 0xFF80 >> more : 0) | character >> 6 * more);
  for (int left = more - 1; left >= 0; --left) {
    out += static_cast<char>(0x80 | (character >> 6 * left & 0x3F));
  }
}

std::string_view without_byte_order_mark(std::string_view text) {
  return text.substr(text.starts_with("\xEF\xBB\xBF") ? 3 : 0);
}

std::string quote(std::string_view text, size_t most) {
  size_t end = 0;
  for (; end < text.size() && most; --most) next_character(text, end);
  text = text.substr(0, end);
  const char mark = text.find('\'') != text.npos && text.find('"') == text.npos ? '"' : '\'';
  std::string out(1, mark);
  for (size_t at = 0; at < text.size();) {
    const char32_t c = next_character(text, at);
    if (c == '\\' || c == static_cast<char32_t>(mark)) out += '\\';
    if (c == '\t' || c == '\n' || c == '\r') {
      out += c == '\t' ? "\\t" : c == '\n' ? "\\n" : "\\r";
    } else if (c >= ' ' && c < 0x7F) {
      out += static_cast<char>(c);
    } else {
      const int digits = c < 0x100 ? 2 : c < 0x10000 ? 4 : 8;
      write(out, digits == 2 ? "\\x" : digits == 4 ? "\\u" : "\\U", hexadecimal(c, digits));
    }
  }
  return out + mark;
}

constexpr std::string_view kEscaped = "\"\\\b\f\n\r\t/", kEscapes = "\"\\bfnrt/";

std::string json_quote(std::string_view text) {
  std::string out = "\"";
  for (size_t at = 0; at < text.size();) {
    const char32_t c = next_character(text, at);
    const size_t escape = c < 0x80 && c != '/' ? kEscaped.find(static_cast<char>(c)) : text.npos;
    if (escape != text.npos) {
      write(out, "\\", kEscapes.substr(escape, 1));
    } else if (c >= ' ' && c < 0x7F) {
      out += static_cast<char>(c);
    } else if (c < 0x10000) {
      write(out, "\\u", hexadecimal(c, 4));
    } else {
      write(out, "\\u", hexadecimal(0xD7C0 + (c >> 10), 4));
      write(out, "\\u", hexadecimal(0xDC00 + (c & 0x3FF), 4));
    }
  }
  return out + '"';
}

std::optional<std::string> json_unescaped(std::string_view inside) {
  std::string out;
  out.reserve(inside.size());
  for (size_t at = 0; at < inside.size();) {
    if (static_cast<unsigned char>(inside[at]) < ' ') return std::nullopt;
    if (inside[at] != '\\') {
      out += inside[at++];
    } else if (std::optional<char32_t> unit = code_unit(inside, at)) {
      at += 6;
      const char32_t low = code_unit(inside, at).value_or(0);
      if (*unit >> 10 == 0x36 && low >> 10 == 0x37) {
        unit = 0x10000 + ((*unit & 0x3FF) << 10 | (low & 0x3FF));
        at += 6;
      }
      append_character(out, *unit);
    } else {
      const size_t escape = at + 1 < inside.size() ? kEscapes.find(inside[at + 1]) : inside.npos;
      if (escape == inside.npos) return std::nullopt;
      out += kEscaped[escape];
      at += 2;
    }
  }
  return out;
}

std::string choices(std::string_view wrong, const std::vector<std::string>& known) {
  constexpr size_t kLongest = 200;
  std::pair<double, std::string_view> nearest{0.75, ""};
  for (const std::string& name : known) {
    if (wrong.size() >= kLongest || name.size() >= kLongest || name.empty()) continue;
    const auto alike = static_cast<double>(2 * matching(name, wrong));
    nearest = std::max(nearest, {alike / static_cast<double>(name.size() + wrong.size()), name});
  }
  const std::string hint =
      nearest.second.empty() ? "" : cat("did you mean ", quote(nearest.second), "? ");
  return cat(hint, "choose from ", known.empty() ? "(none)" : join(known));
}

}  // namespace rocke
