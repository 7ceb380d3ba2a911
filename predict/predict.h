// psd_predict's three stages: it reads a profile, simulates a step, and answers with a plan and a curve.
#pragma once

#include <span>
#include <string>

#include "runtime/plan/compression.h"
#include "runtime/trace/profile.h"

namespace poseidon {

/// From a profile, or a trace that has one. Throws Error with the file, the place and the cause.
Profile read_profile(const std::string& path);

/// Plays one step through on one worker's processor and link, with the planner's costs.
/// The profile's layers must have their rows for the cost model's cluster.
double predict_step_s(const Profile& profile, const CostModel& costs, std::span<const Choice> choices);

/// The same where updates travel, beside the next step.
double predict_step_of_updates_s(const Profile& profile, const CostModel& costs, Compression compression);

constexpr int most_predicted_hosts = 1024;

// Every host has a worker and a server. The profile's rates include the link's.
std::string answer_as_text(const Profile& profile, int asked_hosts, const Config& config);
std::string answer_as_json(const Profile& profile, int asked_hosts, const Config& config);

}  // namespace poseidon
