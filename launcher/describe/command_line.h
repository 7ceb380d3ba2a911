// psd_run's flags.
#pragma once

#include <poseidon/settings.h>

#include <optional>
#include <string>

#include "launcher/describe/task_sources.h"
#include "launcher/job/job_spec.h"

namespace poseidon::launcher {

struct CommandLine {
  /// If this is set, it is all that psd_run has to print: the help, or the version.
  std::string answer;
  Settings settings;
  std::optional<int> local_workers;
  std::string out = ".";
  Words variables;
  Words mpirun_args;
  Recovery recovery;
  std::string hostfile;
  TaskFlags task;
  bool dry_run = false;
  std::string status_format;  ///< Empty without --status.
  /// What came after "--". The quoted form is the setting "command".
  Words command;
};

/// Takes the arguments after the program's name. Throws Error.
CommandLine parse_command_line(Words arguments);

}  // namespace poseidon::launcher
