// Where the C interface meets the engine: the handles of the IR, and exceptions as statuses.

#pragma once

#include <atomic>
#include <new>

#include "ir/passes.hpp"
#include "rocke/ir.h"

struct rocke_target {
  rocke::Target target;
  uint64_t serial;  // unlike its address, never used again
};

struct rocke_kernel {
  rocke::Kernel kernel;
  mutable std::atomic<uint64_t> verified_for = 0;  // a target's serial
};

namespace rocke {

// Inside a catch block: keeps the message for rocke_last_error, and gives the status.
rocke_status record_failure() noexcept;

template <typename Body>
rocke_status guarded(Body body) noexcept {
  try {
    body();
    return ROCKE_OK;
  } catch (...) {
    return record_failure();
  }
}

template <typename Item>
Item* given(Item* pointer, const char* name) {
  if (!pointer) fail(ROCKE_ERROR_ARGUMENT, name, " is NULL");
  return pointer;
}

template <typename Item>
std::span<const Item> given(const Item* items, size_t count, const char* name) {
  return {count ? given(items, name) : items, count};
}

// Where a function puts its result. That is NULL until the function succeeds.
template <typename Item>
Item*& result_at(Item** pointer, const char* name) {
  return *given(pointer, name) = nullptr;
}

void require_flags(uint32_t flags, uint32_t known);
// For the caller to release with rocke_free.
char* handed_over(std::string_view text);

}  // namespace rocke
