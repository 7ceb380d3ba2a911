#include "launcher/rank/rank_ending.h"

#include <fmt/core.h>

#include <fstream>

#include "launcher/os/stop_signal.h"

namespace poseidon::launcher {

int RankEnding::signal() const {
  if (stop_signal() != 0) return stop_signal();
  if (page_.caught_signal != 0) return page_.caught_signal;
  const std::optional<Exit> exit = command_.exit();
  return exit && (exit->signal != 0 || page_.has_seen_stop) ? stop_signal_in(*exit) : 0;
}

void RankEnding::pass_signal(int signal) {
  if (std::exchange(has_passed_, true)) return;
  page_.signals_pass = true;
  const pid_t program = program_of(page_file_);
  if (stop_signal() == 0) {
    signal_children(signal, program);
  } else if (page_.is_owed_signal && program > 0) {
    kill(program, signal);  // Whoever signals a keeper has signalled all.
  }
}

void RankEnding::fail(const std::string& cause) {
  page_.tell_of_failure(cause);
  if (!failed_at_) failed_at_ = Clock::now();
}

bool RankEnding::tend() {
  const SessionState state = page_.state;
  if (!failed_at_ && state == SessionState::failed) failed_at_ = Clock::now();
  if (!failed_at_) return true;
  const double failed_s = seconds_since(*failed_at_);
  const bool cannot_notice = state == SessionState::none || state == SessionState::opening;
  // One that looks at `should_stop` comes back to Poseidon, or is saving.
  const bool needs_signal = !page_.has_seen_failure && !page_.heeds_stop;
  if (needs_signal && (cannot_notice || has_been_idle() || failed_s > notice_failure_s + grace_s_ / 2))
    pass_signal(SIGTERM);
  return failed_s < notice_failure_s + (state == SessionState::opening ? 0 : grace_s_);
}

bool RankEnding::has_been_idle() {
  std::ifstream counts(fmt::format("/proc/{}/io", program_of(page_file_)));
  std::string line;
  while (std::getline(counts, line) && !line.starts_with("wchar")) {
  }
  if (std::exchange(written_, line) != line) written_at_ = Clock::now();
  return seconds_since(std::max(written_at_, *failed_at_)) > notice_failure_s;
}

bool RankEnding::has_ended() {
  if (!command_.exit()) return false;
  if (!exited_at_) exited_at_ = Clock::now();
  if (program_of(page_file_) > 0) return !was_signalled() && seconds_since(*exited_at_) > signal_spread_s;
  return !was_signalled() || page_.program != 0 || !command_.has_group();
}

}  // namespace poseidon::launcher
