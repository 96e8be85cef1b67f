// Writes the IR's text form. Values are numbered in the order of their first mention.

#include <algorithm>

#include "ir/passes.hpp"

namespace rocke {
namespace {

std::string spelt(const Attribute& attribute) {
  if (const auto* number = std::get_if<Int>(&attribute)) return cat(*number);
  if (const auto* text = std::get_if<std::string>(&attribute)) return json_quote(*text);
  return cat("[", join(std::get<std::vector<Int>>(attribute), [](Int item) { return item; }), "]");
}

class Printer {
 public:
  Printer(const Kernel& kernel, bool locations)
      : kernel_(kernel), locations_(locations), numbers_(kernel.types.size(), -1) {}

  std::string text() {
    const std::string parameters = join(kernel_.parameters, [&](const auto& parameter) {
      return cat(json_quote(parameter.first), " ", declared({parameter.second}));
    });
    write(out_, "rocke.ir ", kIrVersion, "\nkernel ", json_quote(kernel_.name), " threads ",
          kernel_.threads, " (", parameters, ") {\n");
    block(kernel_.ops, "  ");
    return out_ + "}\n";
  }

 private:
  std::string name(Value value) {
    if (numbers_[value] < 0) numbers_[value] = count_++;
    return cat("%", numbers_[value]);
  }

  std::string declared(const Values& values) {
    return join(values, [&](Value value) { return cat(name(value), ": ", kernel_.types[value]); });
  }

  void block(const std::vector<Op>& ops, const std::string& indent) {
    for (const Op& op : ops) {
      write(out_, indent, declared(op.results), op.results.empty() ? "" : " = ", op.name);
      if (auto sorted = op.attributes; !sorted.empty()) {
        std::sort(sorted.begin(), sorted.end());
        const auto pair = [](const auto& each) {
          return cat(each.first, " = ", spelt(each.second));
        };
        write(out_, "[", join(sorted, pair), "]");
      }
      write(out_, "(", join(op.operands, [&](Value value) { return name(value); }), ")");
      if (locations_ && op.location) {
        write(out_, " at ", json_quote(op.location->file), " ", op.location->line);
      }
      for (const Region& region : op.regions) {
        write(out_, " (", declared(region.arguments), ") {\n");
        block(region.ops, indent + "  ");
        write(out_, indent, "}");
      }
      out_ += '\n';
    }
  }

  const Kernel& kernel_;
  bool locations_;
  std::vector<int64_t> numbers_;
  int64_t count_ = 0;
  std::string out_;
};

}  // namespace

std::string serialize(const Kernel& kernel, bool locations) {
  return Printer(kernel, locations).text();
}

}  // namespace rocke
