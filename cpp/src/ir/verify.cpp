// The verifier: scopes, types and structure.

#include <algorithm>
#include <set>

#include "ir/passes.hpp"

namespace rocke {
namespace {

// Naming the nearest op is slow, and nobody reads more faults than these.
constexpr size_t kMaxFaults = 100;

bool is_identifier(std::string_view name) {
  return !name.empty() && name.size() <= 255 && is_letter(name[0]) &&
         std::all_of(name.begin(), name.end(), is_word);
}

class Verifier {
 public:
  Verifier(const Kernel& kernel, const Target& target)
      : kernel_(kernel), target_(target), scopes_(kernel.types.size(), Scope::kUndefined) {}

  std::vector<std::string> faults() {
    header();
    Values parameters;
    for (const auto& parameter : kernel_.parameters) parameters.push_back(parameter.second);
    block(parameters, kernel_.ops, nullptr);
    found_.resize(std::min(found_.size(), kMaxFaults));
    return std::move(found_);
  }

 private:
  enum class Scope : char { kUndefined, kVisible, kEnded };

  void header() {
    const auto report = [&](const auto&... why) { found_.push_back(cat("header: ", why...)); };
    const auto require_name = [&](const std::string& name) {
      if (is_identifier(name)) return;
      report(quote(name), " is not a name: use up to 255 letters, digits and underscores");
    };
    const std::vector<std::string> names = keys_of(kernel_.parameters);
    require_name(kernel_.name);
    std::for_each(names.begin(), names.end(), require_name);
    if (std::set(names.begin(), names.end()).size() != names.size()) {
      report("parameter names repeat: ", join(names));
    }
    if (kernel_.threads < 1) {
      report("a workgroup's threads are a positive int, not ", kernel_.threads);
    }
    for (const auto& [name, value] : kernel_.parameters) {
      const Type& type = kernel_.types[value];
      const bool is_scalar = type.kind == Type::Kind::kScalar && !type.is("i1");
      if (!is_scalar && !type.is_pointer("global") && !type.is_pointer("tensor_map")) {
        report("parameter ", name, " is ", type, "; pass a scalar or a ptr<global>");
      }
    }
  }

  // Neither the parser nor the builder can define a value twice, or nest too deeply.
  void block(const Values& arguments, const std::vector<Op>& ops, const Op* parent) {
    mark(arguments, Scope::kVisible);
    for (const Op& op : ops) {
      if (found_.size() >= kMaxFaults) return;
      const size_t index = count_++;
      try {
        check(op, &op == &ops.back() ? parent : nullptr);
      } catch (const Error& error) {
        if (error.status != ROCKE_ERROR_IR) throw;
        found_.push_back(cat(op.location ? op.where() : cat("op ", index), ": ", error.message));
      }
      for (const Region& region : op.regions) block(region.arguments, region.ops, &op);
      mark(op.results, Scope::kVisible);
    }
    mark(arguments, Scope::kEnded);
    for (const Op& op : ops) mark(op.results, Scope::kEnded);
  }

  void mark(const Values& values, Scope scope) {
    for (const Value value : values) scopes_[value] = scope;
  }

  void check(const Op& op, const Op* ends) const {
    for (size_t position = 0; position < op.operands.size(); ++position) {
      if (const Scope scope = scopes_[op.operands[position]]; scope != Scope::kVisible) {
        fail(ROCKE_ERROR_IR, op.name, ": operand ", position, " is defined ",
             scope == Scope::kEnded ? "in a region that has ended" : "nowhere above");
      }
    }
    if (op.name == "yield") return check_yield(op, ends);
    if (op.name == "for" || op.name == "while" || op.name == "if") return check_control(op);
    const OpDef& declared = target_.declared(op.name);
    if (!op.regions.empty()) fail(ROCKE_ERROR_IR, op.name, " takes no region");
    declared.check(op, kernel_);
  }

  void check_yield(const Op& op, const Op* ends) const {
    if (!ends || !op.results.empty() || !op.regions.empty() || !op.attributes.empty()) {
      fail(ROCKE_ERROR_IR, "a yield takes only operands, and stands only at the end of a region");
    }
    const auto given = kernel_.types_of(op.operands), wanted = kernel_.types_of(ends->results);
    if (given != wanted) {
      fail(ROCKE_ERROR_IR, "yield gives ", listed(given), ", but its ", ends->name, " has ",
           listed(wanted));
    }
  }

  void check_control(const Op& op) const {
    const std::vector<Type> operands = kernel_.types_of(op.operands);
    std::vector<Type> expected{Type::parse("i1")};
    std::vector<std::vector<Type>> arguments(2), found;
    if (op.name == "for") {
      const Type counter = Type::parse(!operands.empty() && operands[0].is("i64") ? "i64" : "i32");
      expected = kernel_.types_of(op.results);
      expected.insert(expected.begin(), counter);
      arguments = {expected};
      expected.insert(expected.begin(), 2, counter);
    } else if (op.name == "while") {
      expected = kernel_.types_of(op.results);
      if (expected.empty() || !expected[0].is("i1")) {
        fail(ROCKE_ERROR_IR, "while has the results ", listed(expected),
             ", but the first must be an i1");
      }
      arguments = {expected};
    }
    if (!op.attributes.empty()) fail(ROCKE_ERROR_IR, op.name, " takes no attribute");
    if (operands != expected) {
      fail(ROCKE_ERROR_IR, op.name, " has the operands ", listed(operands), ", but needs ",
           listed(expected));
    }
    for (const Region& region : op.regions) found.push_back(kernel_.types_of(region.arguments));
    if (found != arguments) {
      fail(ROCKE_ERROR_IR, op.name, " has regions that take [", join(found, listed),
           "], but needs [", join(arguments, listed), "]");
    }
    for (const Region& region : op.regions) {
      if (region.ops.empty() || region.ops.back().name != "yield") {
        fail(ROCKE_ERROR_IR, "each region of ", op.name, " must end in a yield");
      }
    }
  }

  const Kernel& kernel_;
  const Target& target_;
  std::vector<Scope> scopes_;
  std::vector<std::string> found_;
  size_t count_ = 0;
};

}  // namespace

std::vector<std::string> verify(const Kernel& kernel, const Target& target) {
  return Verifier(kernel, target).faults();
}

void require_none(const Kernel& kernel, const std::vector<std::string>& faults) {
  constexpr size_t kShown = 10;
  if (faults.empty()) return;
  std::string message = cat("kernel ", quote(kernel.name), " is ill-formed:");
  for (size_t i = 0; i < std::min(faults.size(), kShown); ++i) write(message, "\n  ", faults[i]);
  if (faults.size() > kShown) write(message, "\n  and ", faults.size() - kShown, " more");
  fail(ROCKE_ERROR_IR, message);
}

}  // namespace rocke
