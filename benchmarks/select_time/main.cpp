// select_time BUNDLE ARCH FAMILY SIZE [NAME VALUE]...
//
// Prints the seconds of a selection: for one problem again and again, and then with the field SIZE
// new each time. Each includes setting every field.

#include <rocke/runtime.h>

#include <cctype>
#include <chrono>
#include <cstdio>
#include <cstdlib>

namespace {

void check(rocke_status status) {
  if (status == ROCKE_OK) return;
  std::puts(rocke_last_error());
  std::exit(1);
}

}  // namespace

int main(int count, char** words) {
  constexpr int kRepeats = 20000;
  rocke_bundle* bundle;
  rocke_problem* problem;
  check(rocke_bundle_open(words[1], words[2], 0, &bundle));
  check(rocke_problem_create(words[3], &problem));
  for (int step = 0; step < 2; ++step) {
    const auto start = std::chrono::steady_clock::now();
    for (int repeat = 0; repeat < kRepeats; ++repeat) {
      for (int at = 5; at + 1 < count; at += 2) {
        const char *name = words[at], *value = words[at + 1];
        check(std::isdigit(*value) ? rocke_problem_set_int(problem, name, std::atoll(value))
                                   : rocke_problem_set_text(problem, name, value));
      }
      check(rocke_problem_set_int(problem, words[4], 4096 + 8 * step * repeat));
      rocke_selection* selection;
      check(rocke_bundle_select(bundle, problem, &selection));
      rocke_selection_destroy(selection);
    }
    const std::chrono::duration<double> spent = std::chrono::steady_clock::now() - start;
    std::printf("%g\n", spent.count() / kRepeats);
  }
  rocke_problem_destroy(problem);
  rocke_bundle_close(bundle);
}
