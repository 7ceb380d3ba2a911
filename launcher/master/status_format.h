// The table of nodes for people, for programs, and for Prometheus.
#pragma once

#include <span>
#include <string>

#include "launcher/master/node_table.h"

namespace poseidon::launcher {

std::string status_table(std::span<const NodeStatus> nodes);
std::string status_json(std::span<const NodeStatus> nodes);
std::string status_metrics(std::span<const NodeStatus> nodes);

}  // namespace poseidon::launcher
