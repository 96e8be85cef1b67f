// Finds and loads one of ROCm's libraries, in the order that the Python side does.

#pragma once

#include <string>

#include "support/error.hpp"

namespace rocke {

// It stays loaded. Its failures have the `status`.
class Library {
 public:
  // A library that `variable` names must load: nothing is tried in its place.
  Library(std::string_view stem, const char* variable, rocke_status status);

  void* symbol(const char* name) const;

  // Calls a function that gives an int.
  template <typename... Arguments>
  static int invoke(void* function, Arguments... arguments) {
    return reinterpret_cast<int (*)(Arguments...)>(function)(arguments...);
  }

  std::string path;

 private:
  void* handle_ = nullptr;
  rocke_status status_;
};

}  // namespace rocke
