// Dead-code elimination: drops every op and loop-carried value that no `write` op depends on.

#include "ir/passes.hpp"

namespace rocke {
namespace {

constexpr size_t kNone = SIZE_MAX;
constexpr size_t kBounds = 3;  // a `for`'s start, stop and step

bool is_loop(const Op& op) { return op.name == "for" || op.name == "while"; }

class Liveness {
 public:
  Liveness(Kernel& kernel, const Target& target) : target_(target), values_(kernel.types.size()) {
    scan(kernel.ops, kNone);
    for (size_t site = 0; site < sites_.size(); ++site) {
      if (sites_[site].writes) need_op(site);
    }
    while (!pending_.empty()) {
      const Value value = pending_.back();
      pending_.pop_back();
      follow(value);
    }
  }

  // Meets the ops in the order of the scan.
  void sweep(std::vector<Op>& ops) {
    size_t kept = 0;
    for (Op& op : ops) {
      const bool is_live = op.name == "yield" || sites_[swept_++].is_live;
      for (Region& region : op.regions) {
        sweep(region.ops);
        if (is_loop(op)) drop_dead(region.arguments, op.results);
        drop_dead(region.ops.back().operands, op.results);
      }
      if (!op.regions.empty()) {
        if (is_loop(op)) drop_dead(op.operands, op.results);
        std::erase_if(op.results, [&](Value result) { return !values_[result].is_live; });
      }
      if (is_live && &op != &ops[kept++]) ops[kept - 1] = std::move(op);
    }
    ops.resize(kept);
  }

 private:
  struct Site {
    const Op* op;
    size_t parent;
    bool writes, is_live;
  };
  // A loop's carried argument counts as the result that it becomes.
  struct Definition {
    size_t site = kNone, result = 0;
    bool is_live = false;
  };

  void scan(const std::vector<Op>& ops, size_t parent) {
    for (const Op& op : ops) {
      if (op.name == "yield") continue;
      const size_t site = sites_.size();
      const bool writes =
          op.regions.empty() && target_.declared(op.name).effect == OpDef::Effect::kWrite;
      sites_.push_back({&op, parent, writes, false});
      for (size_t i = 0; i < op.results.size(); ++i) {
        values_[op.results[i]] = {site, i};
        if (is_loop(op)) values_[carried(op.regions[0].arguments, op.results)[i]] = {site, i};
      }
      for (const Region& region : op.regions) scan(region.ops, site);
    }
  }

  void need(Value value) {
    if (!std::exchange(values_[value].is_live, true)) pending_.push_back(value);
  }

  void need_op(size_t site) {
    for (; site != kNone && !sites_[site].is_live; site = sites_[site].parent) {
      sites_[site].is_live = true;
      const Op& op = *sites_[site].op;
      if (op.name == "while") {
        need(op.results[0]);
        continue;
      }
      const size_t count = op.name == "for" ? kBounds : op.operands.size();
      for (size_t i = 0; i < count; ++i) need(op.operands[i]);
    }
  }

  void follow(Value value) {
    const auto [site, result, is_live] = values_[value];
    if (site == kNone) return;
    need_op(site);
    const Op& op = *sites_[site].op;
    need(op.results[result]);
    for (const Region& region : op.regions) need(region.yielded()[result]);
    if (is_loop(op)) need(carried(op.operands, op.results)[result]);
  }

  // The last of `values` each go with one of the results.
  static std::span<const Value> carried(const Values& values, const Values& results) {
    return std::span(values).last(results.size());
  }

  void drop_dead(Values& values, const Values& results) const {
    const size_t fixed = values.size() - results.size();
    size_t kept = fixed;
    for (size_t at = fixed; at < values.size(); ++at) {
      if (values_[results[at - fixed]].is_live) values[kept++] = values[at];
    }
    values.resize(kept);
  }

  const Target& target_;
  std::vector<Site> sites_;
  std::vector<Definition> values_;
  Values pending_;
  size_t swept_ = 0;
};

}  // namespace

void eliminate_dead_code(Kernel& kernel, const Target& target) {
  Liveness(kernel, target).sweep(kernel.ops);
}

}  // namespace rocke
