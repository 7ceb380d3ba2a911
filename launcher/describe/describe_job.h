#pragma once

#include "launcher/describe/command_line.h"
#include "launcher/job/job_spec.h"

namespace poseidon::launcher {

/// The job that the user asks for, as far as this host knows it. It starts nothing, and writes nothing.
Job describe_job(const CommandLine& line, const Environment& environment);

}  // namespace poseidon::launcher
