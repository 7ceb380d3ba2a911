// The options that a user gives to mpirun. They replace psd_run's defaults, since mpirun refuses an option twice.
#pragma once

#include <set>
#include <string>

#include "core/settings/config.h"
#include "launcher/os/text.h"

namespace poseidon::launcher {

struct MpirunOptions {
  /// To pass on as they are.
  Words words;
  /// The names of the options and the MCA parameters that the user has set, without dashes.
  std::set<std::string> given;
  /// The user's way to log in is taken out of `words`, so that psd_run logs in as mpirun does.
  Words ssh{"ssh"};
  Words ssh_options;
  /// So is what follows -x, which mpirun would send in clear.
  Words variables;
  /// The interfaces and subnets that the user's parameters include.
  Words networks;
};

/// Also reads the OMPI_MCA_* and PRTE_MCA_* variables. Throws for an option that would undo psd_run's work.
MpirunOptions read_mpirun_options(const Words& words, const Environment& environment);

}  // namespace poseidon::launcher
