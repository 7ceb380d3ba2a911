// How a keeper lets its rank end: which signals the command gets, and for how long the keeper waits.
#pragma once

#include <fmt/core.h>

#include <fstream>
#include <optional>
#include <string>

#include "core/base/clock.h"
#include "core/keeper/status_page.h"
#include "launcher/os/process.h"
#include "launcher/os/stop_signal.h"

namespace poseidon::launcher {

/// How long a program has to come upon its job's failure by itself, before it gets SIGTERM. One that writes
/// may be saving, and has that time from its last write, for up to half of the grace.
constexpr double notice_failure_s = 5;

/// The *program* is the process that has opened the session. The command may be a script that has started it, and that
/// a signal ends long before the program has saved.
class RankEnding {
 public:
  RankEnding(Child& command, StatusPage& page, int page_file, double grace_s)
      : command_(command), page_(page), page_file_(page_file), grace_s_(grace_s) {}

  /// The stop signal that has come to one of the rank's processes, or 0.
  [[nodiscard]] int signal() const {
    if (stop_signal() != 0) return stop_signal();
    if (page_.caught_signal != 0) return page_.caught_signal;
    const std::optional<Exit> exit = command_.exit();
    return exit && (exit->signal != 0 || page_.has_seen_stop) ? stop_signal_in(*exit) : 0;
  }

  [[nodiscard]] bool was_signalled() const { return has_passed_ || signal() != 0; }

  /// For a program that does not look at `should_stop`. It gets one signal, since a second could cut its handler short.
  void pass_signal(int signal) {
    if (std::exchange(has_passed_, true)) return;
    page_.signals_pass = true;
    const pid_t program = program_of(page_file_);
    if (stop_signal() == 0) {
      signal_children(signal, program);
    } else if (page_.is_owed_signal && program > 0) {
      kill(program, signal);  // Whoever signals a keeper has signalled all.
    }
  }

  /// The job has failed elsewhere.
  void fail(const std::string& cause) {
    page_.tell_of_failure(cause);
    if (!failed_at_) failed_at_ = Clock::now();
  }

  /// Call it often. After a failure, it signals a program that has not noticed. Returns false once the grace is over.
  bool tend() {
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

  [[nodiscard]] bool has_ended() {
    if (!command_.exit()) return false;
    if (!exited_at_) exited_at_ = Clock::now();
    if (program_of(page_file_) > 0) return !was_signalled() && seconds_since(*exited_at_) > signal_spread_s;
    return !was_signalled() || page_.program != 0 || !command_.has_group();
  }

 private:
  [[nodiscard]] bool has_been_idle() {
    std::ifstream counts(fmt::format("/proc/{}/io", program_of(page_file_)));
    std::string line;
    while (std::getline(counts, line) && !line.starts_with("wchar")) {
    }
    if (std::exchange(written_, line) != line) written_at_ = Clock::now();
    return seconds_since(std::max(written_at_, *failed_at_)) > notice_failure_s;
  }

  Child& command_;
  StatusPage& page_;
  int page_file_;
  double grace_s_;
  bool has_passed_ = false;
  std::optional<Clock::time_point> failed_at_;
  std::optional<Clock::time_point> exited_at_;
  std::string written_;  ///< The kernel's count of the program's bytes.
  Clock::time_point written_at_;
};

}  // namespace poseidon::launcher
