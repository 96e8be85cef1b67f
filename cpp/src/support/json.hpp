// A strict JSON reader with limits. The engine links nothing, so that its users need not either.

#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "support/text.hpp"

namespace rocke {

inline constexpr size_t kMaxFileBytes = size_t{64} << 20;

// Every accessor fails with ROCKE_ERROR_FORMAT where the value is of another kind.
class Json {
 public:
  using List = std::vector<Json>;
  using Object = std::vector<std::pair<std::string, Json>>;  // in order, with no key twice

  static Json parse(std::string_view text);

  template <typename Kind>
  const Kind* get() const {
    return std::get_if<Kind>(&value_);
  }
  bool is_null() const { return get<std::monostate>(); }
  bool truth() const { return as<bool>("true or false"); }
  const std::string& text() const { return as<std::string>("a string"); }
  const List& list() const { return as<List>("a list"); }
  const Object& object() const { return as<Object>("an object"); }
  int64_t integer(int64_t least, int64_t most) const;
  std::vector<std::string> texts() const;
  const Json* find(std::string_view key) const;
  const Json& operator[](std::string_view key) const;

  // Of a stored format: fails with ROCKE_ERROR_VERSION if a later release wrote it.
  void require_format(std::string_view format, int newest) const;

 private:
  class Reader;

  template <typename Kind>
  const Kind& as(const char* expected) const {
    if (const Kind* value = get<Kind>()) return *value;
    mismatch(expected);
  }
  [[noreturn]] void mismatch(std::string_view expected) const;

  std::variant<std::monostate, bool, Int, double, std::string, List, Object> value_;
  uint32_t offset_ = 0;
};

}  // namespace rocke
