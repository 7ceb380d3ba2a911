// Keeps signals away from Poseidon's threads, and from code that a handler would disturb.
#pragma once

#include <pthread.h>

#include <csignal>
#include <functional>
#include <span>
#include <thread>

namespace poseidon {

/// While it lives, this thread takes none of these signals, or by default none at all. What it starts inherits that.
class SignalsBlocked {
 public:
  explicit SignalsBlocked(std::span<const int> signals = {}) {
    sigset_t blocked;
    sigemptyset(&blocked);
    if (signals.empty()) sigfillset(&blocked);
    for (const int signal : signals) sigaddset(&blocked, signal);
    pthread_sigmask(SIG_BLOCK, &blocked, &before_);
  }
  SignalsBlocked(const SignalsBlocked&) = delete;
  SignalsBlocked& operator=(const SignalsBlocked&) = delete;
  ~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_{};
};

/// Signals are the program's business, so the new thread blocks them all.
inline std::thread start_quiet_thread(const char* name, std::function<void()> body) {
  const SignalsBlocked blocked;
  std::thread thread(std::move(body));
  pthread_setname_np(thread.native_handle(), name);
  return thread;
}

}  // namespace poseidon
