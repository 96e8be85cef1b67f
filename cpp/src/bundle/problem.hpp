// From the fields that a caller sets to the facts that rules read: `rocke.plugin.Problem`.

#pragma once

#include "bundle/expr.hpp"

namespace rocke {

using Field = std::variant<int64_t, double, std::string>;
using Fields = std::map<std::string, Field, std::less<>>;
using Sizes = std::map<std::string, Int>;  // by input

class Problem {
 public:
  Problem(const Json& json, Names& names);

  // Fails with ROCKE_ERROR_ARGUMENT. The facts refer to the fields. The inputs in `smaller` then
  // take those values, while the defaults that follow from them, such as strides, stay as they
  // were.
  void derive(const Fields& fields, Facts& facts, const Sizes& smaller = {}) const;

  // By array, the bytes that divide its address.
  std::map<std::string_view, Expr> alignments;

 private:
  struct Derived {
    size_t slot;
    Expr value;
  };
  struct Item {
    std::string_view name;
    size_t slot;
    std::vector<std::string> kinds;
  };
  struct Input {
    Input(const Json& json, Names& names);
    Fact checked(const Field& field) const;
    std::string_view listed(std::string_view text, Facts& facts) const;

    std::string_view name, kind;
    size_t slot, stated_slot;
    std::optional<Expr> fallback;
    int64_t least, most;
    std::vector<std::string> words;
    std::vector<Item> items;
  };

  // Sets every fact in turn. `value_of(step, input)` gives an input's.
  void run(Facts& facts, auto value_of) const;

  std::vector<std::variant<Input, Derived, Condition>> steps_;
  std::map<std::string_view, size_t> inputs_;  // their steps
};

}  // namespace rocke
