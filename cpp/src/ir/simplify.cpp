// Constant folding and common-subexpression elimination, in one walk. Only integers are folded.

#include <algorithm>
#include <numeric>
#include <unordered_map>

#include "ir/passes.hpp"

namespace rocke {
namespace {

using Known = std::optional<Int>;                         // signed, so a true i1 is -1
using Folded = std::variant<std::monostate, Value, Int>;  // what an op is equal to

bool among(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::find(names.begin(), names.end(), name) != names.end();
}

bool is_undefined(std::string_view name, Int by, int bits) {
  if (among(name, {"shl", "lshr", "ashr"})) return by < 0 || by >= bits;
  return by == 0 && among(name, {"udiv", "urem", "truncdiv"});
}

Int unsigned_of(Int number, int bits) { return number & ((Int{1} << bits) - 1); }

Folded evaluate(std::string_view name, Int a, Int b, int bits) {
  const Int unsigned_a = unsigned_of(a, bits), unsigned_b = unsigned_of(b, bits);
  if (name == "add") return a + b;
  if (name == "sub") return a - b;
  if (name == "mul") return Int{static_cast<uint64_t>(a) * static_cast<uint64_t>(b)};
  if (name == "and") return a & b;
  if (name == "or") return a | b;
  if (name == "xor") return a ^ b;
  if (name == "min") return std::min(a, b);
  if (name == "max") return std::max(a, b);
  if (name == "shl") return a << static_cast<int>(b);
  if (name == "ashr") return a >> static_cast<int>(b);
  if (name == "lshr") return unsigned_a >> static_cast<int>(b);
  if (name == "udiv" && unsigned_b) return unsigned_a / unsigned_b;
  if (name == "urem" && unsigned_b) return unsigned_a % unsigned_b;
  if (name == "truncdiv") return a / b;
  if (name == "eq" || name == "ne") return Int{(a == b) == (name == "eq")};
  if (name == "slt" || name == "sge") return Int{(a < b) == (name == "slt")};
  if (name == "sgt" || name == "sle") return Int{(a > b) == (name == "sgt")};
  return {};
}

Folded identity(std::string_view name, Value other, Int constant) {
  if (constant == 1 && among(name, {"mul", "udiv", "truncdiv"})) return other;
  if (constant == -1 && name == "and") return other;
  if (constant == 0 && among(name, {"add", "sub", "or", "xor", "shl", "lshr", "ashr", "offset"})) {
    return other;
  }
  if (constant == 0 && among(name, {"mul", "and"})) return constant;
  if (constant == -1 && name == "or") return constant;
  return {};
}

class Simplifier {
 public:
  Simplifier(const Kernel& kernel, const Target& target)
      : types_(kernel.types),
        target_(target),
        replacements_(types_.size()),
        integers_(types_.size()) {
    std::iota(replacements_.begin(), replacements_.end(), 0);
  }

  void region(std::vector<Op>& ops) {
    const size_t outside = scoped_.size();
    std::vector<Op> kept;
    kept.reserve(ops.size());
    block(ops, kept);
    ops = std::move(kept);
    for (; scoped_.size() > outside; scoped_.pop_back()) {
      available_.erase(available_.find(*scoped_.back()));
    }
  }

 private:
  void block(std::vector<Op>& ops, std::vector<Op>& kept) {
    for (Op& op : ops) {
      for (Value& operand : op.operands) operand = replacements_[operand];
      if (op.name == "if" && integers_[op.operands[0]]) {
        block(op.regions[*integers_[op.operands[0]] ? 0 : 1].ops, kept);
        replace(op.results, kept.back().operands);
        kept.pop_back();
        continue;
      }
      for (Region& inner : op.regions) region(inner.ops);
      const OpDef* declared = target_.find(op.name);
      if (!declared || declared->effect != OpDef::Effect::kPure || is_needed(op)) {
        kept.push_back(std::move(op));
      }
    }
  }

  void replace(const Values& results, const Values& equals) {
    for (size_t i = 0; i < results.size(); ++i) replacements_[results[i]] = equals.at(i);
  }

  // Of a pure op, which may become a constant.
  bool is_needed(Op& op) {
    const Folded folded = op.results.empty() ? Folded{} : fold(op);
    if (const Value* equal = std::get_if<Value>(&folded)) {
      replacements_[op.results[0]] = *equal;
      return false;
    }
    const Scalar* element = op.results.empty() ? nullptr : types_[op.results[0]].element;
    if (const Int* number = std::get_if<Int>(&folded); number && element) {
      op.name = "const";
      op.operands.clear();
      op.attributes = {{"value", wrap(*number, *element)}};
    }
    const auto [twin, is_first] = available_.try_emplace(key_of(op), op.results);
    if (!is_first) {
      replace(op.results, twin->second);
      return false;
    }
    scoped_.push_back(&twin->first);
    if (op.name == "const" && element && !element->is_float) {
      integers_[op.results[0]] = op.get<Int>("value") * (element->bits == 1 ? -1 : 1);
    }
    return true;
  }

  Folded fold(const Op& op) const {
    const Values& operands = op.operands;
    const auto is_known = [&](Value value) { return integers_[value].has_value(); };
    if (std::none_of(operands.begin(), operands.end(), is_known)) return {};
    const Known &first = integers_[operands.front()], &last = integers_[operands.back()];
    if (op.name == "select") return first ? Folded{operands.at(*first ? 1 : 2)} : Folded{};

    const Scalar* element = types_[operands.back()].element;
    const int bits = element ? element->bits : 0;
    if (last && is_undefined(op.name, *last, bits)) {
      // LLVM would drop all that depends on it, down to the kernel's last instruction.
      fail(ROCKE_ERROR_IR, op.where(), ": ", op.name, " of ", element->name, " by ", *last,
           " is undefined");
    }
    if (operands.size() == 1 && among(op.name, {"sext", "trunc", "zext"})) {
      return op.name == "zext" ? unsigned_of(*first, bits) : *first;
    }
    if (operands.size() != 2) return {};
    if (op.name == "icmp") {
      const std::string& predicate = op.get<std::string>("predicate");
      const bool is_comparison = among(predicate, {"eq", "ne", "slt", "sle", "sgt", "sge"});
      return first && last && is_comparison ? evaluate(predicate, *first, *last, bits) : Folded{};
    }
    if (first && last) return evaluate(op.name, *first, *last, bits);
    if (last) return identity(op.name, operands[0], *last);
    const bool commutes = among(op.name, {"add", "mul", "and", "or", "xor"});
    return commutes ? identity(op.name, operands[1], *first) : Folded{};
  }

  // Equal for two ops just if they compute the same.
  std::string key_of(const Op& op) const {
    std::string key = op.name;
    for (const Value operand : op.operands) write(key, "%", operand);
    for (const Value result : op.results) write(key, ":", types_[result]);
    std::vector<const std::pair<std::string, Attribute>*> sorted;
    for (const auto& attribute : op.attributes) sorted.push_back(&attribute);
    std::sort(sorted.begin(), sorted.end(), [](auto* a, auto* b) { return a->first < b->first; });
    for (const auto* attribute : sorted) {
      key += ';';
      if (const auto* number = std::get_if<Int>(&attribute->second)) {
        write(key, *number);
      } else if (const auto* word = std::get_if<std::string>(&attribute->second)) {
        key += json_quote(*word);
      } else {
        for (const Int item : std::get<std::vector<Int>>(attribute->second)) write(key, ",", item);
      }
    }
    return key;
  }

  const std::vector<Type>& types_;
  const Target& target_;
  Values replacements_;
  std::vector<Known> integers_;
  std::unordered_map<std::string, Values> available_;
  std::vector<const std::string*> scoped_;  // its keys, in the order of their coming
};

}  // namespace

void optimize(Kernel& kernel, const Target& target) {
  // Dead code goes first as well, or an unused op would decide where its used twin is computed.
  eliminate_dead_code(kernel, target);
  Simplifier(kernel, target).region(kernel.ops);
  eliminate_dead_code(kernel, target);
}

}  // namespace rocke
