#include "support/json.hpp"

#include <algorithm>
#include <charconv>

#include "support/error.hpp"

namespace rocke {

class Json::Reader {
 public:
  explicit Reader(std::string_view text) : text_(text) {}

  Json document() {
    Json root = value(0);
    if (skip_space(); at_ != text_.size()) refuse("expected the end of the text");
    return root;
  }

 private:
  static constexpr int kMaxDepth = 256;
  static constexpr size_t kMaxValues = 1 << 22;

  template <typename... Parts>
  [[noreturn]] void refuse(const Parts&... why) const {
    fail(ROCKE_ERROR_FORMAT, "byte ", at_, ": ", at_ < text_.size() ? "" : "it is cut short; ",
         why...);
  }

  void skip_space() { at_ = std::min(text_.find_first_not_of(" \t\r\n", at_), text_.size()); }

  bool accept(std::string_view token) {
    skip_space();
    const bool found = text_.substr(at_).starts_with(token);
    if (found) at_ += token.size();
    return found;
  }

  void expect(std::string_view token) {
    if (!accept(token)) refuse("expected ", quote(token));
  }

  Json value(int depth) {
    if (depth > kMaxDepth) refuse("values nest more than ", kMaxDepth, " deep");
    if (++values_ > kMaxValues) refuse("there are more than ", kMaxValues, " values");
    skip_space();
    Json json;
    json.offset_ = static_cast<uint32_t>(at_);
    if (text_.substr(at_).starts_with('"')) {
      json.value_ = string();
    } else if (accept("[")) {
      json.value_ = list(depth + 1);
    } else if (accept("{")) {
      json.value_ = object(depth + 1);
    } else if (const bool truth = accept("true"); truth || accept("false")) {
      json.value_ = truth;
    } else if (!accept("null")) {
      number(json);
    }
    return json;
  }

  List list(int depth) {
    List items;
    while (!accept("]")) {
      if (!items.empty()) expect(",");
      items.push_back(value(depth));
    }
    return items;
  }

  Object object(int depth) {
    Object members;
    while (!accept("}")) {
      if (!members.empty()) expect(",");
      std::string key = string();
      expect(":");
      members.emplace_back(std::move(key), value(depth));
    }
    std::vector<std::string_view> keys;
    for (const auto& member : members) keys.push_back(member.first);
    std::sort(keys.begin(), keys.end());
    if (const auto twice = std::adjacent_find(keys.begin(), keys.end()); twice != keys.end()) {
      refuse("the key ", quote(*twice, 40), " is given twice");
    }
    return members;
  }

  std::string string() {
    expect("\"");
    const size_t start = at_;
    while (at_ < text_.size() && text_[at_] != '"') {
      at_ = std::min(at_ + 1 + (text_[at_] == '\\'), text_.size());
    }
    std::optional<std::string> text = json_unescaped(text_.substr(start, at_ - start));
    if (!text) refuse("a string has a bad escape or a control character");
    expect("\"");
    return std::move(*text);
  }

  void number(Json& json) {
    const std::string_view digits =
        text_.substr(at_, text_.find_first_not_of("0123456789+-.eE", at_) - at_);
    const auto read = [&](auto number) {
      const auto [end, error] =
          std::from_chars(digits.data(), digits.data() + digits.size(), number);
      if (error == std::errc::result_out_of_range) refuse("a number has more than 64 bits");
      if (error != std::errc() || end != digits.data() + digits.size()) refuse("expected a value");
      return number;
    };
    if (digits.find_first_of(".eE") != digits.npos) {
      json.value_ = read(0.0);
    } else {
      json.value_ = digits.starts_with('-') ? Int{read(int64_t{})} : Int{read(uint64_t{})};
    }
    at_ += digits.size();
  }

  std::string_view text_;
  size_t at_ = 0, values_ = 0;
};

Json Json::parse(std::string_view text) {
  if (text.size() > kMaxFileBytes) {
    fail(ROCKE_ERROR_FORMAT, "it has ", text.size(), " bytes; the limit is ", kMaxFileBytes);
  }
  if (!is_utf8(text)) fail(ROCKE_ERROR_FORMAT, "it is not UTF-8");
  return Reader(without_byte_order_mark(text)).document();
}

void Json::mismatch(std::string_view expected) const {
  fail(ROCKE_ERROR_FORMAT, "byte ", offset_, ": expected ", expected);
}

int64_t Json::integer(int64_t least, int64_t most) const {
  const Int* number = get<Int>();
  if (!number || *number < least || *number > most) {
    mismatch(cat("an integer from ", least, " to ", most));
  }
  return static_cast<int64_t>(*number);
}

std::vector<std::string> Json::texts() const {
  std::vector<std::string> items;
  for (const Json& item : list()) items.push_back(item.text());
  return items;
}

const Json* Json::find(std::string_view key) const {
  for (const auto& [name, value] : object()) {
    if (name == key) return &value;
  }
  return nullptr;
}

const Json& Json::operator[](std::string_view key) const {
  if (const Json* value = find(key)) return *value;
  mismatch(cat("an object with the key ", quote(key)));
}

void Json::require_format(std::string_view format, int newest) const {
  if (const std::string& found = (*this)["format"].text(); found != format) {
    fail(ROCKE_ERROR_FORMAT, "its format is ", quote(found, 40), ", not ", quote(format));
  }
  if (const int64_t version = (*this)["version"].integer(1, INT64_MAX); version > newest) {
    fail(ROCKE_ERROR_VERSION, "it is version ", version, ", and this rocKE reads ", newest,
         "; upgrade it");
  }
}

}  // namespace rocke
