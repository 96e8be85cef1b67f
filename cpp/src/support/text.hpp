// Building and quoting text, spelt as the Python engine spells it.

#pragma once

#include <concepts>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace rocke {

// Wide enough for every integer of the IR, signed or not, and for products of sizes.
__extension__ using Int = __int128;

void append(std::string& out, Int number);
inline void append(std::string& out, std::string_view text) { out += text; }
template <std::integral Number>
void append(std::string& out, Number number) {
  static_assert(!std::same_as<Number, char>, "pass a string");
  append(out, static_cast<Int>(number));
}

template <typename... Parts>
void write(std::string& out, const Parts&... parts) {
  (append(out, parts), ...);
}

template <typename... Parts>
std::string cat(const Parts&... parts) {
  std::string out;
  write(out, parts...);
  return out;
}

template <typename Items, typename Show>
std::string join(const Items& items, Show show, std::string_view separator = ", ") {
  std::string out;
  bool first = true;
  for (const auto& item : items) {
    write(out, first ? "" : separator, show(item));
    first = false;
  }
  return out;
}

std::string join(const std::vector<std::string>& items);
std::vector<std::string_view> split(std::string_view text, char separator);
std::string_view trimmed(std::string_view text);
std::string lowercase(std::string_view text);
std::string hexadecimal(unsigned long long number, int least_digits, bool upper = false);

constexpr bool is_digit(char c) { return c >= '0' && c <= '9'; }
constexpr bool is_lower(char c) { return c >= 'a' && c <= 'z'; }
constexpr bool is_letter(char c) { return is_lower(c) || (c >= 'A' && c <= 'Z') || c == '_'; }
constexpr bool is_word(char c) { return is_letter(c) || is_digit(c); }
constexpr bool is_space(char c) { return c == ' ' || (c >= '\t' && c <= '\r'); }

// Text is UTF-8, in which a lone surrogate may stand, as it may in JSON.
bool is_utf8(std::string_view text);
size_t count_characters(std::string_view text);
// The character at `at`, which moves past it. A byte that starts none gives U+FFFD.
char32_t next_character(std::string_view text, size_t& at);
void append_character(std::string& out, char32_t character);
std::string_view without_byte_order_mark(std::string_view text);

// Up to `most` characters, quoted for a message as Python's ascii() would.
std::string quote(std::string_view text, size_t most = std::string_view::npos);
// As a JSON string in ASCII, and back from the inside of any JSON string.
std::string json_quote(std::string_view text);
std::optional<std::string> json_unescaped(std::string_view inside);

// The remedy for an unknown name: the nearest known one, and then all of them.
std::string choices(std::string_view wrong, const std::vector<std::string>& known);

template <typename Map>
std::vector<std::string> keys_of(const Map& map) {
  std::vector<std::string> keys;
  for (const auto& [key, value] : map) keys.emplace_back(key);
  return keys;
}

}  // namespace rocke
