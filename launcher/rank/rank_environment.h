#pragma once

#include <cstddef>
#include <string>

#include "core/settings/config.h"
#include "launcher/job/cluster.h"
#include "launcher/job/workload.h"

namespace poseidon::launcher {

/// What a host offers to its ranks.
struct HostShare {
  int cores = 1;
  /// The one that carries the job's traffic.
  std::string interface;
};

/// The environment of a rank's command, from the keeper's own and its briefing.
Environment rank_environment(Environment given, const Cluster& cluster, std::size_t rank, const Workload& workload,
                             const HostShare& host);

/// Those that this process may run on, or fewer if its container has a quota.
int usable_cores();

}  // namespace poseidon::launcher
