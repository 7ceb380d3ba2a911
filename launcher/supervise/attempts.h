// Runs a job to its end: each attempt, and the restarts between them.
#pragma once

#include <functional>

#include "launcher/job/job_spec.h"
#include "launcher/net/remote_command.h"
#include "launcher/os/logs.h"
#include "launcher/rank/events.h"

namespace poseidon::launcher {

struct Ending {
  int status = 0;  ///< psd_run's own.
  std::int64_t saved_step = 0;
};

/// Runs mpirun, passes on the chief's output, sees to it that everything ends, and says why it did.
Ending supervise(const JobSpec& job, const Environment& environment, RemoteCommand& master, EventReceiver& events,
                 const RunLog& log);

/// The exit status when no rank was started.
constexpr int not_started = 2;

/// Runs the job, and again after a failure, as far as its Recovery allows. Returns psd_run's exit status.
/// `gather` may complete the job before each attempt.
int run_attempts(const JobSpec& job, const Environment& environment, const RunLog& log,
                 const std::function<void(JobSpec&)>& gather = {});

}  // namespace poseidon::launcher
