#include "rocke/runtime.h"

#include <algorithm>

#include "api/boundary.hpp"
#include "bundle/bundle.hpp"

using rocke::fail;
using rocke::given;
using rocke::guarded;
using rocke::result_at;

struct rocke_bundle {
  std::shared_ptr<const rocke::Bundle> bundle;
};

struct rocke_problem {
  std::string family;
  rocke::Fields fields;
};

struct rocke_selection {
  std::shared_ptr<const rocke::Bundle> bundle;
  std::shared_ptr<const rocke::Selection> chosen;
};

namespace {

void set(rocke_problem* problem, const char* name, rocke::Field value) {
  given(problem, "problem")->fields.insert_or_assign(given(name, "name"), std::move(value));
}

std::shared_ptr<const rocke::Selection> choose(const rocke_bundle* bundle,
                                               const rocke_problem* problem) {
  given(problem, "problem");
  return given(bundle, "bundle")->bundle->select(problem->family, problem->fields);
}

}  // namespace

rocke_status rocke_bundle_open(const char* folder, const char* arch, uint32_t flags,
                               rocke_bundle** bundle) {
  return guarded([&] {
    rocke_bundle*& result = result_at(bundle, "bundle");
    given(folder, "folder");
    rocke::require_flags(flags, ROCKE_OPEN_EXACT_BUILD | ROCKE_OPEN_COMPILE);
    const std::string name = arch ? arch : rocke::hip::arch_of(rocke::hip::current_device());
    try {
      result = new rocke_bundle{std::make_shared<const rocke::Bundle>(folder, name, flags)};
    } catch (const rocke::Error& error) {
      const rocke_status status =
          error.status == ROCKE_ERROR_IR ? ROCKE_ERROR_FORMAT : error.status;
      fail(status, "cannot open the bundle ", folder, ": ", error.message);
    }
  });
}

void rocke_bundle_close(rocke_bundle* bundle) { delete bundle; }

const char* rocke_bundle_arch(const rocke_bundle* bundle) {
  return bundle ? bundle->bundle->manifest.arch.c_str() : "";
}

const char* rocke_bundle_build_id(const rocke_bundle* bundle) {
  return bundle ? bundle->bundle->manifest.build_id.c_str() : "";
}

const char* rocke_bundle_warning(const rocke_bundle* bundle) {
  return bundle ? bundle->bundle->warning.c_str() : "";
}

rocke_status rocke_problem_create(const char* family, rocke_problem** problem) {
  return guarded([&] {
    rocke_problem*& result = result_at(problem, "problem");
    result = new rocke_problem{given(family, "family"), {}};
  });
}

void rocke_problem_destroy(rocke_problem* problem) { delete problem; }

rocke_status rocke_problem_set_int(rocke_problem* problem, const char* name, int64_t value) {
  return guarded([&] { set(problem, name, value); });
}

rocke_status rocke_problem_set_float(rocke_problem* problem, const char* name, double value) {
  return guarded([&] { set(problem, name, value); });
}

rocke_status rocke_problem_set_text(rocke_problem* problem, const char* name, const char* value) {
  return guarded([&] { set(problem, name, std::string(given(value, "value"))); });
}

rocke_status rocke_bundle_supports(const rocke_bundle* bundle, const rocke_problem* problem) {
  return guarded([&] { choose(bundle, problem); });
}

rocke_status rocke_bundle_select(const rocke_bundle* bundle, const rocke_problem* problem,
                                 rocke_selection** selection) {
  return guarded([&] {
    rocke_selection*& result = result_at(selection, "selection");
    auto chosen = choose(bundle, problem);
    result = new rocke_selection{bundle->bundle, std::move(chosen)};
  });
}

void rocke_selection_destroy(rocke_selection* selection) { delete selection; }

const char* rocke_selection_kernel_id(const rocke_selection* selection) {
  return selection ? selection->chosen->program->id.c_str() : "";
}

const char* rocke_selection_candidate(const rocke_selection* selection) {
  return selection ? selection->chosen->candidate->name.c_str() : "";
}

int rocke_selection_is_exact(const rocke_selection* selection) {
  return selection && selection->chosen->is_exact;
}

const char* rocke_selection_missing(const rocke_selection* selection) {
  return selection ? selection->chosen->missing.c_str() : "";
}

size_t rocke_selection_workspace_bytes(const rocke_selection* selection) {
  return selection ? selection->chosen->workspace_bytes : 0;
}

size_t rocke_selection_kernel_count(const rocke_selection* selection) {
  return selection ? selection->chosen->steps.size() : 0;
}

rocke_status rocke_selection_kernel(const rocke_selection* selection, size_t index,
                                    const char** name, uint32_t grid[3], uint32_t* threads) {
  return guarded([&] {
    const auto& steps = given(selection, "selection")->chosen->steps;
    if (index >= steps.size()) {
      fail(ROCKE_ERROR_ARGUMENT, "index is ", index, ", but there are ", steps.size(), " kernels");
    }
    const rocke::StoredKernel& kernel = selection->bundle->manifest.kernels[steps[index].kernel];
    if (name) *name = kernel.name.c_str();
    if (grid) std::ranges::copy(steps[index].grid, grid);
    if (threads) *threads = kernel.threads;
  });
}

rocke_status rocke_selection_prepare(const rocke_selection* selection) {
  return guarded([&] { given(selection, "selection")->bundle->prepare(*selection->chosen); });
}

rocke_status rocke_selection_launch(const rocke_selection* selection, const rocke_array* arrays,
                                    size_t count, void* workspace, size_t workspace_bytes,
                                    void* stream) {
  return guarded([&] {
    const rocke::Bundle& bundle = *given(selection, "selection")->bundle;
    bundle.launch(*selection->chosen, given(arrays, count, "arrays"), workspace, workspace_bytes,
                  stream);
  });
}

rocke_status rocke_hip_function(const char* name, void** function) {
  return guarded([&] {
    void*& result = result_at(function, "function");
    result = rocke::hip::function(given(name, "name"));
  });
}
