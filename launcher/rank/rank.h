// `psd_run @rank LAUNCHER TIMEOUT GRACE`: what mpirun starts for every rank.
//
// mpirun ends a rank by killing its process group, which misses what has left the group, and leaves nobody to look for
// it. So this process is only a *front*. It forks a *keeper* in a session of its own, which runs the command, adopts
// all its orphans, and ends them when the front goes. If the keeper is killed, the front does that in its place.
// Stop signals do nothing to the front, and are requests to the keeper.
#pragma once

#include "launcher/job/cluster.h"
#include "launcher/os/text.h"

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

int run_rank(const Words& words);

}  // namespace poseidon::launcher
