// Runs mpirun, passes on the chief's output, sees to it that everything ends, and says why it did.
#pragma once

#include "launcher/job/job_spec.h"
#include "launcher/net/remote_command.h"
#include "launcher/os/logs.h"
#include "launcher/rank/events.h"

namespace poseidon::launcher {

struct Ending {
  int status = 0;  ///< psd_run's own.
  std::int64_t saved_step = 0;
};

Ending supervise(const JobSpec& job, const Environment& environment, RemoteCommand& master, EventReceiver& events,
                 const RunLog& log);

}  // namespace poseidon::launcher
