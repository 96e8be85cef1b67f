#include "ir/target.hpp"

#include <algorithm>

namespace rocke {
namespace {

constexpr int kPackVersion = 1;
constexpr size_t kMaxFlavors = 64;

void add_templates(const Json& json, Flavor& flavor) {
  for (const auto& [key, text] : json.object()) {
    flavor.templates[key] = std::make_shared<const Template>(text.text());
  }
}

void read_dialect(const Json& json, Target& target) {
  target.triple = json["triple"].text();
  target.calling_convention = json["calling_convention"].text();
  target.default_flavor = json["default_flavor"].text();
  target.line_tables = json["line_tables"].text();
  target.module_flags = json["module_flags"].texts();
  for (const auto& [space, number] : json["address_spaces"].object()) {
    target.address_spaces[space] = number.integer(0, INT32_MAX);
  }
  for (const auto& [space, text] : json["parameter_attributes"].object()) {
    target.parameter_attributes[space] = text.text();
  }
  Flavor common;
  add_templates(json["templates"], common);
  if (json["flavors"].object().size() > kMaxFlavors) {
    fail(ROCKE_ERROR_FORMAT, "it has more than ", kMaxFlavors, " flavors");
  }
  for (const auto& [name, own] : json["flavors"].object()) {
    Flavor& flavor = target.flavors[name] = common;
    flavor.datalayout = own["datalayout"].text();
    flavor.kernel_attributes = own["kernel_attributes"].text();
    add_templates(own["templates"], flavor);
  }
}

Target read_target(const Json& json) {
  json.require_format("rocke.target", kPackVersion);
  Target target;
  target.name = json["name"].text();
  target.max_threads = json["max_threads"].integer(1, INT32_MAX);
  target.shared_bytes = json["shared_bytes"].integer(0, INT64_MAX);
  for (const Json& op : json["ops"].list()) {
    const std::string& name = op["name"].text();
    const bool is_structural = name == "for" || name == "while" || name == "if" || name == "yield";
    if (is_structural || !target.ops.try_emplace(name, op).second) {
      fail(ROCKE_ERROR_FORMAT, "the op's name ", quote(name, 40), " is taken");
    }
  }
  read_dialect(json["dialect"], target);
  return target;
}

}  // namespace

Target Target::parse(std::string_view pack) {
  try {
    return read_target(Json::parse(pack));
  } catch (const Error& error) {
    const bool is_newer = error.status == ROCKE_ERROR_VERSION;
    fail(is_newer ? error.status : ROCKE_ERROR_FORMAT,
         "cannot read the target pack: ", error.message);
  }
}

const OpDef& Target::declared(const std::string& op) const {
  if (const OpDef* found = find(op)) return *found;
  std::vector<std::string> known = keys_of(ops);
  std::sort(known.begin(), known.end());
  fail(ROCKE_ERROR_IR, "unknown op ", quote(op), "; ", choices(op, known));
}

}  // namespace rocke
