#include "support/fork.hpp"

#include <pthread.h>

#include <memory>

namespace rocke {
namespace {

std::shared_mutex gate;

// The child's thread has a new id, so it does not own the lock, and makes another.
[[maybe_unused]] const int kHandlers =
    pthread_atfork([] { gate.lock(); }, [] { gate.unlock(); }, [] { std::construct_at(&gate); });

}  // namespace

std::shared_lock<std::shared_mutex> no_fork() { return std::shared_lock(gate); }

}  // namespace rocke
