#include "bundle/select.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

namespace rocke {
namespace {

// How one candidate fared. One that the bundle has no kernel for may still have a rank.
struct Verdict {
  const Candidate* candidate;
  std::optional<long double> rank;
  const Program* program;
  bool is_exact;
  std::string reason;
  Spec<Fact> counts = {};  // the run-time counts that its rules want
};

long double rank_of(const Fact& fact) {
  if (const double* real = std::get_if<double>(&fact); real && !std::isnan(*real)) return *real;
  return static_cast<long double>(integer_of(fact, INT64_MIN, INT64_MAX, "the rank"));
}

// How unlike two specs are. A count is the more unlike, the more often it would have to double.
int distance(const Spec<Fact>& wanted, const Spec<Fact>& has) {
  int total = 0;
  for (const auto& [slot, value] : wanted) {
    const auto other = std::ranges::lower_bound(has, slot, {}, [](auto& f) { return f.first; });
    if (other == has.end() || other->first != slot || other->second == value) continue;
    const auto bits = [](const Fact& fact) {
      const Int* number = std::get_if<Int>(&fact);
      return number && *number > 0 ? static_cast<int>(std::bit_width(uint64_t(*number))) : 0;
    };
    total += std::max(1, std::abs(bits(value) - bits(other->second)));
  }
  return total;
}

class Judge {
 public:
  // A kernel may have the target's facts built in, so its program reads those of `built`.
  Judge(const Family& family, Facts& facts, Facts& built)
      : family_(family), facts_(facts), built_(built) {}

  Verdict operator()(const Candidate& candidate) {
    Verdict verdict{&candidate, {}, nullptr, false, ""};
    try {
      decide(candidate, verdict);
    } catch (const Error& error) {
      verdict = {&candidate, {}, nullptr, false, error.message};
    }
    assume({});
    return verdict;
  }

 private:
  using Terms = Spec<const Expr*>;

  static void update(Terms& terms, const Spec<Expr>& advice) {
    for (const auto& [slot, term] : advice) {
      const auto old = std::ranges::find(terms, slot, [](auto& each) { return each.first; });
      (old == terms.end() ? terms.emplace_back(slot, nullptr) : *old).second = &term;
    }
  }

  void set(size_t slot, Fact value) { facts_.values[slot] = built_.values[slot] = value; }

  // Makes these the spec's facts. The counts override the fields.
  void assume(const Spec<Fact>& fields, const Spec<Fact>& counts = {}) {
    for (const auto& field : spec_) set(field.first, {});
    spec_ = fields;
    spec_.insert(spec_.end(), counts.begin(), counts.end());
    for (const auto& [slot, value] : spec_) set(slot, value);
  }

  // Gives the run-time counts of these fields, and leaves them as a variant has them.
  Spec<Fact> take_counts(Spec<Fact>& fields) const {
    Spec<Fact> counts;
    for (const size_t slot : family_.run_time_counts) {
      const auto field = std::ranges::find(fields, slot, [](auto& each) { return each.first; });
      counts.emplace_back(slot, field == fields.end() ? Fact{Int{1}} : field->second);
      const Int* count = std::get_if<Int>(&counts.back().second);
      if (count && *count > 2) field->second = Int{2};
    }
    return counts;
  }

  void evaluate(const Terms& terms) {
    assume({});
    for (const auto& [slot, term] : terms) {
      set(slot, spec_.emplace_back(slot, term->evaluate(facts_)).second);
    }
  }

  // Leaves the fields that the candidate and its heuristics want, and gives its rank's rule.
  const Expr& advise(const Candidate& candidate) {
    Terms terms;
    update(terms, candidate.spec);
    evaluate(terms);
    const Expr* rank = &candidate.rank;
    for (const Heuristic& heuristic : candidate.heuristics) {
      if (!is_true(heuristic.when.evaluate(facts_))) continue;
      std::vector<Fact> key;
      for (const size_t slot : heuristic.keys) key.push_back(facts_.values[slot]);
      const auto row = heuristic.table.find(key);
      update(terms, row == heuristic.table.end() ? heuristic.spec : row->second);
      evaluate(terms);
      if (heuristic.rank) rank = &*heuristic.rank;
    }
    return *rank;
  }

  // The most similar of the candidate's programs that is right for the problem.
  const Program* stand_in(const Candidate& candidate, const Spec<Fact>& wanted,
                          std::string& reason) const {
    std::vector<std::pair<int, const Program*>> nearest;
    for (const Program* program : candidate.launchable) {
      nearest.emplace_back(distance(wanted, program->spec), program);
    }
    std::sort(nearest.begin(), nearest.end());
    for (const auto& [unlike, program] : nearest) {
      const std::optional<std::string> failure = first_failure(program->conditions, built_);
      if (!failure) return program;
      if (reason.empty()) reason = "the nearest kernel in the bundle declines: " + *failure;
    }
    if (reason.empty()) reason = "the bundle has none of its kernels";
    return nullptr;
  }

  void decide(const Candidate& candidate, Verdict& verdict) {
    const Expr& rank = advise(candidate);
    Spec<Fact> wanted = spec_;
    std::sort(wanted.begin(), wanted.end());
    verdict.counts = take_counts(wanted);
    const auto variant = candidate.variants.find(wanted);
    const Program* known = nullptr;
    if (variant != candidate.variants.end()) {
      if (!(known = variant->second.program)) {
        verdict.reason = variant->second.refusal;
        return;
      }
      wanted = known->spec;
    }
    assume(wanted, verdict.counts);
    verdict.is_exact = known && !known->launches.empty();
    verdict.program = verdict.is_exact ? known : stand_in(candidate, wanted, verdict.reason);
    if (!known && verdict.program) {
      // The fields that only the legality function would have filled in.
      Spec<Fact> whole = verdict.program->spec;
      whole.insert(whole.end(), wanted.begin(), wanted.end());
      assume(whole, verdict.counts);
    }
    std::optional<std::string> failure = first_failure(candidate.conditions, facts_);
    if (!failure && known) failure = first_failure(known->conditions, built_);
    if (failure) {
      verdict = {&candidate, {}, nullptr, false, std::move(*failure)};
    } else {
      verdict.rank = rank_of(rank.evaluate(facts_));
    }
  }

  const Family& family_;
  Facts& facts_;
  Facts& built_;
  Spec<Fact> spec_;
};

// The bits of the nearest float that has so many bits of exponent and of fraction.
uint64_t narrowed(double number, int exponent_bits, int fraction_bits) {
  const int bias = (1 << (exponent_bits - 1)) - 1;
  const double size = std::fabs(number), infinite = std::ldexp(2 * bias + 1, fraction_bits);
  const int exponent = std::clamp(size > 0 ? std::ilogb(size) : -bias, 1 - bias, bias);
  const double units = std::nearbyint(std::ldexp(size, fraction_bits - exponent));
  const double bits = std::ldexp(exponent + bias - 1, fraction_bits) + units;
  return uint64_t{std::signbit(number)} << (exponent_bits + fraction_bits) |
         static_cast<uint64_t>(std::isnan(bits) ? infinite + 1 : std::min(bits, infinite));
}

uint64_t encoded(const Fact& value, const StoredKernel::Parameter& parameter) {
  const std::string_view name = parameter.name;
  const Scalar& type = *parameter.type.element;
  if (parameter.is_unsigned) {
    const Int* number = std::get_if<Int>(&value);
    const Int most = (Int{1} << type.bits) - 1;
    if (number && *number >= 0 && *number <= most) return static_cast<uint64_t>(*number);
    fail(ROCKE_ERROR_UNSUPPORTED, name, " would be ", value, "; it must be 0 to ", Fact{most});
  }
  if (!type.is_float) {
    const auto most = static_cast<int64_t>((Int{1} << (type.bits - 1)) - 1);
    return static_cast<uint64_t>(integer_of(value, -most - 1, most, name));
  }
  const double* real = std::get_if<double>(&value);
  const double number =
      real ? *real : static_cast<double>(integer_of(value, INT64_MIN, INT64_MAX, name));
  if (type.bits == 64) return std::bit_cast<uint64_t>(number);
  const int exponent_bits = type.name == "f16" ? 5 : 8;
  return narrowed(number, exponent_bits, type.bits - 1 - exponent_bits);
}

size_t array_named(std::string name, const Family& family, const Facts& facts, Selection& chosen) {
  const auto found = std::ranges::find(chosen.arrays, name, &Array::name);
  if (found != chosen.arrays.end()) return static_cast<size_t>(found - chosen.arrays.begin());
  const auto rule = family.problem.alignments.find(name);
  const Fact bytes =
      rule == family.problem.alignments.end() ? Int{1} : rule->second.evaluate(facts);
  Array array{std::move(name), integer_of(bytes, 1, INT64_MAX, "an alignment")};
  if (const auto extent = family.extents.find(array.name); extent != family.extents.end()) {
    extent->second.describe(array, facts);
  } else if (family.has_extents) {
    array.assume_the_worst();
  }
  chosen.arrays.push_back(std::move(array));
  return chosen.arrays.size() - 1;
}

Facts facts_of(const Family& family, const Fields& fields, const Sizes& smaller = {}) {
  Facts facts(family.names);
  family.problem.derive(fields, facts, smaller);
  for (const auto& [slot, value] : family.target_facts) facts.values[slot] = value;
  return facts;
}

size_t workspace_bytes(const Program& program, const Facts& facts) {
  return static_cast<size_t>(
      integer_of(program.workspace_bytes.evaluate(facts), 0, INT64_MAX, "the workspace"));
}

// Adds the steps, and the arrays that they name.
void plan(const Manifest& manifest, const Family& family, const Facts& facts, Selection& chosen) {
  for (const Launch& launch : chosen.program->launches) {
    const StoredKernel& kernel = manifest.kernels[launch.kernel];
    Selection::Step step{launch.kernel, {1, 1, 1}, {}};
    Int workgroups = 1;
    for (size_t axis = 0; axis < launch.grid.size(); ++axis) {
      const int64_t count = integer_of(launch.grid[axis].evaluate(facts), 0, UINT32_MAX, "a grid");
      workgroups *= step.grid[axis] = static_cast<uint32_t>(count);
    }
    integer_of(workgroups, 0, manifest.max_grid_threads / kernel.threads, "the workgroups");
    for (size_t i = 0; i < launch.arguments.size(); ++i) {
      const StoredKernel::Parameter& parameter = kernel.parameters[i];
      const Fact value = launch.arguments[i].evaluate(facts);
      step.arguments.push_back(
          parameter.type.element
              ? Selection::Argument{encoded(value, parameter), {}}
              : Selection::Argument{0, array_named(cat(value), family, facts, chosen)});
    }
    chosen.steps.push_back(std::move(step));
  }
}

// The problem as a line of a file of shapes.
std::string shape_line(std::string_view family, std::string_view arch, const Fields& fields) {
  std::string line = cat("{\"family\": ", json_quote(family), ", \"arch\": ", json_quote(arch));
  for (const auto& [name, field] : fields) {
    write(line, ", ", json_quote(name), ": ");
    if (const std::string* text = std::get_if<std::string>(&field)) {
      line += json_quote(*text);
    } else if (const int64_t* number = std::get_if<int64_t>(&field)) {
      append(line, *number);
    } else {
      append(line, Fact{std::get<double>(field)});
    }
  }
  return line + "}";
}

}  // namespace

Selection select(const Manifest& manifest, std::string_view name, const Fields& fields,
                 std::optional<int> compute_units) {
  const auto remedy = [&](std::string_view option) {
    return cat("\nadd this line to a file of shapes for `rocke bundle", option, "`:\n",
               shape_line(name, manifest.arch, fields));
  };
  const auto found = manifest.families.find(name);
  if (found == manifest.families.end()) {
    fail(ROCKE_ERROR_UNSUPPORTED, "the bundle has no family ", quote(name, 40), "; ",
         choices(name, keys_of(manifest.families)), remedy(""));
  }
  const Family& family = found->second;
  Facts facts = facts_of(family, fields);
  Facts local = facts;
  std::string option;
  if (const auto slot = family.names.find("target.compute_units"); slot && compute_units) {
    local.values[*slot] = Int{*compute_units};
    if (local.values[*slot] != facts.values[*slot])
      write(option, " --compute-units ", *compute_units);
  }

  Judge judge(family, local, facts);
  std::vector<Verdict> verdicts;
  for (const Candidate& candidate : family.candidates) verdicts.push_back(judge(candidate));
  std::ranges::sort(verdicts, {}, [](const Verdict& verdict) {
    return std::tuple(!verdict.rank, verdict.rank, std::string_view(verdict.candidate->name));
  });
  std::string reasons;
  for (const Verdict& verdict : verdicts) {
    if (verdict.program) {
      const bool is_exact = verdict.is_exact && &verdict == &verdicts.front();
      for (const auto& [slot, count] : verdict.counts) facts.values[slot] = count;
      const size_t bytes = workspace_bytes(*verdict.program, facts);
      Selection chosen{std::string(name),
                       fields,
                       verdict.counts,
                       verdict.candidate,
                       verdict.program,
                       is_exact,
                       bytes,
                       {workspace_of(bytes)},
                       {}};
      plan(manifest, family, facts, chosen);
      if (!is_exact) chosen.missing = shape_line(name, manifest.arch, fields);
      return chosen;
    }
    write(reasons, "\n  ", verdict.candidate->name, ": ", verdict.reason);
  }
  fail(ROCKE_ERROR_UNSUPPORTED, "no ", name, " kernel of the bundle serves this problem on ",
       manifest.arch, ":", reasons, remedy(option));
}

Selection narrow(const Manifest& manifest, const Selection& chosen, const Sizes& smaller) {
  const Family& family = manifest.families.at(chosen.family);
  Facts facts = facts_of(family, chosen.fields, smaller);
  for (const auto& [slot, value] : chosen.program->spec) facts.values[slot] = value;
  for (const auto& [slot, count] : chosen.counts) facts.values[slot] = count;
  if (first_failure(chosen.program->conditions, facts) ||
      workspace_bytes(*chosen.program, facts) > chosen.workspace_bytes) {
    fail(ROCKE_ERROR_ARGUMENT, "the arrays' allocations are too small for the kernels that were ",
         "selected; set ", join(keys_of(smaller), std::identity{}, " and "));
  }
  Selection narrowed = chosen;
  narrowed.steps.clear();
  plan(manifest, family, facts, narrowed);
  if (narrowed.arrays.size() != chosen.arrays.size()) {
    fail(ROCKE_ERROR_FORMAT, "the arrays of a launch depend on a size that is not stated");
  }
  return narrowed;
}

}  // namespace rocke
