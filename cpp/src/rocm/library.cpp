#include "rocm/library.hpp"

#include <dlfcn.h>
#include <link.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>

namespace rocke {
namespace {

namespace fs = std::filesystem;

std::string variable_named(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

std::vector<unsigned long> version_of(const fs::path& path) {
  std::error_code error;
  const std::string name = fs::weakly_canonical(path, error).filename();
  std::vector<unsigned long> numbers;
  for (size_t at = 0; at < name.size(); ++at) {
    if (is_digit(name[at]) && !(at && is_digit(name[at - 1]))) {
      numbers.push_back(std::strtoul(&name[at], nullptr, 10));
    }
  }
  return numbers;
}

std::vector<fs::path> newest_first(const std::vector<fs::path>& folders, std::string_view prefix) {
  std::vector<fs::path> paths;
  for (const fs::path& folder : folders) {
    std::error_code error;
    for (fs::directory_iterator entry(folder, error), end; entry != end; entry.increment(error)) {
      if (entry->path().filename().string().starts_with(prefix)) paths.push_back(entry->path());
    }
  }
  std::ranges::sort(paths, std::greater(), [](auto& p) { return std::pair(version_of(p), p); });
  return paths;
}

std::vector<std::string> candidates(const std::string& file) {
  // Two HIP runtimes in one process do not know each other's memory, so the host's comes first.
  std::vector<std::string> found;
  const auto note = [](dl_phdr_info* object, size_t, void* names) noexcept {
    static_cast<std::vector<std::string>*>(names)->emplace_back(object->dlpi_name);
    return 0;
  };
  dl_iterate_phdr(note, &found);
  std::erase_if(found, [&](const fs::path& p) { return !p.filename().string().starts_with(file); });

  const auto look_in = [&](const std::vector<fs::path>& roots) {
    for (const fs::path& root : roots) {
      for (const fs::path& path : newest_first({root / "lib"}, file)) found.push_back(path);
    }
  };
  for (const char* name : {"ROCM_PATH", "ROCM_HOME"}) {
    if (const fs::path root = variable_named(name); !root.empty()) {
      look_in(newest_first({root}, "core-"));
      look_in({root});
    }
  }
  const std::vector<fs::path> installs = newest_first({"/opt"}, "rocm");
  look_in(newest_first(installs, "core-"));
  look_in(installs);
  // The unversioned name comes with the development package only.
  found.push_back(file);
  for (int major = 9; major > 1; --major) found.push_back(cat(file, ".", major));
  return found;
}

}  // namespace

Library::Library(std::string_view stem, const char* variable, rocke_status status)
    : status_(status) {
  const std::string file = cat("lib", stem, ".so"), chosen = variable_named(variable);
  std::string failures;
  for (const std::string& candidate : chosen.empty() ? candidates(file) : std::vector{chosen}) {
    if ((handle_ = dlopen(candidate.c_str(), RTLD_NOW | RTLD_LOCAL))) {
      path = candidate;
      return;
    }
    const std::string why = dlerror();
    if (!chosen.empty()) fail(status, variable, " names a library that does not load: ", why);
    if (candidate.find('/') != candidate.npos) write(failures, "; ", why);
  }
  fail(status, "no ", file, " (set ", variable, " or ROCM_PATH)", failures);
}

void* Library::symbol(const char* name) const {
  if (void* address = dlsym(handle_, name)) return address;
  fail(status_, path, " has no function ", quote(name, 100));
}

}  // namespace rocke
