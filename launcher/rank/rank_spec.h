// What psd_run tells a rank's keeper, and the environment that the keeper makes of it for the rank's command.
#pragma once

#include "launcher/job/job_spec.h"
#include "launcher/net/network.h"

namespace poseidon::launcher {

struct RankSpec {
  Node node;
  Workload workload;
  Environment variables;
  /// Those that the rank gets unless its task has its own.
  Environment defaults;
  Words subnets;
  int ranks = 1;
  int servers = 0;
  int local_workers = 0;
  LastSaved saved;
  bool has_other_hosts = false;
  bool is_shown = false;
  bool is_held = false;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RankSpec, node, workload, variables, defaults, subnets, ranks, servers,
                                   local_workers, saved, has_other_hosts, is_shown, is_held)

RankSpec rank_spec(const JobSpec& job, std::size_t rank);

/// What the ranks learn of the settings, and of where the chief is.
Environment setting_variables(const JobSpec& job);

/// Takes the keeper's own environment, its host's `cores`, and the `interface` that carries the job's traffic.
Environment rank_environment(const RankSpec& spec, Environment own, int cores, const std::string& interface);

/// Open MPI warns of each of the job's `subnets` that a host is not on. A list that the user has chosen stays as it is.
void keep_own_subnets(Environment& environment, Words subnets, const std::vector<Address>& addresses);

/// Those that this process may run on, or fewer if its container has a quota.
int usable_cores();

}  // namespace poseidon::launcher
