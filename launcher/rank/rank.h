#pragma once

#include "launcher/os/json_line.h"

namespace poseidon::launcher {

/// `psd_run @rank`: what mpirun starts for every rank. The order is the `layout`, each `subnet`, and
/// the address of the `launcher` with the `timeout` for reaching it, the `grace`, and the step that was `saved` on
/// another host.
///
/// mpirun ends a rank by killing its process group, which misses what has left the group, and leaves nobody to look for
/// it. So this process is only a *front*. It forks a *keeper* in a session of its own, which runs the command, adopts
/// all its orphans, and ends them when the front goes. If the keeper is killed, the front does that in its place.
/// Stop signals do nothing to the front, and are requests to the keeper.
int run_rank(const Fields& order);

}  // namespace poseidon::launcher
