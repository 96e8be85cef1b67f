// Puts a handler of SIGINT in front of the host's, for the length of a launch.
#include "runtime/interrupt.h"

#include <pthread.h>
#include <signal.h>

namespace emu {
namespace {

std::atomic<u64> interruptible_thread = 0;
std::atomic<bool> interrupted = false;
const std::atomic<bool> kNever = false;
struct sigaction hosts_action;

void on_interrupt(int number, siginfo_t* info, void* context) {
  interrupted = true;
  if (hosts_action.sa_flags & SA_SIGINFO) return hosts_action.sa_sigaction(number, info, context);
  hosts_action.sa_handler(number);
}

}  // namespace

void set_interruptible_thread(u64 thread) { interruptible_thread = thread; }

InterruptWatch::InterruptWatch() {
  if (bit_cast<u64>(pthread_self()) != interruptible_thread) return;
  sigaction(SIGINT, nullptr, &hosts_action);
  if (hosts_action.sa_handler == SIG_DFL || hosts_action.sa_handler == SIG_IGN) return;
  interrupted = false;
  struct sigaction action = hosts_action;
  action.sa_flags |= SA_SIGINFO;
  action.sa_sigaction = on_interrupt;
  watching_ = sigaction(SIGINT, &action, nullptr) == 0;
}

InterruptWatch::~InterruptWatch() {
  if (watching_) sigaction(SIGINT, &hosts_action, nullptr);
}

const std::atomic<bool>& InterruptWatch::flag() const { return watching_ ? interrupted : kNever; }

}  // namespace emu
