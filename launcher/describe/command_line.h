// psd_run's flags, and the job that they describe.
#pragma once

#include <poseidon/settings.h>

#include <optional>
#include <string>

#include "launcher/describe/sources.h"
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
  bool replaces_ddp = false;
  Shown shown = Shown::chief;
  std::string hostfile;
  TaskFlags task;
  bool dry_run = false;
  std::string status_format;  ///< Empty without --status.
  Words added_hosts;
  Words dropped_hosts;
  /// What came after "--". The quoted form is the setting "command".
  Words command;
};

/// Takes the arguments after the program's name. Throws Error.
CommandLine parse_command_line(Words arguments);

/// The job that the user asks for, as far as this host knows it. It starts nothing, and writes nothing.
JobSpec describe_job(const CommandLine& line, const Environment& environment);

}  // namespace poseidon::launcher
