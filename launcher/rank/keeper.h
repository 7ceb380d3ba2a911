#pragma once

#include "launcher/os/json_line.h"

namespace poseidon::launcher {

/// Runs one rank's command to its end, or until `stop` is readable or psd_run dismisses the keeper, and then
/// ends all that the command started. Meanwhile it keeps the log, and tells psd_run and the master how the rank is
/// doing. Returns the status for mpirun: 0 only if the job can go on without this rank. Any other makes mpirun kill all
/// ranks, so it waits for the dismissal.
int keep_rank(const Fields& order, int rank, int stop);

}  // namespace poseidon::launcher
