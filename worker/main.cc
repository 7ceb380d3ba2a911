#include <poseidon/poseidon.h>

#include <atomic>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <thread>

#include "worker/options.h"
#include "worker/train.h"

namespace {

std::atomic<int> caught_signal = 0;

/// A thread of its own takes the signals, and all others block them. oneDNN's GEMM points the stack at a buffer on the
/// heap, below which a handler would write. Without checkpoints, the signals keep their effect.
void take_signals(bool saves) {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int signal : {SIGHUP, SIGINT, SIGTERM, SIGUSR1}) sigaddset(&signals, signal);
  sigset_t before;
  pthread_sigmask(SIG_BLOCK, &signals, &before);
  sigdelset(&signals, SIGHUP);
  if (!saves) sigemptyset(&signals);
  std::thread([signals, before]() mutable {
    sigorset(&before, &before, &signals);
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    for (int signal = 0; sigwait(&signals, &signal) == 0; poseidon::request_stop()) {
      if (caught_signal.exchange(signal) != 0 && signal == SIGINT) std::_Exit(128 + SIGINT);
    }
  }).detach();
}

}  // namespace

int main(int argc, char** argv) {
  const worker::CommandLine line = worker::parse_command_line(argc, argv);
  take_signals(/*saves=*/!line.options.checkpoint_dir.empty());
  bool is_done = true;
  const int status = poseidon::run(line.settings, poseidon::DefaultServers::half, [&](poseidon::Session& session) {
    if (!line.error.empty()) throw std::runtime_error(line.error);
    if (line.answer.empty()) {
      is_done = worker::train(session, line.options);
    } else if (session.is_chief()) {
      std::fputs(line.answer.c_str(), stdout);
    }
  });
  return status == 0 && !is_done && caught_signal != 0 ? 128 + caught_signal : status;
}
