#include "bundle/expr.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>

namespace rocke {
namespace {

constexpr int kMaxRuleDepth = 100;
// Results stay below this, so that negating or dividing one cannot overflow.
constexpr Int kHuge = Int{1} << 126;

std::optional<double> real_of(const Fact& fact) {
  if (const Int* number = std::get_if<Int>(&fact)) return static_cast<double>(*number);
  if (const double* number = std::get_if<double>(&fact)) return *number;
  return std::nullopt;
}

}  // namespace

Fact fact_of(const Json& json) {
  if (const bool* truth = json.get<bool>()) return Int{*truth};
  if (const Int* number = json.get<Int>()) return *number;
  if (const double* number = json.get<double>()) return *number;
  return json.is_null() ? Fact{} : std::string_view(json.text());
}

void append(std::string& out, const Fact& fact) {
  if (const Int* number = std::get_if<Int>(&fact)) return append(out, *number);
  if (const auto* text = std::get_if<std::string_view>(&fact)) return append(out, *text);
  if (const double* number = std::get_if<double>(&fact)) {
    char digits[32];
    out.append(digits, std::to_chars(digits, digits + 32, *number).ptr);
  }
}

bool is_true(const Fact& fact) {
  if (const Int* number = std::get_if<Int>(&fact)) return *number != 0;
  if (const auto* text = std::get_if<std::string_view>(&fact)) return !text->empty();
  return real_of(fact).value_or(0) != 0;
}

int64_t integer_of(const Fact& fact, int64_t least, int64_t most, std::string_view what) {
  const Int* number = std::get_if<Int>(&fact);
  if (!number || *number < least || *number > most) {
    fail(ROCKE_ERROR_UNSUPPORTED, what, " would be ", fact, "; it must be ", least, " to ", most);
  }
  return static_cast<int64_t>(*number);
}

Expr::Expr(const Json& json, Names& names, int depth) {
  if (depth > kMaxRuleDepth) {
    fail(ROCKE_ERROR_FORMAT, "a rule nests more than ", kMaxRuleDepth, " deep");
  }
  const Json::List* list = json.get<Json::List>();
  if (!list) {
    if (json.is_null()) fail(ROCKE_ERROR_FORMAT, "a rule is null");
    constant_ = fact_of(json);
    return;
  }
  const std::string_view name = list->empty() ? std::string_view() : list->front().text();
  operator_ = static_cast<Operator>(std::ranges::find(kSpellings, name) - kSpellings);
  const size_t arity = operator_ == Operator::kField ? 1 : operator_ == Operator::kWhere ? 3 : 2;
  if (operator_ == Operator::kConstant || list->size() != 1 + arity) {
    fail(ROCKE_ERROR_FORMAT, "a rule has no operator ", quote(name, 40), " of that many operands");
  }
  if (operator_ == Operator::kField) {
    slot_ = names.add(list->back().text());
    return;
  }
  for (size_t i = 1; i <= arity; ++i) operands_.emplace_back((*list)[i], names, depth + 1);
}

Fact Expr::evaluate(const Facts& facts) const {
  if (operator_ == Operator::kConstant) return constant_;
  if (operator_ == Operator::kField) {
    if (facts.values[slot_].index()) return facts.values[slot_];
    fail(ROCKE_ERROR_UNSUPPORTED, "a rule reads the unknown field ", quote(facts.names[slot_]));
  }
  const Fact a = operands_[0].evaluate(facts);
  if (operator_ == Operator::kWhere) return operands_[is_true(a) ? 1 : 2].evaluate(facts);
  const Fact b = operands_[1].evaluate(facts);
  const Int *first = std::get_if<Int>(&a), *second = std::get_if<Int>(&b);
  return first && second ? of_integers(*first, *second) : of_others(a, b);
}

Fact Expr::of_integers(Int a, Int b) const {
  using enum Operator;
  Int result = 0;
  switch (operator_) {
    case kAdd: result = a + b; break;
    case kSubtract: result = a - b; break;
    case kMultiply:
      if (__builtin_mul_overflow(a, b, &result)) refuse(a, b);
      break;
    case kDivide:
    case kModulo: {
      if (!b) refuse(a, b);
      const Int floor = a / b - (a % b && (a < 0) != (b < 0));
      return operator_ == kDivide ? floor : a - floor * b;
    }
    case kEqual: return Int{a == b};
    case kDiffer: return Int{a != b};
    case kLess: return Int{a < b};
    case kAtMost: return Int{a <= b};
    case kMinimum: return std::min(a, b);
    case kMaximum: return std::max(a, b);
    case kGcd:
      while (b) a = std::exchange(b, a % b);
      return a < 0 ? -a : a;
    default: return of_others(a, b);
  }
  if (result >= kHuge || result <= -kHuge) refuse(a, b);
  return result;
}

Fact Expr::of_others(const Fact& first, const Fact& second) const {
  using enum Operator;
  const std::optional<double> a = real_of(first), b = real_of(second);
  if (operator_ == kEqual || operator_ == kDiffer) {
    return Int{(a && b ? *a == *b : first == second) == (operator_ == kEqual)};
  }
  if (!a || !b) refuse(first, second);
  switch (operator_) {
    case kAdd: return *a + *b;
    case kSubtract: return *a - *b;
    case kMultiply: return *a * *b;
    case kLess: return Int{*a < *b};
    case kAtMost: return Int{*a <= *b};
    case kMinimum: return *b < *a ? second : first;
    case kMaximum: return *b > *a ? second : first;
    case kPower:
      if (const double power = std::pow(*a, *b); std::isfinite(power)) return power;
      [[fallthrough]];
    default: refuse(first, second);
  }
}

void Expr::refuse(const Fact& a, const Fact& b) const {
  const std::string_view spelling = kSpellings[static_cast<int>(operator_)];
  fail(ROCKE_ERROR_UNSUPPORTED, "a rule cannot compute ", a, " ", spelling, " ", b);
}

std::optional<std::string> Condition::failure(const Facts& facts) const {
  if (is_true(holds.evaluate(facts))) return std::nullopt;
  std::string text;
  bool is_first = true;
  for (std::string_view part : split(reason, '{')) {
    const size_t close = is_first ? part.npos : part.find('}');
    const auto slot = close == part.npos ? std::nullopt : facts.names.find(part.substr(0, close));
    if (slot) {
      write(text, facts.values[*slot], part.substr(close + 1));
    } else {
      write(text, is_first ? "" : "{", part);
    }
    is_first = false;
  }
  return text;
}

std::optional<std::string> first_failure(const std::vector<Condition>& conditions,
                                         const Facts& facts) {
  for (const Condition& condition : conditions) {
    if (std::optional<std::string> reason = condition.failure(facts)) return reason;
  }
  return std::nullopt;
}

}  // namespace rocke
