// Keeps signals away from Poseidon's threads, and from code that a handler would disturb.
#pragma once

#include <pthread.h>

#include <csignal>
#include <functional>
#include <thread>

namespace poseidon {

/// While it lives, this thread takes no signal.
class SignalsBlocked {
 public:
  SignalsBlocked() {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before_);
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
