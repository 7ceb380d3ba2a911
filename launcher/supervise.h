#pragma once

#include "launcher/events.h"
#include "launcher/job.h"
#include "launcher/logs.h"
#include "launcher/master_process.h"

namespace poseidon::launcher {

/// Runs mpirun, passes on the chief's output, sees to it that everything ends, and says why it did.
/// Returns psd_run's exit status.
int supervise(const Job& job, Environment environment, MasterProcess& master, EventReceiver& events, const RunLog& log);

}  // namespace poseidon::launcher
