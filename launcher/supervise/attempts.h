// Runs a job to its end: waits for its hosts, and starts an attempt, and the next after each resize or failure.
#pragma once

#include "launcher/members/pool.h"
#include "launcher/os/logs.h"

namespace poseidon::launcher {

/// The exit status when no rank was started.
constexpr int not_started = 2;

struct JobsEnd {
  int status = not_started;  ///< psd_run's own.
  History history;
  bool can_resume = true;  ///< As far as is known.
};

/// Only what is no std::exception leaves it, as a pool may throw.
JobsEnd run_attempts(const JobSpec& job, const Environment& environment, Pool& pool, const RunLog& log);

}  // namespace poseidon::launcher
