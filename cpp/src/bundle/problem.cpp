#include "bundle/problem.hpp"

#include <algorithm>
#include <cmath>

namespace rocke {
namespace {

// Case and surrounding spaces do not matter.
std::string_view one_of(std::string_view what, std::string_view text,
                        const std::vector<std::string>& known) {
  const std::string wanted = lowercase(trimmed(text));
  for (const std::string& word : known) {
    if (word.size() == wanted.size() && lowercase(word) == wanted) return word;
  }
  fail(ROCKE_ERROR_ARGUMENT, what, " ", quote(text, 40), " is not supported; ",
       choices(text, known));
}

}  // namespace

Problem::Input::Input(const Json& json, Names& names)
    : name(json["input"].text()),
      kind(json["kind"].text()),
      slot(names.add(std::string(name))),
      stated_slot(names.add(cat("stated.", name))),
      least(json["least"].integer(INT64_MIN, INT64_MAX)),
      most(json["most"].integer(INT64_MIN, INT64_MAX)),
      words(json["words"].texts()) {
  if (kind != "int" && kind != "float" && kind != "str") {
    fail(ROCKE_ERROR_FORMAT, "an input is an int, a float or a str, not ", quote(kind, 40));
  }
  if (!json["default"].is_null()) fallback.emplace(json["default"], names);
  for (const auto& [item, kinds] : json["items"].object()) {
    items.push_back({item, names.add(cat(name, ".", item)), kinds.texts()});
    if (items.back().kinds.empty()) fail(ROCKE_ERROR_FORMAT, "the item ", item, " has no kind");
  }
  std::ranges::sort(items, {}, &Item::name);
}

Fact Problem::Input::checked(const Field& field) const {
  if (const int64_t* number = std::get_if<int64_t>(&field); number && kind != "str") {
    if (kind == "float") return static_cast<double>(*number);
    if (*number >= least && *number <= most) return Int{*number};
    fail(ROCKE_ERROR_ARGUMENT, name, " is ", *number, "; it must be ", least, " to ", most);
  }
  if (const double* number = std::get_if<double>(&field); number && kind == "float") {
    if (std::isfinite(*number)) return *number;
    fail(ROCKE_ERROR_ARGUMENT, name, " is ", Fact{*number}, "; pass a finite number");
  }
  if (const std::string* text = std::get_if<std::string>(&field); text && kind == "str") {
    return words.empty() ? std::string_view(*text) : one_of(name, *text, words);
  }
  fail(ROCKE_ERROR_ARGUMENT, name, " is of another type; set it with rocke_problem_set_",
       kind == "str" ? "text" : kind);
}

// Each item becomes a fact, and the list gets its one spelling.
std::string_view Problem::Input::listed(std::string_view text, Facts& facts) const {
  for (const Item& item : items) facts.values[item.slot] = std::string_view();
  for (const std::string_view part : split(text, ',')) {
    const std::string_view entry = trimmed(part), key = entry.substr(0, entry.find(':'));
    if (entry.empty()) continue;
    const auto item = std::ranges::find(items, key, &Item::name);
    if (item == items.end()) {
      std::vector<std::string> known;
      for (const Item& each : items) known.emplace_back(each.name);
      fail(ROCKE_ERROR_ARGUMENT, name, " cannot have ", quote(key, 40), "; ", choices(key, known));
    }
    const std::string_view its = entry.substr(std::min(key.size() + 1, entry.size()));
    facts.values[item->slot] = its.empty() ? item->kinds[0] : one_of(key, its, item->kinds);
  }
  std::string& spelling = facts.texts.emplace_back();
  for (const Item& item : items) {
    if (!is_true(facts.values[item.slot])) continue;
    write(spelling, spelling.empty() ? "" : ",", item.name, ":", facts.values[item.slot]);
  }
  return spelling;
}

Problem::Problem(const Json& json, Names& names) {
  for (const Json& step : json["steps"].list()) {
    if (const Json* input = step.find("input")) {
      inputs_[input->text()] = steps_.size();
      steps_.emplace_back(Input(step, names));
    } else if (const Json* fact = step.find("fact")) {
      steps_.emplace_back(Derived{names.add(fact->text()), Expr(step["value"], names)});
    } else {
      steps_.emplace_back(Condition(step, names));
    }
  }
  for (const auto& [array, bytes] : json["alignments"].object()) {
    alignments.try_emplace(array, bytes, names);
  }
}

void Problem::run(Facts& facts, auto value_of) const {
  for (size_t at = 0; at < steps_.size(); ++at) {
    if (const Input* input = std::get_if<Input>(&steps_[at])) {
      const Fact value = value_of(at, *input);
      facts.values[input->slot] = input->items.empty() ? value : input->listed(cat(value), facts);
    } else if (const Derived* derived = std::get_if<Derived>(&steps_[at])) {
      facts.values[derived->slot] = derived->value.evaluate(facts);
    } else if (const auto reason = std::get<Condition>(steps_[at]).failure(facts)) {
      fail(ROCKE_ERROR_ARGUMENT, *reason);
    }
  }
}

void Problem::derive(const Fields& fields, Facts& facts, const Sizes& smaller) const {
  const auto step_of = [&](std::string_view name) {
    const auto input = inputs_.find(name);
    if (input == inputs_.end()) {
      fail(ROCKE_ERROR_ARGUMENT, "there is no field ", quote(name, 40), "; ",
           choices(name, keys_of(inputs_)));
    }
    return input->second;
  };
  std::vector<const Field*> set(steps_.size());
  for (const auto& [name, field] : fields) set[step_of(name)] = &field;
  std::vector<Fact> values(smaller.empty() ? 0 : steps_.size());
  run(facts, [&](size_t at, const Input& input) {
    if (!set[at] && !input.fallback) {
      fail(ROCKE_ERROR_ARGUMENT, input.name, " has no default; set it");
    }
    const Fact value = set[at] ? input.checked(*set[at]) : input.fallback->evaluate(facts);
    facts.values[input.stated_slot] = Int{set[at] != nullptr};
    if (!values.empty()) values[at] = value;
    return value;
  });
  if (smaller.empty()) return;
  for (const auto& [name, size] : smaller) values[step_of(name)] = size;
  run(facts, [&](size_t at, const Input&) { return values[at]; });
}

}  // namespace rocke
