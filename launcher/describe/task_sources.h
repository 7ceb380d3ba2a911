// The ways to tell a task of its job. Each throws Error with its source and the cause.
#pragma once

#include <optional>

#include "core/settings/roles.h"
#include "launcher/describe/task_flags.h"
#include "launcher/job/rendezvous.h"

namespace poseidon::launcher {

/// From the flags, or else from TF_CONFIG. It is empty for an evaluator, which is no part of the job.
std::optional<Meeting> read_meeting(const TaskFlags& flags, const Config& config, Wish wish,
                                    const Environment& environment);

}  // namespace poseidon::launcher
