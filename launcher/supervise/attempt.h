// One run of mpirun. It passes on the chief's output, sees to it that everything ends, and says why it did.
//
// For a resize, the next attempt starts while this one trains, and is *held* (see launcher/rank/hold.h). This one then
// *pauses*: its workers save and end, as for a stop.
#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "launcher/job/job_spec.h"
#include "launcher/os/job_folder.h"
#include "launcher/os/logs.h"
#include "launcher/rank/events.h"
#include "launcher/supervise/outcome.h"
#include "launcher/supervise/standard_input.h"
#include "launcher/supervise/status_server.h"
#include "launcher/supervise/stop_request.h"
#include "launcher/supervise/terminal.h"

namespace poseidon::launcher {

struct Ending {
  int status = 0;  ///< psd_run's own.
  bool is_pause = false;
};

class Attempt {
 public:
  /// The environment is mpirun's, with the keepers' key.
  Attempt(JobSpec job, const Environment& environment, const JobFolder& folder, StatusServer& master,
          const RunLog& log);

  [[nodiscard]] const JobSpec& job() const { return job_; }
  [[nodiscard]] const Outcome& outcome() const { return outcome_; }
  /// Since its start, or its release.
  [[nodiscard]] double age_s() const { return seconds_since(released_at_); }

  /// One of these is readable when `tend` has work to do. Call that a few times a second anyway.
  void add_descriptors(std::vector<int>& descriptors) const;
  void tend();
  /// Whether it is neither failing, nor being ended.
  [[nodiscard]] bool is_sound() const;
  [[nodiscard]] std::optional<Failure> failure() const { return own_failure_ ? own_failure_ : outcome_.failure(); }
  [[nodiscard]] bool is_over();
  /// Once it is over.
  Ending finish();

  /// The master gets its reports from now on.
  void show();
  void release(const LastSaved& saved);
  [[nodiscard]] bool is_released() const { return !is_held_; }
  /// Ends one that is held.
  void abandon();

  void name_heir(int worker);
  void ask_to_pause(bool can_wait);
  [[nodiscard]] bool is_pausing() const { return is_pausing_; }
  /// Whether every command has ended as asked. mpirun may still be running.
  [[nodiscard]] bool has_paused() const;

 private:
  Child start_mpirun(Environment environment, const JobFolder& folder);
  /// Returns whether there was anything.
  bool relay();
  void note(const Json& event);
  void hear_mpirun(const std::string& line);
  void note_failed_login(const std::string& host);
  [[nodiscard]] int culprit() const;
  double patience_s();
  void steer();
  void end_now();
  [[nodiscard]] std::string mpirun_said() const;
  Ending report(const std::optional<Exit>& exit);

  JobSpec job_;
  StatusServer& master_;
  const RunLog& log_;
  EventReceiver events_;
  Outcome outcome_{job_};
  StopRequest stop_{job_, events_, outcome_, log_};
  Terminal terminal_{job_};
  StandardInput input_;
  int reader_ = 0;  ///< The chief's rank.
  Child mpirun_;
  Clock::time_point start_ = Clock::now();
  Clock::time_point released_at_ = start_;
  // In seconds from the start.
  double start_by_s_;
  double end_at_s_;
  double kill_at_s_;
  bool is_held_ = job_.is_held;
  bool is_shown_ = false;
  bool is_pausing_ = false;
  bool pause_can_wait_ = false;
  int heir_ = -1;
  bool news_ = false;
  bool has_told_of_failure_ = false;
  std::optional<Failure> own_failure_;  ///< Why psd_run ended a job in which no rank had failed.
  std::deque<std::string> mpirun_lines_;
};

}  // namespace poseidon::launcher
