// Turns the command line, the settings and the scheduler's variables into a JobSpec.
#pragma once

#include "launcher/describe/command_line.h"

namespace poseidon::launcher {

/// The job that the user asks for, as far as this host knows it. It starts nothing, and writes nothing.
JobSpec describe_job(const CommandLine& line, const Environment& environment);

}  // namespace poseidon::launcher
