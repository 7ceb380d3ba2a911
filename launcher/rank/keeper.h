// A rank's *keeper* runs the rank's command, keeps its log, tells psd_run how it is doing, and at last ends all that it
// has started. Slurm's slurmstepd does as much for a task.
#pragma once

#include "launcher/job/cluster.h"

namespace poseidon::launcher {

/// What a keeper knows before it has reached psd_run.
struct KeeperArguments {
  int rank = 0;
  Endpoint launcher;
  double timeout_s = 0;
  double grace_s = 0;
};

/// Runs the command to its end, or until `stop` is readable or psd_run dismisses the keeper. Returns the status for
/// mpirun: 0 only if the job can go on without this rank. Any other makes mpirun kill all ranks, so it waits for the
/// dismissal.
int keep_rank(const KeeperArguments& arguments, int stop);

}  // namespace poseidon::launcher
