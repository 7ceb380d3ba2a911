#include "core/keeper/stop_signals.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>

#include "core/keeper/status_page.h"

namespace poseidon {
namespace {

std::array<struct sigaction, NSIG> earlier_actions;

/// In the rank's program, or in one of its children.
bool is_request(const StatusPage& page, bool has_handler, pid_t sender) {
  const pid_t program = program_of(own_status_file());
  if (page.program == getpid()) return !page.signals_pass && (!has_handler || page.heeds_stop);
  const bool is_from_inside = sender == getpid() || sender == getppid() || sender == program;
  return !is_from_inside && (has_handler || !page.signals_pass);
}

void on_stop_signal(int signal, siginfo_t* info, void* context) {
  const int saved_errno = errno;
  StatusPage& page = own_status_page();
  const struct sigaction& earlier = earlier_actions.at(signal);
  const bool has_handler = earlier.sa_handler != SIG_DFL;
  if (is_request(page, has_handler, info->si_pid)) {
    page.stop_is_requested = true;
    page.caught_signal = signal;
    if (page.program == getpid()) page.is_owed_signal = true;
  } else if (!has_handler) {
    sigaction(signal, &earlier, nullptr);
    kill(getpid(), signal);
  } else if ((earlier.sa_flags & SA_SIGINFO) != 0) {
    earlier.sa_sigaction(signal, info, context);
  } else {
    earlier.sa_handler(signal);
  }
  errno = saved_errno;
}

struct sigaction action_of(int signal) {
  struct sigaction action {};
  sigaction(signal, nullptr, &action);
  return action;
}

/// Some of oneDNN's kernels point the stack at a buffer on the heap, below which a handler would write.
void give_handlers_a_stack() {
  constexpr std::size_t size_bytes = 1 << 18;
  static std::array<std::byte, size_bytes> memory;
  stack_t stack{};
  if (sigaltstack(nullptr, &stack) != 0 || (stack.ss_flags & SS_DISABLE) == 0) return;
  stack = {.ss_sp = memory.data(), .ss_flags = 0, .ss_size = memory.size()};
  sigaltstack(&stack, nullptr);
}

}  // namespace

void take_stop_signals() {
  if (!own_status_page().has_keeper) return;
  become_program();
  if (syscall(SYS_gettid) == getpid()) give_handlers_a_stack();  // The kernel prefers the main thread.
  for (const int signal : stop_signals) {
    if (action_of(signal).sa_handler == SIG_DFL) intercept_stop_signal(signal);
  }
}

void intercept_stop_signal(int signal) {
  struct sigaction action = action_of(signal);
  if (!own_status_page().has_keeper || action.sa_handler == SIG_IGN || action.sa_sigaction == on_stop_signal) return;
  earlier_actions.at(signal) = action;
  action.sa_flags |= SA_SIGINFO | SA_ONSTACK | (action.sa_handler == SIG_DFL ? SA_RESTART : 0);
  action.sa_sigaction = on_stop_signal;
  sigaction(signal, &action, nullptr);
}

}  // namespace poseidon
