// The predicted step for each number of hosts, and the plan for one of them.
#pragma once

#include <string>

#include "runtime/trace/profile.h"

namespace poseidon {

constexpr int most_predicted_hosts = 1024;

/// Every host has a worker and a server. The profile's rates include the link's.
struct Question {
  Profile profile;
  int hosts = 2;
};

std::string answer_as_text(const Question& question);
std::string answer_as_json(const Question& question);

}  // namespace poseidon
