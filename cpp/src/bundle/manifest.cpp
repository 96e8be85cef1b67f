#include "bundle/manifest.hpp"

#include <algorithm>
#include <bit>

#include "support/sha256.hpp"

namespace rocke {
namespace {

constexpr int kBundleVersion = 2;

void flatten(const Json& json, std::string& out) {
  const auto text = [&](const std::string& each) { write(out, "s", each.size(), ":", each); };
  if (const Json::Object* object = json.get<Json::Object>()) {
    std::map<std::string_view, const Json*> sorted;
    for (const auto& [key, value] : *object) sorted[key] = &value;
    out += '{';
    for (const auto& [key, value] : sorted) text(std::string(key)), flatten(*value, out);
    out += '}';
  } else if (const Json::List* list = json.get<Json::List>()) {
    out += '[';
    for (const Json& item : *list) flatten(item, out);
    out += ']';
  } else if (const std::string* string = json.get<std::string>()) {
    text(*string);
  } else if (const Int* number = json.get<Int>()) {
    write(out, "i", *number, ";");
  } else if (const double* real = json.get<double>()) {
    write(out, "d", hexadecimal(std::bit_cast<uint64_t>(*real), 16));
  } else {
    out += json.is_null() ? 'n' : json.truth() ? 't' : 'f';
  }
}

size_t spec_slot(std::string_view field, Names& names) { return names.add(cat("spec.", field)); }

// Fields come in order, and each may read those before it.
Spec<Expr> read_terms(const Json& json, Names& names) {
  Spec<Expr> terms;
  for (const Json& term : json.list()) {
    const size_t slot = spec_slot(term["field"].text(), names);
    terms.emplace_back(slot, Expr(term["value"], names));
  }
  return terms;
}

Spec<Fact> read_fields(const Json& json, Names& names) {
  Spec<Fact> fields;
  for (const auto& [field, value] : json.object()) {
    fields.emplace_back(spec_slot(field, names), fact_of(value));
  }
  std::sort(fields.begin(), fields.end());
  return fields;
}

template <typename Item>
size_t index_into(const std::vector<Item>& items, const Json& json) {
  return static_cast<size_t>(json.integer(0, std::ssize(items) - 1));
}

const std::string& processor_of(const std::pair<std::string, Json>& target) {
  const Json* processor = target.second.find("processor");
  return processor ? processor->text() : target.first;
}

// By its name; or else by its processor's, which is what a driver reports.
const std::pair<std::string, Json>& find_target(const Json& targets, std::string_view arch) {
  const std::string name = base_arch(arch);
  for (const auto& target : targets.object()) {
    const std::vector<std::string> aliases = target.second["aliases"].texts();
    if (target.first == name || std::ranges::count(aliases, name)) return target;
  }
  for (const auto& target : targets.object()) {
    if (processor_of(target) == name) return target;
  }
  fail(ROCKE_ERROR_ARCH, "it is for ", join(keys_of(targets.object())), ", not for ",
       quote(arch, 40));
}

}  // namespace

std::string checksum_of(const Json& json) {
  std::string flat;
  flatten(json, flat);
  return sha256(flat);
}

std::string base_arch(std::string_view arch) {
  return lowercase(trimmed(arch.substr(0, arch.find(':'))));
}

File::File(const Json& json)
    : path(json["path"].text()),
      sha256(json["sha256"].text()),
      size(static_cast<size_t>(json["size"].integer(0, kMaxFileBytes))) {
  for (const std::string_view part : split(path, '/')) {
    const auto is_plain = [](char c) { return is_word(c) || c == '-' || c == '.'; };
    if (part.empty() || part[0] == '.' || !std::ranges::all_of(part, is_plain)) {
      fail(ROCKE_ERROR_FORMAT, "the path ", quote(path, 100), " could leave the bundle");
    }
  }
}

StoredKernel::StoredKernel(const Json& json)
    : name(json["name"].text()),
      threads(static_cast<uint32_t>(json["threads"].integer(1, INT32_MAX))),
      ir(json["ir"]) {
  for (const Json& parameter : json["parameters"].list()) {
    std::string type(parameter["type"].text());
    const bool is_unsigned = type.starts_with('u');
    if (is_unsigned) type[0] = 'i';
    parameters.push_back({parameter["name"].text(), Type::parse(type), is_unsigned});
  }
  if (!json["binary"].is_null()) binary.emplace(json["binary"]);
}

Launch::Launch(const Json& json, Names& names, const std::vector<StoredKernel>& kernels)
    : kernel(index_into(kernels, json["kernel"])), grid(read_list<Expr>(json["grid"], names)) {
  for (const Json& argument : json["arguments"].list()) {
    const bool is_tensor_map = argument.get<Json::Object>();
    arguments.emplace_back(is_tensor_map ? argument["array"] : argument, names);
  }
  if (grid.empty() || grid.size() > 3 || arguments.size() != kernels[kernel].parameters.size()) {
    fail(ROCKE_ERROR_FORMAT, "a launch does not fit the kernel ", kernels[kernel].name);
  }
}

Program::Program(const Json& json, Names& names, const std::vector<StoredKernel>& kernels)
    : id(json["id"].text()),
      spec(read_fields(json["spec"], names)),
      conditions(read_list<Condition>(json["conditions"], names)),
      workspace_bytes(json["workspace_bytes"], names),
      launches(read_list<Launch>(json["launches"], names, kernels)) {}

Heuristic::Heuristic(const Json& json, Names& names)
    : when(json["when"], names), spec(read_terms(json["spec"], names)) {
  if (!json["rank"].is_null()) rank.emplace(json["rank"], names);
  for (const std::string& key : json["keys"].texts()) keys.push_back(names.add(key));
  for (const Json& row : json["table"].list()) {
    std::vector<Fact> values;
    for (const Json& value : row["values"].list()) values.push_back(fact_of(value));
    table[values] = read_terms(row["spec"], names);
  }
}

Candidate::Candidate(const Json& json, Names& names, const std::vector<Program>& programs)
    : name(json["name"].text()),
      spec(read_terms(json["spec"], names)),
      rank(json["rank"], names),
      conditions(read_list<Condition>(json["conditions"], names)),
      heuristics(read_list<Heuristic>(json["heuristics"], names)) {
  for (const Json& each : json["variants"].list()) {
    Variant& variant = variants[read_fields(each["fields"], names)] = {};
    if (const Json* refusal = each.find("refusal")) {
      variant.refusal = refusal->text();
    } else {
      variant.program = &programs[index_into(programs, each["program"])];
      if (!variant.program->launches.empty()) launchable.push_back(variant.program);
    }
  }
}

Family::Family(const Json& json, const Json& of_target, const std::vector<StoredKernel>& kernels,
               int64_t version)
    : problem(json["problem"], names),
      programs(read_list<Program>(json["programs"], names, kernels)),
      candidates(read_list<Candidate>(json["candidates"], names, programs)),
      has_extents(version > 1) {
  for (const auto& [name, value] : of_target.object()) {
    target_facts.emplace_back(names.add(name), fact_of(value));
  }
  if (version == 1) return;
  if (const Json* counts = json.find("run_time_counts")) {
    for (const auto& count : counts->object()) {
      run_time_counts.push_back(spec_slot(count.first, names));
    }
  }
  for (const auto& [array, extent] : json["extents"].object()) {
    extents.try_emplace(array, extent, names);
  }
}

Manifest::Manifest(std::string_view text, std::string_view wanted_arch) : json(Json::parse(text)) {
  json.require_format("rocke.bundle", kBundleVersion);
  version = json["version"].integer(1, kBundleVersion);
  if (const int64_t abi = json["abi"].integer(1, INT64_MAX); abi > ROCKE_ABI_VERSION) {
    fail(ROCKE_ERROR_VERSION, "its ABI version is ", abi, ", and this rocKE's is ",
         ROCKE_ABI_VERSION, "; upgrade it");
  }
  build_id = json["build_id"].text();
  const auto& found = find_target(json["targets"], wanted_arch);
  const auto& [name, target] = found;
  processor = processor_of(found);
  arch = name;
  api = target["api"].text();
  max_grid_threads = target["max_grid_threads"].integer(1, INT64_MAX);
  pack.emplace(target["pack"]);
  kernels = read_list<StoredKernel>(target["kernels"]);
  for (const auto& [family, rules] : target["families"].object()) {
    families.try_emplace(family, rules, target["facts"], kernels, version);
  }
}

}  // namespace rocke
