#include "launcher/job/job_spec.h"

#include <algorithm>

#include "core/transport/shared_memory.h"

namespace poseidon::launcher {

void keep_hosts(JobSpec& job, const Words& hosts) {
  Cluster& cluster = job.cluster;
  Config& config = job.config;
  const bool has_listed_server = cluster.count(Role::server) > 0;
  const std::set<std::string> kept(hosts.begin(), hosts.end());
  std::erase_if(cluster.ranks, [&](const Node& node) { return !kept.contains(node.host); });
  const bool needs_server =
      has_listed_server || config.scheme == "ps" || (config.staleness != 0 && cluster.count(Role::worker) > 1);
  if (needs_server && cluster.count(Role::server) == 0) {
    cluster.ranks.push_back(*std::ranges::find(cluster.ranks, Role::worker, &Node::role));
    cluster.ranks.back().role = Role::server;
  }
  std::map<Role, Words> lists;
  for (Node& node : cluster.ranks) {
    node.index = static_cast<int>(lists[node.role].size());
    lists[node.role].push_back(node.host);
  }
  const std::size_t workers = lists[Role::worker].size();
  const std::size_t servers = lists[Role::server].size();
  if (cluster.ranks.size() > max_ranks) throw Error("the job would have over " + count_of(max_ranks, "rank"));
  check_training(config, workers, servers);
  job.has_shared_memory = has_shared_memory_for(static_cast<int>(cluster.ranks.size()));
  // The ranks compare these with the job that they find.
  if (config.servers) config.given["servers"] = std::to_string(servers);
  const bool is_listed_otherwise = config.worker_nodes.size() != workers || config.server_nodes.size() != servers;
  if (config.worker_nodes.empty() || !(is_listed_otherwise || job.history.workers > 0)) return;
  config.given["worker_nodes"] = join(lists[Role::worker], ",");
  config.given["server_nodes"] = join(lists[Role::server], ",");
}

}  // namespace poseidon::launcher
