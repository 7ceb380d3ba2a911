// `psd_run @rank LAUNCHER TIMEOUT GRACE`: what mpirun starts for every rank.
//
// mpirun ends a rank by killing its process group, which misses what has left the group, and leaves nobody to look for
// it. So this process is only a *front*. It forks a *keeper* in a session of its own, which runs the command, adopts
// all its orphans, and ends them when the front goes. If the keeper is killed, the front does that in its place.
// Stop signals do nothing to the front, and are requests to the keeper.
#pragma once

#include "launcher/os/text.h"

namespace poseidon::launcher {

int run_rank(const Words& words);

}  // namespace poseidon::launcher
