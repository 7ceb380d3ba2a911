// Translates a job for mpirun. Nothing here touches a file, a process or the network.
#pragma once

#include "launcher/job/job_spec.h"

namespace poseidon::launcher {

struct MpirunCommand {
  std::string hostfile;
  /// To add to mpirun's environment.
  Environment variables;
  /// All users of a host can read it, and mpirun sends it in clear. So it has neither the command nor a variable.
  Words argv;
};

MpirunCommand mpirun_command(const JobSpec& job);

/// The variable that says where Open MPI may listen, or none if the user's own parameters leave that open.
Environment listening_variables(const JobSpec& job);

}  // namespace poseidon::launcher
