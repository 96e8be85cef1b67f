// Reads the IR's text form. It checks the syntax and the names of values; `verify` does the rest.

#include <algorithm>
#include <unordered_map>

#include "ir/passes.hpp"

namespace rocke {
namespace {

constexpr size_t kMaxCharacters = size_t{1} << 26;

class Lexer {
 public:
  enum class Kind { kValue, kInteger, kWord, kString, kMark, kEnd };

  explicit Lexer(std::string_view text) : text_(text) { advance(); }

  bool sees(Kind kind) const { return kind_ == kind; }
  bool sees(std::string_view token) const { return this->token() == token; }

  bool accept(std::string_view token) {
    const bool found = sees(token);
    if (found) advance();
    return found;
  }

  void expect(std::string_view token) {
    if (!accept(token)) unexpected(quote(token));
  }

  std::string_view take(Kind kind, std::string_view what) {
    if (!sees(kind)) unexpected(what);
    const std::string_view taken = token();
    advance();
    return taken;
  }

  // At the token that was taken last.
  [[noreturn]] void refuse(std::string_view why, rocke_status status = ROCKE_ERROR_IR) const {
    size_t line = 1, start = 0;
    for (size_t at = 0; at < previous_; ++at) {
      if (text_[at] == '\n' || (text_[at] == '\r' && peek(at + 1) != '\n')) ++line, start = at + 1;
    }
    const size_t column = count_characters(text_.substr(start, previous_ - start)) + 1;
    fail(status, "line ", line, ", column ", column, ": ", why);
  }

 private:
  std::string_view token() const { return text_.substr(start_, end_ - start_); }
  char peek(size_t at) const { return at < text_.size() ? text_[at] : '\0'; }

  template <typename Test>
  size_t past(size_t at, Test test) const {
    while (at < text_.size() && test(text_[at])) ++at;
    return at;
  }

  [[noreturn]] void unexpected(std::string_view expected) {
    previous_ = start_;
    const std::string found = sees(Kind::kEnd) ? "the end of the text" : quote(token(), 40);
    refuse(cat("expected ", expected, ", found ", found));
  }

  void advance() {
    previous_ = start_;
    start_ = past(end_, is_space);
    while (peek(start_) == '/' && peek(start_ + 1) == '/') {
      start_ = past(past(start_, [](char c) { return c != '\r' && c != '\n'; }), is_space);
    }
    end_ = start_;
    kind_ = start_ < text_.size() ? scan() : Kind::kEnd;
  }

  Kind scan() {
    const auto in_name = [](char c) { return is_word(c) || c == '.'; };
    const char first = text_[start_], second = peek(start_ + 1);
    if (first == '%' && in_name(second)) {
      end_ = past(start_ + 1, in_name);
      return Kind::kValue;
    }
    if (is_digit(first) || (first == '-' && is_digit(second))) {
      end_ = past(start_ + 1, is_digit);
      return Kind::kInteger;
    }
    if (is_letter(first)) {
      end_ = past(start_, in_name);
      if (peek(end_) == '<') {
        if (const size_t close = past(end_ + 1, is_word); peek(close) == '>') end_ = close + 1;
      }
      return Kind::kWord;
    }
    for (size_t at = start_ + 1; first == '"' && at < text_.size() && text_[at] != '\n'; ++at) {
      if (text_[at] == '"') {
        end_ = at + 1;
        return Kind::kString;
      }
      if (text_[at] == '\\' && peek(at + 1) != '\n') ++at;
    }
    next_character(text_, end_);
    return Kind::kMark;
  }

  std::string_view text_;
  size_t previous_ = 0, start_ = 0, end_ = 0;
  Kind kind_ = Kind::kEnd;
};

class Parser {
 public:
  explicit Parser(std::string_view text) : in_(text) {}

  Kernel kernel() {
    in_.expect("rocke.ir");
    if (const Int version = integer(); version != kIrVersion) {
      in_.refuse(cat("this is IR version ", version, ", and this rocKE reads ", kIrVersion,
                     "; upgrade it"),
                 ROCKE_ERROR_VERSION);
    }
    in_.expect("kernel");
    kernel_.name = string();
    in_.expect("threads");
    kernel_.threads = integer();
    list("(", ")", [&] {
      std::string name = string();
      kernel_.parameters.emplace_back(std::move(name), declaration());
    });
    kernel_.ops = block(0);
    in_.take(Kind::kEnd, "the end of the text");
    return std::move(kernel_);
  }

 private:
  using Kind = Lexer::Kind;

  template <typename Item>
  void list(std::string_view opening, std::string_view closing, Item item) {
    in_.expect(opening);
    for (bool first = true; !in_.accept(closing); first = false) {
      if (!first) in_.expect(",");
      item();
    }
  }

  std::vector<Op> block(int depth) {
    in_.expect("{");
    if (depth > kMaxNesting) {
      in_.refuse(cat("loops and branches nest more than ", kMaxNesting, " deep"));
    }
    std::vector<Op> ops;
    while (!in_.accept("}")) read(ops.emplace_back(), depth);
    return ops;
  }

  void read(Op& op, int depth) {
    if (in_.sees(Kind::kValue)) {
      do op.results.push_back(declaration());
      while (in_.accept(","));
      in_.expect("=");
    }
    op.name = in_.take(Kind::kWord, "an op");
    if (in_.sees("[")) attributes(op);
    list("(", ")", [&] { op.operands.push_back(use()); });
    if (in_.accept("at")) {
      std::string file = string();
      op.location = Location{integer(), std::move(file)};
    }
    while (in_.sees("(")) {
      Region& region = op.regions.emplace_back();
      list("(", ")", [&] { region.arguments.push_back(declaration()); });
      region.ops = block(depth + 1);
    }
  }

  void attributes(Op& op) {
    std::vector<std::string_view> names;
    list("[", "]", [&] {
      names.push_back(in_.take(Kind::kWord, "an attribute"));
      in_.expect("=");
      op.attributes.emplace_back(names.back(), attribute());
    });
    std::sort(names.begin(), names.end());
    if (std::adjacent_find(names.begin(), names.end()) != names.end()) {
      in_.refuse(cat("an attribute of ", op.name, " is given twice"));
    }
  }

  Attribute attribute() {
    if (in_.sees(Kind::kString)) return string();
    if (!in_.sees("[")) return integer();
    std::vector<Int> items;
    list("[", "]", [&] { items.push_back(integer()); });
    return items;
  }

  Value declaration() {
    const std::string_view name = in_.take(Kind::kValue, "a value");
    const auto [entry, is_new] = values_.try_emplace(name);
    if (!is_new) in_.refuse(cat(name, " is defined twice"));
    in_.expect(":");
    const std::string_view spelling = in_.take(Kind::kWord, "a type");
    try {
      return entry->second = kernel_.define(Type::parse(spelling));
    } catch (const Error& error) {
      in_.refuse(error.message);
    }
  }

  Value use() {
    const std::string_view name = in_.take(Kind::kValue, "a value");
    const auto found = values_.find(name);
    if (found == values_.end()) in_.refuse(cat(name, " is not defined"));
    return found->second;
  }

  Int integer() {
    const std::string_view digits = in_.take(Kind::kInteger, "an integer");
    const bool is_negative = digits[0] == '-';
    Int number = 0;
    for (const char digit : digits.substr(is_negative, 20)) number = number * 10 + (digit - '0');
    if (is_negative) number = -number;
    if (digits.size() > 20 || number < INT64_MIN || number > UINT64_MAX) {
      in_.refuse("an integer has more than 64 bits");
    }
    return number;
  }

  std::string string() {
    const std::string_view token = in_.take(Kind::kString, "a quoted string");
    std::optional<std::string> text = json_unescaped(token.substr(1, token.size() - 2));
    if (!text) in_.refuse("bad string: it has a wrong escape or a control character");
    return std::move(*text);
  }

  Lexer in_;
  Kernel kernel_;
  std::unordered_map<std::string_view, Value> values_;
};

}  // namespace

Kernel parse(std::string_view text) {
  if (text.size() > kMaxCharacters && count_characters(text) > kMaxCharacters) {
    fail(ROCKE_ERROR_IR, "the IR has ", count_characters(text), " characters; the limit is ",
         kMaxCharacters);
  }
  if (!is_utf8(text)) fail(ROCKE_ERROR_IR, "the IR is not UTF-8");
  return Parser(without_byte_order_mark(text)).kernel();
}

}  // namespace rocke
