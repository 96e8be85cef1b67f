// A forked child inherits every lock, but only the thread that forked. So a fork waits for them.

#pragma once

#include <mutex>
#include <shared_mutex>

namespace rocke {

// No thread forks while this is held. Take it before a lock, and call no driver under it: a
// driver's own fork handler may already hold what that call needs.
[[nodiscard]] std::shared_lock<std::shared_mutex> no_fork();

}  // namespace rocke
