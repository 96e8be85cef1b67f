// Selection rules: expressions over named facts, as `rocke.expr` writes them.

#pragma once

#include <deque>
#include <map>
#include <variant>

#include "support/error.hpp"
#include "support/json.hpp"

namespace rocke {

// A truth value is an integer. Text belongs to the manifest, to the problem or to `Facts`.
struct Fact : std::variant<std::monostate, Int, double, std::string_view> {
  using variant::variant;
};

Fact fact_of(const Json& json);
void append(std::string& out, const Fact& fact);
bool is_true(const Fact& fact);
// Fails with ROCKE_ERROR_UNSUPPORTED if it is anything else.
int64_t integer_of(const Fact& fact, int64_t least, int64_t most, std::string_view what);

// Numbers the names that one family's rules use, so that evaluation looks none up.
class Names {
 public:
  size_t add(std::string name) {
    const auto [entry, is_new] = slots_.try_emplace(std::move(name), names_.size());
    if (is_new) names_.push_back(entry->first);
    return entry->second;
  }
  std::optional<size_t> find(std::string_view name) const {
    const auto found = slots_.find(name);
    return found == slots_.end() ? std::nullopt : std::optional(found->second);
  }
  const std::string& operator[](size_t slot) const { return names_[slot]; }
  size_t size() const { return names_.size(); }

 private:
  std::map<std::string, size_t, std::less<>> slots_;
  std::vector<std::string> names_;
};

struct Facts {
  explicit Facts(const Names& names) : names(names), values(names.size()) {}

  const Names& names;
  std::vector<Fact> values;
  std::deque<std::string> texts;
};

class Expr {
 public:
  explicit Expr(Fact constant = {}) : constant_(constant) {}
  Expr(const Json& json, Names& names, int depth = 0);

  // A rule that cannot be evaluated fails with ROCKE_ERROR_UNSUPPORTED.
  Fact evaluate(const Facts& facts) const;

 private:
  enum class Operator {
    kAdd,
    kSubtract,
    kMultiply,
    kDivide,
    kModulo,
    kPower,
    kEqual,
    kDiffer,
    kLess,
    kAtMost,
    kMinimum,
    kMaximum,
    kGcd,
    kWhere,
    kField,
    kConstant
  };
  static constexpr std::string_view kSpellings[] = {
      "+", "-", "*", "//", "%", "**", "==", "!=", "<", "<=", "min", "max", "gcd", "where", "field"};

  Fact of_integers(Int a, Int b) const;
  Fact of_others(const Fact& a, const Fact& b) const;
  [[noreturn]] void refuse(const Fact& a, const Fact& b) const;

  Operator operator_ = Operator::kConstant;
  Fact constant_;
  size_t slot_ = 0;
  std::vector<Expr> operands_;
};

struct Condition {
  Condition(const Json& json, Names& names)
      : holds(json["holds"], names), reason(json["reason"].text()) {}

  // The reason, in which `{M}` is a fact; or nothing.
  std::optional<std::string> failure(const Facts& facts) const;

  Expr holds;
  std::string_view reason;
};

std::optional<std::string> first_failure(const std::vector<Condition>& conditions,
                                         const Facts& facts);

template <typename Item, typename... Context>
std::vector<Item> read_list(const Json& json, Context&... context) {
  std::vector<Item> items;
  for (const Json& item : json.list()) items.emplace_back(item, context...);
  return items;
}

}  // namespace rocke
