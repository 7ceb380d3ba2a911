#include "core/settings/roles.h"

#include <fmt/format.h>
#include <poseidon/error.h>

#include <algorithm>
#include <map>
#include <tuple>

namespace poseidon {
namespace {

/// Each host's ranks, in ascending order.
using RanksByHost = std::map<std::string, std::vector<std::size_t>>;

/// What one setting says about the job's size.
struct Counts {
  std::string source;
  std::size_t ranks;
  std::size_t servers;
};

std::vector<Counts> counts_given(const Config& config, std::size_t ranks) {
  std::vector<Counts> given;
  if (!config.roles.empty()) {
    const std::size_t servers = std::count(config.roles.begin(), config.roles.end(), Role::server);
    given.push_back({fmt::format("roles ({} worker, {} ps)", config.roles.size() - servers, servers),
                     config.roles.size(), servers});
  }
  if (!config.worker_nodes.empty() || !config.server_nodes.empty()) {
    const std::size_t workers = config.worker_nodes.size();
    const std::size_t servers = config.server_nodes.size();
    given.push_back({fmt::format("the host lists ({} worker_nodes, {} server_nodes)", workers, servers),
                     workers + servers, servers});
  }
  if (config.servers) {
    given.push_back({fmt::format("servers = {}", *config.servers), ranks, static_cast<std::size_t>(*config.servers)});
  }
  return given;
}

std::size_t default_server_count(const Config& config, std::size_t ranks, const std::vector<RoleHint>& hints) {
  if (const std::size_t started = std::ranges::count(hints, RoleHint::to_serve); started > 0) {
    return std::min(started, ranks - 1);
  }
  if (config.scheme == "allreduce") return 0;
  const bool are_needed = config.scheme == "ps" || config.staleness != 0;
  return are_needed || std::ranges::count(hints, RoleHint::half_serve) > 0 ? ranks / 2 : 0;
}

std::size_t count_servers(const Config& config, std::size_t ranks, const std::vector<RoleHint>& hints) {
  const std::vector<Counts> given = counts_given(config, ranks);
  if (given.empty()) return default_server_count(config, ranks, hints);

  const Counts& first = given.front();
  if (first.servers >= first.ranks) {
    throw Error(fmt::format("with {}, no rank of {} is a worker; start more ranks, or give fewer of them to servers",
                            first.source, first.ranks));
  }
  if (first.ranks != ranks) {
    throw Error(
        fmt::format("with {}, the rank count must be {}, but it is {}; use mpirun -np {}, or change the settings",
                    first.source, first.ranks, ranks, first.ranks));
  }
  for (const Counts& other : given) {
    if (other.ranks != ranks || other.servers != first.servers) {
      throw Error(fmt::format("{} and {} disagree; remove one, or make them match", first.source, other.source));
    }
  }
  return first.servers;
}

/// The order in which ranks become servers. The k-th last of a host's n ranks has its turn at (k - 1/2) / n, so every
/// prefix of the order takes from the hosts in proportion to their ranks. Rank 0 is left out, to be the chief.
std::vector<std::size_t> serving_order(const RanksByHost& ranks_by_host) {
  struct Turn {
    double time;
    std::size_t first_on_host;
    std::size_t rank;
  };
  std::vector<Turn> turns;
  for (const auto& [host, ranks] : ranks_by_host) {
    for (std::size_t k = 1; k <= ranks.size(); ++k) {
      const double time = (static_cast<double>(k) - 0.5) / static_cast<double>(ranks.size());
      turns.push_back({time, ranks.front(), ranks[ranks.size() - k]});
    }
  }
  std::sort(turns.begin(), turns.end(), [](const Turn& a, const Turn& b) {
    return std::tie(a.time, b.first_on_host) < std::tie(b.time, a.first_on_host);
  });
  std::vector<std::size_t> order;
  for (const Turn& turn : turns) {
    if (turn.rank != 0) order.push_back(turn.rank);
  }
  return order;
}

std::vector<Role> place_servers(std::size_t servers, const std::vector<std::string>& server_nodes,
                                const std::vector<std::string>& hosts, const std::vector<RoleHint>& hints) {
  RanksByHost free_ranks;
  for (std::size_t rank = 0; rank < hosts.size(); ++rank) free_ranks[hosts[rank]].push_back(rank);
  const std::vector<std::size_t> order = serving_order(free_ranks);

  std::vector<Role> roles(hosts.size(), Role::worker);
  std::size_t placed = 0;
  const auto serve = [&](std::size_t rank) {
    if (placed == servers || roles[rank] == Role::server) return;
    roles[rank] = Role::server;
    ++placed;
  };
  for (std::size_t rank = hints.size(); rank-- > 0;) {
    if (hints[rank] == RoleHint::to_serve) serve(rank);
  }
  for (const std::string& host : server_nodes) {
    std::vector<std::size_t>& ranks = free_ranks[host];
    if (ranks.empty()) continue;
    serve(ranks.back());
    ranks.pop_back();
  }
  for (const std::size_t rank : order) serve(rank);
  return roles;
}

}  // namespace

std::vector<Role> assign_roles(const Config& config, const std::vector<std::string>& hosts,
                               const std::vector<RoleHint>& hints) {
  const std::size_t servers = count_servers(config, hosts.size(), hints);
  if (servers == 0 && config.scheme == "ps") {
    throw Error(
        "scheme ps needs a server, but every rank is a worker; start a rank for one (see servers, server_nodes and "
        "roles), or use scheme auto");
  }
  check_training(config, hosts.size() - servers, servers);
  return config.roles.empty() ? place_servers(servers, config.server_nodes, hosts, hints) : config.roles;
}

}  // namespace poseidon
