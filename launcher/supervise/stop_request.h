// Turns a signal, to psd_run or to a rank, into a request to the workers, and gives them time to save. If none looks
// for such requests, they get the signal.
#pragma once

#include <fmt/core.h>

#include <optional>
#include <string>

#include "core/base/clock.h"
#include "launcher/os/logs.h"
#include "launcher/os/stop_signal.h"
#include "launcher/rank/events.h"
#include "launcher/supervise/outcome.h"

namespace poseidon::launcher {

class StopRequest {
 public:
  StopRequest(const JobSpec& job, EventReceiver& events, const Outcome& outcome, const RunLog& log)
      : job_(job), grace_s_(job.recovery.grace_s), events_(events), outcome_(outcome), log_(log) {}

  /// Call it often. Returns whether the job must now be ended by force.
  bool pursue() {
    constexpr double answer_s = 5;
    if (signal() == 0) return false;
    if (!asked_at_) {
      asked_at_ = Clock::now();
      had_failed_ = outcome_.failure() && outcome_.ranks_signal().number == 0;
      events_.order({{"order", "stop"}});
      if (!outcome_.workers_have_ended()) {
        log_.say(fmt::format("{}: the workers have {} s to stop and save. Ctrl-C now ends them at once",
                             signal_name(signal()), grace_s_));
      }
    }
    if (outcome_.workers_have_ended()) return false;
    const double waited_s = seconds_since(*asked_at_);
    const bool knows_all = waited_s > signal_spread_s && (outcome_.all_answered() || waited_s > answer_s);
    // One that is still starting must resume first, since the checkpoint may be on this host alone.
    const bool will_heed = job_.is_handed_over_on(stop_signal()) && job_.history.was_resumable;
    if (knows_all && !will_heed && !outcome_.heeds_stop() && !had_failed_ && !std::exchange(has_passed_signal_, true)) {
      events_.order({{"order", "signal"}, {"signal", signal() == SIGINT ? SIGINT : SIGTERM}});
    }
    if (is_stop_urgent()) {
      why_forced_ = "at once by a further Ctrl-C";
    } else if (waited_s >= grace_s_) {
      why_forced_ = fmt::format("the job had not ended {} s later; --grace gives it longer", grace_s_);
    }
    return !why_forced_.empty();
  }

  /// The signal, or 0.
  [[nodiscard]] int signal() const { return stop_signal() != 0 ? stop_signal() : outcome_.ranks_signal().number; }

  /// Whether the job ends for that signal, and had neither finished nor failed before.
  [[nodiscard]] bool has_stopped_job() const {
    if (signal() == 0 || had_failed_) return false;
    return outcome_.was_cut_short() || !why_forced_.empty() || outcome_.failure() || !outcome_.all_ended();
  }

  /// What went wrong while it stopped.
  [[nodiscard]] std::optional<Failure> failure() const {
    if (!why_forced_.empty()) return Failure{why_forced_, ""};
    // Workers that get a signal leave one by one, which the runtime takes for a failure.
    return outcome_.heeds_stop() ? outcome_.failure() : outcome_.crash_in_stop();
  }

  /// Says whether the job has saved, and at which step.
  [[nodiscard]] std::string last_line() const {
    std::string stopped = "stopped by " + signal_name(signal());
    if (stop_signal() == 0) stopped += " to " + outcome_.ranks_signal().rank;
    const std::int64_t step = outcome_.saved().step;
    const bool has_saved = outcome_.has_saved_in_stop();
    if (const std::optional<Failure> found = failure()) {
      const std::string saved = step == 0 ? "with no checkpoint saved"
                                : has_saved
                                    ? fmt::format("with step {} saved", step)
                                    : fmt::format("before it could save (the newest checkpoint is of step {})", step);
      return fmt::format("error: {} {}, and {}", stopped, saved, found->cause);
    }
    if (step == 0) return stopped + "; Poseidon saved no checkpoint, so only what the program saved by itself is kept";
    return fmt::format("{}, and saved{}; run it again to resume from step {}", stopped, has_saved ? "" : " nothing new",
                       step);
  }

 private:
  const JobSpec& job_;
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
