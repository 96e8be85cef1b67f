// How an op is declared, and how one use of it is checked against its declaration.

#pragma once

#include <array>
#include <map>

#include "ir/kernel.hpp"
#include "ir/template.hpp"
#include "support/json.hpp"

namespace rocke {

class OpDef {
 public:
  enum class Effect { kPure, kRead, kWrite };

  explicit OpDef(const Json& json);

  // Fails with ROCKE_ERROR_IR unless `op` is a right use of this declaration.
  void check(const Op& op, const Kernel& kernel) const;
  // `given` stands for a variable that no operand fixes.
  std::vector<Type> result_types(const Values& operands, const Kernel& kernel,
                                 const std::optional<Type>& given) const;
  // The operand or the result of that name, in a checked use.
  std::optional<Value> value_named(const Op& op, std::string_view name) const;

  std::string name;
  Effect effect;
  std::optional<Template> llvm;

 private:
  struct Pattern {
    enum class Form { kType, kVariable, kElement, kMask };
    std::string name;
    Form form;
    int variable;
    Type type;
  };
  struct Class {
    std::string_view name;
    bool (*holds)(const Type&);
  };
  struct Rule {
    std::string_view name;
    bool (*holds)(const Op&, const Kernel&);
    std::string_view demand;
  };
  struct AttributeKind {
    bool admits(const Attribute& value) const;
    std::string name;  // "int", "ints", or empty for one of the words
    std::vector<std::string> words;
  };
  using Bound = std::array<const Type*, 26>;

  static const Class kClasses[];
  static const Rule kRules[];
  static std::vector<Pattern> read_patterns(const Json& json);
  static std::optional<Type> expand(const Pattern& pattern, const Bound& bound);

  void match(std::string_view role, const std::vector<Pattern>& patterns, const Values& values,
             const Kernel& kernel, Bound& bound) const;
  void check_attributes(const Op& op) const;

  std::vector<Pattern> operands_, results_;
  std::map<std::string, size_t, std::less<>> positions_;  // results count on from the operands
  std::array<const Class*, 26> classes_;
  std::map<std::string, AttributeKind, std::less<>> attributes_;
  std::vector<const Rule*> rules_;
};

}  // namespace rocke
