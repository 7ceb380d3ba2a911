// The job's folder of logs, and psd_run's own log.
#pragma once

#include <mutex>
#include <string>
#include <string_view>

#include "core/base/clock.h"
#include "launcher/os/descriptor.h"

namespace poseidon::launcher {

/// Makes OUT/poseidon_log_TIMESTAMP, with a number after that name if another job has just made it.
std::string make_new_log_folder(const std::string& out);

/// Opens a file in the folder to append to it, and makes the folder if this host lacks it.
Descriptor open_log(const std::string& folder, const std::string& name);
/// Throws unless `open_log` may write there. It changes nothing.
void check_log_folder(const std::string& folder);

/// Writes the text with the time and this process's id before each line.
void write_dated(const Descriptor& log, std::string_view text);

/// poseidon_run.log in the current folder. Jobs append to it.
class RunLog {
 public:
  RunLog();

  void note(std::string_view text) const { write_dated(file_, text); }
  /// On the terminal too.
  void say(std::string_view text) const;
  [[nodiscard]] std::string last_said() const;

 private:
  Descriptor file_;
  mutable std::mutex mutex_;
  mutable std::string last_said_;
};

/// Says when to tell the user what psd_run is waiting for: after a second if that has changed, or else each minute.
class Reminder {
 public:
  bool is_due(const std::string& text) {
    if (seconds_since(said_at_) < (text != said_ ? 1 : 60)) return false;
    said_ = text;
    said_at_ = Clock::now();
    return true;
  }

 private:
  std::string said_;
  Clock::time_point said_at_ = Clock::now();
};

}  // namespace poseidon::launcher
