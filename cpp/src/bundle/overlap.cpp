#include "bundle/overlap.hpp"

#include <algorithm>
#include <span>
#include <utility>

namespace rocke {
namespace {

constexpr int kMaxSearchSteps = 1 << 16;

// Any multiple of `step`, from 0 to `most` times. The last two fields are of all smaller terms.
struct Term {
  Int step, most, reach = 0, divisor = 0;
};

Int gcd_of(Int a, Int b) {
  while (b) a = std::exchange(b, a % b);
  return a;
}

// By rising steps. A term joins a smaller one whose multiples fill the gaps between its own.
std::vector<Term> merged(std::vector<Term> terms) {
  std::ranges::sort(terms, {}, &Term::step);
  std::vector<Term> kept;
  for (const Term& term : terms) {
    if (!term.step || !term.most) continue;
    const auto finer = std::ranges::find_if(kept, [&](const Term& each) {
      return term.step % each.step == 0 && term.step / each.step <= each.most + 1;
    });
    if (finer == kept.end()) {
      kept.push_back(term);
    } else {
      finer->most += term.step / finer->step * term.most;
    }
  }
  for (size_t i = 1; i < kept.size(); ++i) {
    kept[i].reach = kept[i - 1].reach + kept[i - 1].step * kept[i - 1].most;
    kept[i].divisor = gcd_of(kept[i - 1].divisor, kept[i - 1].step);
  }
  return kept;
}

// Whether the terms can add up to the total, which is not negative.
bool can_sum_to(Int total, std::span<const Term> terms, int& steps_left) {
  if (terms.empty()) return total == 0;
  const Term& largest = terms.back();
  if (total % gcd_of(largest.step, largest.divisor)) return false;
  Int times = std::min(largest.most, total / largest.step);
  for (; times >= 0 && total - times * largest.step <= largest.reach; --times) {
    const Int rest = total - times * largest.step;
    if (--steps_left < 0 || can_sum_to(rest, terms.first(terms.size() - 1), steps_left)) {
      return true;
    }
  }
  return false;
}

// Whether each axis steps over all those with smaller steps, as in any slice of a dense array.
bool is_nested(const Footprint& array) {
  const auto step = [](const Footprint::Axis& axis) { return std::max(axis.stride, -axis.stride); };
  return std::ranges::all_of(array.axes, [&](const Footprint::Axis& axis) {
    Int within = array.itemsize;
    for (const Footprint::Axis& other : array.axes) {
      if (&other != &axis && step(other) <= step(axis)) within += (other.size - 1) * step(other);
    }
    return axis.size == 1 || within <= step(axis);
  });
}

}  // namespace

Footprint::Footprint(Int itemsize, std::vector<Axis> all)
    : itemsize(itemsize), axes(std::move(all)) {
  if (std::ranges::count(axes, 0, &Axis::size)) return;
  high = itemsize;
  for (Axis& axis : axes) {
    if (axis.size == 1 || !axis.stride) axis = {1, 0};
    (axis.stride < 0 ? low : high) += (axis.size - 1) * axis.stride;
  }
  while (!axes.empty() && axes.back().size == 1) axes.pop_back();
}

// A byte is shared if steps up from one's lowest byte and down from the other's highest can meet.
bool overlap(Int address, const Footprint& array, Int other_address, const Footprint& other) {
  const Int low = address + array.low, other_high = other_address + other.high;
  if (std::max(low, other_address + other.low) >= std::min(address + array.high, other_high)) {
    return false;
  }
  std::vector<Term> terms{{1, array.itemsize + other.itemsize - 2}};
  for (const Footprint* each : {&array, &other}) {
    for (const auto& [size, stride] : each->axes) {
      terms.push_back({stride < 0 ? -stride : stride, size - 1});
    }
  }
  int steps_left = kMaxSearchSteps;
  return can_sum_to(other_high - 1 - low, merged(std::move(terms)), steps_left);
}

// Two elements differ first along some axis, and then the first slice along it meets a later one.
bool overlaps_itself(const Footprint& array) {
  if (array.is_empty() || is_nested(array)) return false;
  for (auto axis = array.axes.begin(); axis != array.axes.end(); ++axis) {
    std::vector<Footprint::Axis> inner(axis + 1, array.axes.end());
    const Footprint first(array.itemsize, inner);
    inner.push_back({axis->size - 1, axis->stride});
    if (overlap(0, first, axis->stride, Footprint(array.itemsize, std::move(inner)))) return true;
  }
  return false;
}

}  // namespace rocke
