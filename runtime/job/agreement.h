// Compares what must be equal on all workers, such as their models.
#pragma once

#include <poseidon/session.h>

#include <vector>

#include "core/scheme/cost.h"
#include "runtime/job/job.h"

namespace poseidon {

/// As `Session::require_equal`.
void require_equal_values(Job& job, const std::string& subject, const NamedValues& mine);

/// Checks the parameters and compares them with every other worker's. If they differ, every worker throws the same
/// Error, which shows both sides. Returns what the planner needs, the same on all.
std::vector<Layer> agree_on_model(Job& job, Device& device, const std::vector<Parameter>& parameters);

}  // namespace poseidon
