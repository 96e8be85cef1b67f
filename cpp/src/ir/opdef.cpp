#include "ir/opdef.hpp"

#include <algorithm>

namespace rocke {
namespace {

bool is_one_of(const Type& type, std::initializer_list<std::string_view> names) {
  return std::find(names.begin(), names.end(), cat(type)) != names.end();
}

const Type& first(const Values& values, const Op& op, const Kernel& kernel) {
  if (values.empty()) fail(ROCKE_ERROR_FORMAT, "a rule of ", op.name, " does not suit it");
  return kernel.types[values[0]];
}
const Type& source(const Op& op, const Kernel& kernel) { return first(op.operands, op, kernel); }
const Type& result(const Op& op, const Kernel& kernel) { return first(op.results, op, kernel); }
int growth(const Op& op, const Kernel& k) { return result(op, k).bits() - source(op, k).bits(); }

bool constant_fits(const Op& op, const Kernel& kernel) {
  const Scalar* element = result(op, kernel).element;
  return element && wrap(op.get<Int>("value"), *element) == op.get<Int>("value");
}

bool shuffle_fits(const Op& op, const Kernel& kernel) {
  const Type &from = source(op, kernel), &to = result(op, kernel);
  const auto& indices = op.get<std::vector<Int>>("indices");
  const auto exists = [&](Int index) { return index >= 0 && index < 2 * from.length; };
  return to.element == from.element && static_cast<size_t>(to.length) == indices.size() &&
         std::all_of(indices.begin(), indices.end(), exists);
}

bool atomic_fits(const Op& op, const Kernel& kernel) {
  const Type& type = result(op, kernel);
  const std::string& operation = op.get<std::string>("operation");
  const bool on_floats = operation.rfind('f', 0) == 0;
  if (is_one_of(type, {"i32", "i64"})) return !on_floats;
  if (is_one_of(type, {"f32", "f64"})) return on_floats || operation == "xchg";
  return is_one_of(type, {"f16", "bf16", "f16x2", "bf16x2"}) && operation == "fadd";
}

bool is_within(const Op& op, std::string_view attribute, Int least, Int most) {
  return op.get<Int>(attribute) >= least && op.get<Int>(attribute) <= most;
}

std::string shown(const Attribute& value) {
  if (const auto* number = std::get_if<Int>(&value)) return cat(*number);
  if (const auto* text = std::get_if<std::string>(&value)) return quote(*text);
  const auto& items = std::get<std::vector<Int>>(value);
  return cat("(", join(items, [](Int item) { return item; }), items.size() == 1 ? ",)" : ")");
}

std::string shown(std::vector<std::string> names) {
  std::sort(names.begin(), names.end());
  return cat("[", join(names, [](const std::string& name) { return quote(name); }), "]");
}

int variable_of(std::string_view letter) {
  if (letter.size() != 1 || letter[0] < 'A' || letter[0] > 'Z') {
    fail(ROCKE_ERROR_FORMAT, "a type variable is one capital letter, not ", quote(letter, 40));
  }
  return letter[0] - 'A';
}

template <typename Entry, size_t count>
const Entry* named(const Entry (&table)[count], std::string_view name, std::string_view what) {
  for (const Entry& entry : table) {
    if (entry.name == name) return &entry;
  }
  fail(ROCKE_ERROR_FORMAT, "unknown ", what, " ", quote(name, 40));
}

}  // namespace

const OpDef::Class OpDef::kClasses[] = {
    {"int", [](const Type& type) { return type.element && !type.element->is_float; }},
    {"float", [](const Type& type) { return type.element && type.element->is_float; }},
    {"number", [](const Type& type) { return type.element != nullptr; }},
    {"vector", [](const Type& type) { return type.is_vector(); }},
    {"address",
     [](const Type& type) { return type.is_pointer("global") || type.is_pointer("shared"); }},
    {"index", [](const Type& type) { return type.is("i32") || type.is("i64"); }},
    {"words", [](const Type& t) { return is_one_of(t, {"i8", "i16", "i32", "i32x2", "i32x4"}); }},
    {"token", [](const Type& type) { return type.is_token(); }},
    {"data", [](const Type& type) { return !type.is_token(); }},
};

const OpDef::Rule OpDef::kRules[] = {
    {"same_bits", [](const Op& op, const Kernel& k) { return growth(op, k) == 0; },
     "the size must stay the same"},
    {"wider", [](const Op& op, const Kernel& k) { return growth(op, k) > 0; },
     "the result must be wider"},
    {"narrower", [](const Op& op, const Kernel& k) { return growth(op, k) < 0; },
     "the result must be narrower"},
    {"same_shape",
     [](const Op& op, const Kernel& k) { return source(op, k).length == result(op, k).length; },
     "the number of elements must stay the same"},
    {"constant", constant_fits, "the value must fit the type"},
    {"shuffle", shuffle_fits, "each element of the result needs an index into the operands"},
    {"index",
     [](const Op& op, const Kernel& k) {
       return is_within(op, "index", 0, source(op, k).length - 1);
     },
     "the index must lie in the vector"},
    {"align",
     [](const Op& op, const Kernel&) {
       return is_within(op, "align", 1, 4096) && 4096 % op.get<Int>("align") == 0;
     },
     "the alignment must be a power of two up to 4096"},
    {"size", [](const Op& op, const Kernel&) { return is_within(op, "bytes", 1, INT32_MAX); },
     "the size must be 1 byte to 2 GiB"},
    {"atomic", atomic_fits, "the type must have that atomic operation"},
};

OpDef::OpDef(const Json& json)
    : name(json["name"].text()),
      operands_(read_patterns(json["operands"])),
      results_(read_patterns(json["results"])) {
  const std::string& does = json["effect"].text();
  if (does != "pure" && does != "read" && does != "write") {
    fail(ROCKE_ERROR_FORMAT, "unknown effect ", quote(does, 40));
  }
  effect = does == "pure" ? Effect::kPure : does == "read" ? Effect::kRead : Effect::kWrite;
  if (!json["llvm"].is_null()) llvm.emplace(json["llvm"].text());

  size_t position = 0;
  for (const auto* side : {&operands_, &results_}) {
    for (const Pattern& pattern : *side) positions_[pattern.name] = position++;
  }
  classes_.fill(named(kClasses, "data", "class"));
  for (const auto& [letter, kind] : json["where"].object()) {
    classes_[variable_of(letter)] = named(kClasses, kind.text(), "class");
  }
  for (const auto& [key, kind] : json["attributes"].object()) {
    const std::string* word = kind.get<std::string>();
    attributes_[key] = word ? AttributeKind{*word, {}} : AttributeKind{"", kind.texts()};
  }
  for (const std::string& rule : json["rules"].texts()) {
    rules_.push_back(named(kRules, rule, "rule"));
  }
}

std::vector<OpDef::Pattern> OpDef::read_patterns(const Json& json) {
  using Form = Pattern::Form;
  std::vector<Pattern> patterns;
  for (const auto& [name, value] : json.object()) {
    const std::string_view text = value.text();
    const bool is_mask = text.starts_with("mask(");
    if (text.size() == 1) {
      patterns.push_back({name, Form::kVariable, variable_of(text), {}});
    } else if (text.ends_with(')') && (is_mask || text.starts_with("element("))) {
      const int variable = variable_of(text.substr(text.size() - 2, 1));
      patterns.push_back({name, is_mask ? Form::kMask : Form::kElement, variable, {}});
    } else {
      patterns.push_back({name, Form::kType, 0, Type::parse(text)});
    }
  }
  return patterns;
}

std::optional<Type> OpDef::expand(const Pattern& pattern, const Bound& bound) {
  using Form = Pattern::Form;
  const Type* type = pattern.form == Form::kType ? &pattern.type : bound[pattern.variable];
  if (!type || (pattern.form == Form::kElement && !type->element)) return std::nullopt;
  if (pattern.form == Form::kElement) return Type{}.with_element(type->element);
  return pattern.form == Form::kMask ? type->with_element(Type::parse("i1").element) : *type;
}

void OpDef::match(std::string_view role, const std::vector<Pattern>& patterns, const Values& values,
                  const Kernel& kernel, Bound& bound) const {
  if (values.size() != patterns.size()) {
    fail(ROCKE_ERROR_IR, name, " has ", patterns.size(), " ", role, "s, not ", values.size());
  }
  for (size_t i = 0; i < values.size(); ++i) {
    const int variable = patterns[i].variable;
    if (patterns[i].form != Pattern::Form::kVariable || bound[variable]) continue;
    const Type& type = *(bound[variable] = &kernel.types[values[i]]);
    if (!classes_[variable]->holds(type)) {
      fail(ROCKE_ERROR_IR, name, " needs its ", role, " of class ", classes_[variable]->name,
           ", not ", type);
    }
  }
  for (size_t i = 0; i < values.size(); ++i) {
    const Type& type = kernel.types[values[i]];
    if (const std::optional<Type> expected = expand(patterns[i], bound); expected != type) {
      fail(ROCKE_ERROR_IR, name, ": ", role, " ", patterns[i].name, " is ", type, ", but must be ",
           expected ? cat(*expected) : "None");
    }
  }
}

bool OpDef::AttributeKind::admits(const Attribute& value) const {
  if (const auto* word = std::get_if<std::string>(&value)) {
    return std::find(words.begin(), words.end(), *word) != words.end();
  }
  return name == (std::holds_alternative<Int>(value) ? "int" : "ints");
}

void OpDef::check_attributes(const Op& op) const {
  const auto is_given = [&](const auto& declared) { return op.find(declared.first); };
  if (op.attributes.size() != attributes_.size() ||
      !std::all_of(attributes_.begin(), attributes_.end(), is_given)) {
    fail(ROCKE_ERROR_IR, name, " takes the attributes ", shown(keys_of(attributes_)), ", not ",
         shown(keys_of(op.attributes)));
  }
  for (const auto& [key, kind] : attributes_) {
    if (const Attribute& value = *op.find(key); !kind.admits(value)) {
      fail(ROCKE_ERROR_IR, name, ": ", key, " is ", shown(value), ", not ",
           kind.name.empty() ? "one of " + join(kind.words) : kind.name);
    }
  }
}

void OpDef::check(const Op& op, const Kernel& kernel) const {
  Bound bound{};
  match("operand", operands_, op.operands, kernel, bound);
  match("result", results_, op.results, kernel, bound);
  check_attributes(op);
  for (const Rule* rule : rules_) {
    if (rule->holds(op, kernel)) continue;
    const auto pair = [](const auto& a) { return cat(quote(a.first), ": ", shown(a.second)); };
    fail(ROCKE_ERROR_IR, name, ": ", rule->demand, "; found ", listed(kernel.types_of(op.operands)),
         " -> ", listed(kernel.types_of(op.results)), " with {", join(op.attributes, pair), "}");
  }
}

std::vector<Type> OpDef::result_types(const Values& operands, const Kernel& kernel,
                                      const std::optional<Type>& given) const {
  Bound bound{};
  match("operand", operands_, operands, kernel, bound);
  std::vector<Type> types;
  for (const Pattern& pattern : results_) {
    const std::optional<Type> type = expand(pattern, bound);
    if (!type && !given) fail(ROCKE_ERROR_IR, name, " needs the type of its result");
    types.push_back(type ? *type : *given);
  }
  return types;
}

std::optional<Value> OpDef::value_named(const Op& op, std::string_view name) const {
  const auto found = positions_.find(name);
  if (found == positions_.end()) return std::nullopt;
  const size_t at = found->second, operands = op.operands.size();
  return at < operands ? op.operands[at] : op.results.at(at - operands);
}

}  // namespace rocke
