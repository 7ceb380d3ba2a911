// Starts a job, and starts it again after a failure.
#pragma once

#include <functional>
#include <string>

#include "launcher/job/job_spec.h"
#include "launcher/os/logs.h"

namespace poseidon::launcher {

/// The exit status when no rank was started.
constexpr int not_started = 2;

/// Runs the job, and again after a failure, as far as its Recovery allows. Returns psd_run's exit status.
/// `gather` may complete the job before each attempt.
int run_attempts(const JobSpec& job, const Environment& environment, const RunLog& log,
                 const std::function<void(JobSpec&)>& gather = {});

}  // namespace poseidon::launcher
