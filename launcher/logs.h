// The job's folder of logs, and psd_run's own log.
#pragma once

#include <string>
#include <string_view>

#include "launcher/descriptor.h"

namespace poseidon::launcher {

/// OUT/poseidon_log_TIMESTAMP, as it would be called now.
std::string log_folder_name(const std::string& out);
/// Makes that folder, with a number after its name if another job has just made it.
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

 private:
  Descriptor file_;
};

}  // namespace poseidon::launcher
