// What a bundle's manifest says of one target: its kernels, and each family's rules.

#pragma once

#include <memory>

#include "bundle/arrays.hpp"
#include "bundle/problem.hpp"
#include "ir/types.hpp"

namespace rocke {

struct File {
  explicit File(const Json& json);

  std::string_view path, sha256;
  size_t size;
};

struct StoredKernel {
  struct Parameter {
    std::string_view name;
    Type type;
    bool is_unsigned;  // The IR has only the signed type of that size.
  };

  explicit StoredKernel(const Json& json);

  std::string name;
  uint32_t threads;
  std::vector<Parameter> parameters;
  File ir;
  std::optional<File> binary;
};

// A spec's fields, by the slots of their facts.
template <typename Value>
using Spec = std::vector<std::pair<size_t, Value>>;

struct Launch {
  Launch(const Json& json, Names& names, const std::vector<StoredKernel>& kernels);

  size_t kernel;
  std::vector<Expr> grid, arguments;
};

// What one legal spec runs. One that never won has its conditions, but no launches.
struct Program {
  Program(const Json& json, Names& names, const std::vector<StoredKernel>& kernels);

  std::string id;
  Spec<Fact> spec;
  std::vector<Condition> conditions;
  Expr workspace_bytes;
  std::vector<Launch> launches;
};

struct Heuristic {
  Heuristic(const Json& json, Names& names);

  Expr when;
  Spec<Expr> spec;
  std::optional<Expr> rank;
  // The advice of one that is a Python function, by the values of some facts.
  std::vector<size_t> keys;
  std::map<std::vector<Fact>, Spec<Expr>> table;
};

// What the family's legality function made of some fields: a program, or a refusal.
struct Variant {
  const Program* program;
  std::string_view refusal;
};

struct Candidate {
  Candidate(const Json& json, Names& names, const std::vector<Program>& programs);

  std::string name;
  Spec<Expr> spec;
  Expr rank;
  std::vector<Condition> conditions;
  std::vector<Heuristic> heuristics;
  std::map<Spec<Fact>, Variant> variants;  // by their sorted fields
  std::vector<const Program*> launchable;
};

struct Family {
  Family(const Json& json, const Json& target_facts, const std::vector<StoredKernel>& kernels,
         int64_t version);
  Family(const Family&) = delete;

  Names names;
  Problem problem;
  Spec<Fact> target_facts;
  // The slots of the spec's fields that kernels take as arguments. Variants and programs have 2 for
  // any count above 1.
  std::vector<size_t> run_time_counts;
  std::vector<Program> programs;
  std::vector<Candidate> candidates;
  std::map<std::string_view, Extent> extents;  // by array
  bool has_extents;                            // from version 2 on
};

struct Manifest {
  // Fails with ROCKE_ERROR_FORMAT, ROCKE_ERROR_VERSION or ROCKE_ERROR_ARCH.
  Manifest(std::string_view text, std::string_view wanted_arch);
  Manifest(const Manifest&) = delete;

  const Json json;  // the rest refers to its text
  std::string build_id, arch, processor, api;
  int64_t version, max_grid_threads;
  std::optional<File> pack;
  std::vector<StoredKernel> kernels;
  std::map<std::string, Family, std::less<>> families;
};

// Of a value, however its text is laid out.
std::string checksum_of(const Json& json);

// Without the features that drivers append, as in `name:sramecc+:xnack-`.
std::string base_arch(std::string_view arch);

}  // namespace rocke
