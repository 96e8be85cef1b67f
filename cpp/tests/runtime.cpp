// Selection from the stored bundle, and the checks before a launch. It needs no HIP.

#include "rocke/runtime.h"

#include <string>
#include <thread>
#include <vector>

#include "check.h"

namespace {

rocke_problem* gemm(int64_t m, int64_t n, int64_t k) {
  rocke_problem* problem;
  OK(rocke_problem_create("gemm", &problem));
  OK(rocke_problem_set_int(problem, "M", m));
  OK(rocke_problem_set_int(problem, "N", n));
  OK(rocke_problem_set_int(problem, "K", k));
  return problem;
}

// The bundle has one kernel, with tiles of 64 x 64.
void many_threads_select_at_once(const rocke_bundle* bundle) {
  std::vector<std::jthread> threads;
  for (int thread = 0; thread < 4; ++thread) {
    threads.emplace_back([=] {
      for (int m = 1; m < 1500; ++m) {
        rocke_problem* problem = gemm(m, 129 + thread, 33);
        rocke_selection* selection;
        uint32_t grid[3], size;
        OK(rocke_bundle_select(bundle, problem, &selection));
        OK(rocke_selection_kernel(selection, 0, nullptr, grid, &size));
        CHECK(grid[0] == (m + 63u) / 64 * 3 && grid[1] == 1 && size == 256);
        rocke_selection_destroy(selection);
        rocke_problem_destroy(problem);
      }
    });
  }
}

void says_why_it_does_not_serve(const rocke_bundle* bundle) {
  rocke_problem* problem = gemm(8, 8, 8);
  const auto ask = [&] { return rocke_bundle_supports(bundle, problem); };
  OK(ask());
  OK(rocke_problem_set_text(problem, "dtype", " BF16"));
  FAILS(ask(), ROCKE_ERROR_UNSUPPORTED, "dtype is bf16, but the spec has fp16");
  OK(rocke_problem_set_text(problem, "dtype", "bf17"));
  FAILS(ask(), ROCKE_ERROR_ARGUMENT, "did you mean 'bf16'");
  OK(rocke_problem_set_float(problem, "dtype", 1));
  FAILS(ask(), ROCKE_ERROR_ARGUMENT, "rocke_problem_set_text");
  OK(rocke_problem_set_text(problem, "dtype", "fp16"));
  OK(rocke_problem_set_int(problem, "ldc", 7));
  FAILS(ask(), ROCKE_ERROR_ARGUMENT, "C overlaps itself");
  OK(rocke_problem_set_int(problem, "M", -1));
  FAILS(ask(), ROCKE_ERROR_ARGUMENT, "M is -1");
  OK(rocke_problem_set_int(problem, "lad", 8));
  FAILS(ask(), ROCKE_ERROR_ARGUMENT, "no field 'lad'");
  rocke_problem_destroy(problem);

  problem = gemm(int64_t{1} << 61, int64_t{1} << 61, 1);
  FAILS(ask(), ROCKE_ERROR_UNSUPPORTED, "no gemm kernel");
  rocke_problem_destroy(problem);
  OK(rocke_problem_create("gemm", &problem));
  FAILS(ask(), ROCKE_ERROR_ARGUMENT, "M has no default");
  rocke_problem_destroy(problem);
}

void checks_a_launch_after_the_bundle_is_closed(rocke_bundle* bundle) {
  rocke_problem* problem = gemm(4096, 4096, 4096);
  rocke_selection* selection;
  OK(rocke_bundle_select(bundle, problem, &selection));
  rocke_problem_destroy(problem);
  rocke_bundle_close(bundle);
  CHECK(!rocke_selection_is_exact(selection) && !rocke_selection_workspace_bytes(selection));
  CHECK(!strcmp(rocke_selection_candidate(selection), "general"));
  CHECK(strstr(rocke_selection_missing(selection), R"("K": 4096, "M": 4096, "N": 4096)"));

  alignas(16) static char data[32];
  const auto launch = [&](std::vector<rocke_array> arrays) {
    return rocke_selection_launch(selection, arrays.data(), arrays.size(), nullptr, 0, nullptr);
  };
  const rocke_array a{"a", data}, b{"b", data}, c{"c", data};
  FAILS(launch({a, b}), ROCKE_ERROR_ARGUMENT, "the array c is missing");
  FAILS(launch({a, b, c, a}), ROCKE_ERROR_ARGUMENT, "a is given twice");
  FAILS(launch({a, b, c, {"bias", data}}), ROCKE_ERROR_ARGUMENT, "no array 'bias'");
  FAILS(launch({a, b, {"c", data + 2}}), ROCKE_ERROR_ARGUMENT, "c is not aligned to 16");
  FAILS(launch({a, b, c}), ROCKE_ERROR_LAUNCH, "ROCKE_HIP_LIB names a library that does not load");
  rocke_selection_destroy(selection);
}

}  // namespace

int main(int, char** arguments) {
  const std::string folder = arguments[1] + std::string("/bundle-v1");
  setenv("ROCKE_HIP_LIB", "./no-such-library.so", 1);
  rocke_bundle* bundle;
  const auto open = [&](const char* arch, uint32_t flags) {
    return rocke_bundle_open(folder.c_str(), arch, flags, &bundle);
  };
  FAILS(open("gfx950", 0), ROCKE_ERROR_ARCH, "it is for gfx942, not for 'gfx950'");
  FAILS(open("", 0), ROCKE_ERROR_ARCH, "it is for gfx942");
  FAILS(open("gfx942", ROCKE_OPEN_EXACT_BUILD), ROCKE_ERROR_VERSION, rocke_build_id());
  OK(open("gfx942:sramecc+:xnack-", 0));
  CHECK(!strcmp(rocke_bundle_arch(bundle), "gfx942"));
  CHECK(strstr(rocke_bundle_warning(bundle), rocke_bundle_build_id(bundle)));
  CHECK(strstr(rocke_bundle_warning(bundle), "rebuild the bundle: it is of version 1"));
  many_threads_select_at_once(bundle);
  says_why_it_does_not_serve(bundle);
  checks_a_launch_after_the_bundle_is_closed(bundle);
}
