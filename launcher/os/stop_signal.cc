#include "launcher/os/stop_signal.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/time.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <climits>
#include <csignal>

#include "core/base/clock.h"
#include "core/keeper/stop_signals.h"
#include "launcher/os/descriptor.h"

namespace poseidon::launcher {
namespace {

std::atomic<int> first_signal = 0;
std::atomic<bool> urgent = false;
std::atomic<Clock::time_point> tasks_signal_at;
Descriptor wake_up;

void note_signal(int signal) {
  int none = 0;
  if (first_signal.compare_exchange_strong(none, signal)) {
    eventfd_write(wake_up.get(), 1);
  } else if (signal == SIGINT && seconds_since(tasks_signal_at) > signal_spread_s) {
    urgent = true;
  }
}

}  // namespace

void catch_stop_signals() {
  wake_up = Descriptor(eventfd(0, EFD_CLOEXEC), "cannot wait for signals");
  struct sigaction action {};
  action.sa_handler = note_signal;
  sigfillset(&action.sa_mask);  // Of two that are pending, the later handler would otherwise run first.
  sigaction(SIGINT, &action, nullptr);
  sigaction(SIGTERM, &action, nullptr);
  sigaction(SIGUSR1, &action, nullptr);
  const bool under_nohup = std::signal(SIGHUP, SIG_IGN) == SIG_IGN;
  if (!under_nohup) sigaction(SIGHUP, &action, nullptr);
  action.sa_handler = [](int /*signal*/) {};
  sigaction(SIGALRM, &action, nullptr);
  static_cast<void>(std::signal(SIGPIPE, SIG_IGN));
  static_cast<void>(std::signal(SIGCHLD, SIG_DFL));  // If it is ignored, no exit status can be had.
}

void write_until_stopped(int descriptor, std::string_view text) {
  while (!text.empty()) {
    std::array<pollfd, 2> polled{{{descriptor, POLLOUT, 0}, {wake_up.get(), POLLIN, 0}}};
    if (poll(polled.data(), polled.size(), -1) < 0) continue;
    if (polled[0].revents == 0) return;
    // A terminal that has room for some of the text blocks until it has taken all, unless a signal cuts that short.
    const itimerval patience{{0, 200'000}, {0, 200'000}};
    const itimerval off{};
    setitimer(ITIMER_REAL, &patience, nullptr);
    const ssize_t written = write(descriptor, text.data(), std::min<std::size_t>(text.size(), PIPE_BUF));
    const bool may_retry = (errno == EINTR || errno == EAGAIN) && stop_signal() == 0;
    setitimer(ITIMER_REAL, &off, nullptr);
    if (written < 0 && !may_retry) return;
    text.remove_prefix(std::max<ssize_t>(written, 0));
  }
}

int stop_signal_in(const Exit& exit) {
  const int signal = exit.code() - 128;
  return std::ranges::count(stop_signals, signal) > 0 ? signal : 0;
}

std::string without_stop_signals() {
  Words names;
  for (const int signal : stop_signals) names.push_back(signal_name(signal));
  return "env --block-signal=" + join(names, ",") + ' ';
}

int stop_signal() { return first_signal; }
std::string stopped_by_signal() { return "stopped by " + signal_name(stop_signal()); }
void note_tasks_signal(int signal) {
  tasks_signal_at = Clock::now();
  note_signal(signal);
}
void urge_stop() { urgent = true; }
bool is_stop_urgent() { return urgent; }
int stop_descriptor() { return wake_up.get(); }

}  // namespace poseidon::launcher
