// Turns a signal, to psd_run or to a rank, into a request to the workers, and gives them time to save. If none looks
// for such requests, they get the signal.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "core/base/clock.h"
#include "launcher/os/logs.h"
#include "launcher/rank/events.h"
#include "launcher/supervise/outcome.h"

namespace poseidon::launcher {

class StopRequest {
 public:
  StopRequest(int grace_s, EventReceiver& events, const Outcome& outcome, const RunLog& log)
      : grace_s_(grace_s), events_(events), outcome_(outcome), log_(log) {}

  /// Call it often. Returns whether the job must now be ended by force.
  bool pursue();

  /// The signal, or 0.
  [[nodiscard]] int signal() const;
  /// Whether the job ends for that signal, and had neither finished nor failed before.
  [[nodiscard]] bool has_stopped_job() const;
  /// What went wrong while it stopped.
  [[nodiscard]] std::optional<Failure> failure() const;
  /// Says whether the job has saved, and at which step.
  [[nodiscard]] std::string last_line() const;

 private:
  int grace_s_;
  EventReceiver& events_;
  const Outcome& outcome_;
  const RunLog& log_;
  std::optional<Clock::time_point> asked_at_;
  bool had_failed_ = false;
  bool has_passed_signal_ = false;
  std::string why_forced_;
};

}  // namespace poseidon::launcher
