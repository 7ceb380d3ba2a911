#include "launcher/job/cluster.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <set>

#include "launcher/os/text.h"

namespace poseidon::launcher {
namespace {

std::string without_brackets(std::string_view host) {
  return std::string(host.starts_with('[') && host.ends_with(']') ? host.substr(1, host.size() - 2) : host);
}

std::vector<Role> roles_in_rank_order(const Config& config, std::size_t workers, std::size_t servers) {
  std::vector<Role> roles(workers, Role::worker);
  roles.resize(workers + servers, Role::server);
  const char* const differs = config.servers && static_cast<std::size_t>(*config.servers) != servers       ? "servers"
                              : !config.roles.empty() && !std::ranges::is_permutation(config.roles, roles) ? "roles"
                                                                                                           : nullptr;
  if (differs != nullptr) {
    throw Error(fmt::format("the job has {} and {}, but '{}' says otherwise; remove it, or make it match",
                            count_of(workers, "worker"), count_of(servers, "server"), differs));
  }
  return config.roles.empty() ? roles : config.roles;
}

void check_settings(const Config& config, std::size_t workers, std::size_t servers) {
  if (workers == 0) {
    throw Error(
        "no host is named in 'worker_nodes'. Give the hosts in a file with -c, or run on this one with -n COUNT");
  }
  if (workers + servers > max_ranks) {
    throw Error(fmt::format("'worker_nodes' and 'server_nodes' come to {} ranks, over the limit of {}",
                            workers + servers, max_ranks));
  }
  if (servers == 0 && config.scheme == "ps") {
    throw Error("scheme ps needs a server; name one in 'server_nodes' (with -n: add --servers 1), or use scheme auto");
  }
  check_training(config, workers, servers);
  if (!config.distributed) throw Error("'distributed' is false; to train alone, run the command without psd_run");
}

}  // namespace

int Cluster::count(Role role) const { return static_cast<int>(std::ranges::count(ranks, role, &Node::role)); }

std::string Cluster::chiefs_host() const { return std::ranges::find(ranks, Role::worker, &Node::role)->host; }

bool Cluster::is_local() const {
  const std::string& machine = ranks.front().machine;
  return std::ranges::all_of(
      ranks, [&](const Node& node) { return machine.empty() ? node.host == this_host : node.machine == machine; });
}

std::vector<std::string> Cluster::rank_hosts() const {
  std::set<std::string_view> seen;
  Words hosts;
  for (const Node& node : ranks) {
    if (seen.insert(node.host).second) hosts.push_back(node.host);
  }
  return hosts;
}

Cluster cluster_from(const Config& config, std::optional<int> local_workers) {
  Words workers = config.worker_nodes;
  Words servers = config.server_nodes;
  if (local_workers) {
    if (!workers.empty() || !servers.empty()) throw Error("-n runs on this host, but the settings list hosts too");
    workers.assign(*local_workers, this_host);
    servers.assign(config.servers.value_or(std::ranges::count(config.roles, Role::server)), this_host);
  }
  check_settings(config, workers.size(), servers.size());

  const std::vector<Role> roles = roles_in_rank_order(config, workers.size(), servers.size());
  Cluster cluster = cluster_of(Words(roles.size()), roles);
  for (Node& node : cluster.ranks)
    node.host = without_brackets((node.role == Role::worker ? workers : servers)[node.index]);
  cluster.master = without_brackets(config.master_node);
  if (!config.master_address.empty()) {
    const std::string host = Endpoint::parse(config.master_address).host;
    if (host != "0.0.0.0") cluster.master = host;
  }
  return cluster;
}

Cluster cluster_of(const Words& hosts, const std::vector<Role>& roles) {
  Cluster cluster;
  std::map<Role, int> placed;
  for (std::size_t rank = 0; rank < hosts.size(); ++rank) {
    cluster.ranks.push_back({roles[rank], placed[roles[rank]]++, without_brackets(hosts[rank])});
  }
  return cluster;
}

void check_cluster(const Cluster& cluster, const Config& config) {
  check_settings(config, cluster.count(Role::worker), cluster.count(Role::server));
  roles_in_rank_order(config, cluster.count(Role::worker), cluster.count(Role::server));
}

std::string_view name_of(Role role) { return role == Role::worker ? "worker" : "server"; }

std::string log_name(const Node& node) { return fmt::format("{}{}.log", name_of(node.role), node.index); }

Endpoint Endpoint::parse(std::string_view address) {
  address.remove_prefix(std::string_view("tcp://").size());
  const std::size_t colon = address.rfind(':');
  return {without_brackets(address.substr(0, colon)), static_cast<int>(to_integer(address.substr(colon + 1)).value())};
}

std::string Endpoint::address() const {
  return fmt::format("tcp://{}:{}", host.find(':') == std::string::npos ? host : '[' + host + ']', port);
}

}  // namespace poseidon::launcher
