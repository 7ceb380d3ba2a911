// How much of every tensor each server owns. The parameter servers follow it, and the planner predicts from it.
#pragma once

#include <vector>

namespace poseidon {

/// Where the ranks are: one host number for each worker and each server.
struct Placement {
  std::vector<int> worker_hosts;
  std::vector<int> server_hosts;
  std::vector<int> worker_sites = {};  ///< It may be empty if there is only one.
};

/// Whether the workers of each host add up their values before they send them to the servers. They do if some host has
/// several, unless the whole job is on one host.
bool pools_workers(const Placement& placement);

/// One share a server; they add up to 1. They are equal, unless that would make some host's link busier than it has to
/// be: a server with a host of its own takes more than one that shares a worker's link.
std::vector<double> shard_shares(const Placement& placement);

/// What crosses the busiest link in one direction, in tensors, for each tensor that goes through the servers.
struct ShardLoads {
  double worker_hosts = 0;  ///< Among the hosts that have a worker.
  double server_hosts = 0;  ///< Among the others.
};
ShardLoads shard_loads(const Placement& placement);

}  // namespace poseidon
