// The one exception of the engine. The C interface turns it into a status and a message.

#pragma once

#include <exception>
#include <string>
#include <utility>

#include "rocke/core.h"
#include "support/text.hpp"

namespace rocke {

struct Error : std::exception {
  Error(rocke_status status, std::string message) : status(status), message(std::move(message)) {}
  const char* what() const noexcept override { return message.c_str(); }

  rocke_status status;
  std::string message;
};

template <typename... Parts>
[[noreturn]] void fail(rocke_status status, const Parts&... parts) {
  throw Error(status, cat(parts...));
}

}  // namespace rocke
