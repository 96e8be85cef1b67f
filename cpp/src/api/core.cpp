#include "api/boundary.hpp"

namespace rocke {
namespace {

thread_local std::string last_error;

// A C string cannot hold a zero.
void keep(std::string_view message) {
  last_error = join(split(message, '\0'), [](std::string_view part) { return part; }, "\\x00");
}

}  // namespace

rocke_status record_failure() noexcept {
  try {
    try {
      throw;
    } catch (const Error& error) {
      keep(error.message);
      return error.status;
    } catch (const std::bad_alloc&) {
      throw;
    } catch (const std::exception& error) {
      keep(error.what());
      return ROCKE_ERROR_INTERNAL;
    }
  } catch (...) {
    last_error = "out of memory";  // short enough to need none
    return ROCKE_ERROR_MEMORY;
  }
}

void require_flags(uint32_t flags, uint32_t known) {
  if (flags & ~known)
    fail(ROCKE_ERROR_ARGUMENT, "unknown flags 0x", hexadecimal(flags & ~known, 1));
}

char* handed_over(std::string_view text) {
  char* copy = new char[text.size() + 1];
  copy[text.copy(copy, text.size())] = '\0';
  return copy;
}

}  // namespace rocke

const char* rocke_last_error() { return rocke::last_error.c_str(); }

void rocke_free(char* text) { delete[] text; }
