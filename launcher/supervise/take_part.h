// The life of a task that has started separately: it leads the job or follows its chief, and may do both in turn.
#pragma once

#include "launcher/job/job_spec.h"
#include "launcher/os/logs.h"

namespace poseidon::launcher {

/// Returns psd_run's exit status.
int take_part(const JobSpec& job, Environment environment, const RunLog& log);

}  // namespace poseidon::launcher
