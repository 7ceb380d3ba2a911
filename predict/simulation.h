// Plays one step through on one worker's processor and link, with the planner's costs.
#pragma once

#include <span>

#include "runtime/plan/plan.h"
#include "runtime/trace/profile.h"

namespace poseidon {

/// The profile's layers must have their rows for the cost model's cluster.
double predict_step_s(const Profile& profile, const CostModel& costs, std::span<const Choice> choices);

}  // namespace poseidon
