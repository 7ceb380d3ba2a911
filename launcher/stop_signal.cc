#include "launcher/stop_signal.h"

#include <poll.h>
#include <sys/eventfd.h>

#include <array>
#include <atomic>
#include <climits>
#include <csignal>

#include "launcher/descriptor.h"

namespace poseidon::launcher {
namespace {

std::atomic<int> first_signal = 0;
Descriptor event;

void note_signal(int signal) {
  int none = 0;
  if (first_signal.compare_exchange_strong(none, signal)) eventfd_write(event.get(), 1);
}

}  // namespace

void catch_stop_signals() {
  event = Descriptor(eventfd(0, EFD_CLOEXEC), "cannot wait for signals");
  struct sigaction action {};
  action.sa_handler = note_signal;
  sigaction(SIGINT, &action, nullptr);
  sigaction(SIGTERM, &action, nullptr);
  const bool under_nohup = std::signal(SIGHUP, SIG_IGN) == SIG_IGN;
  if (!under_nohup) sigaction(SIGHUP, &action, nullptr);
  static_cast<void>(std::signal(SIGPIPE, SIG_IGN));
  static_cast<void>(std::signal(SIGCHLD, SIG_DFL));  // If it is ignored, no exit status can be had.
}

void write_until_stopped(int descriptor, std::string_view text) {
  while (!text.empty()) {
    std::array<pollfd, 2> polled{{{descriptor, POLLOUT, 0}, {event.get(), POLLIN, 0}}};
    if (poll(polled.data(), polled.size(), -1) < 0) continue;
    const std::string_view part = text.substr(0, PIPE_BUF);
    if (polled[0].revents == 0 || !write_all(descriptor, part)) return;
    text.remove_prefix(part.size());
  }
}

int stop_signal() { return first_signal; }
int stop_descriptor() { return event.get(); }

}  // namespace poseidon::launcher
