// How a keeper lets its rank end: which signals the command gets, and for how long the keeper waits.
#pragma once

#include <optional>
#include <string>

#include "core/base/clock.h"
#include "core/keeper/status_page.h"
#include "launcher/os/process.h"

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
  [[nodiscard]] int signal() const;
  [[nodiscard]] bool was_signalled() const { return has_passed_ || signal() != 0; }

  /// For a program that does not look at `should_stop`. It gets one signal, since a second could cut its handler short.
  void pass_signal(int signal);
  /// The job has failed elsewhere.
  void fail(const std::string& cause);

  /// Call it often. After a failure, it signals a program that has not noticed. Returns false once the grace is over.
  bool tend();
  [[nodiscard]] bool has_ended();

 private:
  [[nodiscard]] bool has_been_idle();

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
