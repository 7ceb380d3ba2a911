// With P hosts that have workers, a host whose servers own the share f of a tensor sends w(1-f) tensors to other hosts'
// servers, and f(P-w) to other hosts' workers, where w is 1 if it has workers, however many, and else 0. So its *load*
// is w + f(P-2w), and it receives as much.
#include "core/scheme/shard_shares.h"

#include <algorithm>
#include <map>
#include <set>

namespace poseidon {
namespace {

struct Host {
  double workers = 0;
  double servers = 0;
  double share = 0;
};

std::size_t distinct(const std::vector<int>& hosts) { return std::set(hosts.begin(), hosts.end()).size(); }

/// The least value in [low, high] for which `enough` holds.
template <class Predicate>
double bisect(double low, double high, Predicate enough) {
  for (int i = 0; i < 60; ++i) {
    const double middle = (low + high) / 2;
    (enough(middle) ? high : low) = middle;
  }
  return high;
}

std::map<int, Host> share_among_hosts(const Placement& placement) {
  std::map<int, Host> hosts;
  for (const int host : placement.worker_hosts) hosts[host].workers = 1;
  for (const int host : placement.server_hosts) ++hosts[host].servers;
  const auto workers = static_cast<double>(distinct(placement.worker_hosts));

  // Each server gets `level`, except where that would put its host above `load`. Returns whether all is given out.
  const auto share_out = [&](double load, double level) {
    double total = 0;
    for (auto& [number, host] : hosts) {
      const double slope = workers - 2 * host.workers;
      host.share = std::min(host.servers * level, slope > 0 ? (load - host.workers) / slope : 1);
      total += host.share;
    }
    return total >= 1;
  };
  const double load = bisect(1, 2 * workers, [&](double limit) { return share_out(limit, 1); });
  share_out(load, bisect(0, 1, [&](double level) { return share_out(load, level); }));
  return hosts;
}

}  // namespace

bool pools_workers(const Placement& placement) {
  const std::vector<int>& workers = placement.worker_hosts;
  const auto is_elsewhere = [&](int host) { return host != workers.front(); };
  return distinct(workers) < workers.size() &&
         (std::ranges::any_of(workers, is_elsewhere) || std::ranges::any_of(placement.server_hosts, is_elsewhere));
}

std::vector<double> shard_shares(const Placement& placement) {
  const std::map<int, Host> hosts = share_among_hosts(placement);
  std::vector<double> shares;
  shares.reserve(placement.server_hosts.size());
  for (const int number : placement.server_hosts) shares.push_back(hosts.at(number).share / hosts.at(number).servers);
  return shares;
}

ShardLoads shard_loads(const Placement& placement) {
  const auto workers = static_cast<double>(distinct(placement.worker_hosts));
  ShardLoads loads;
  for (const auto& [number, host] : share_among_hosts(placement)) {
    double& busiest = host.workers > 0 ? loads.worker_hosts : loads.server_hosts;
    busiest = std::max(busiest, host.workers + host.share * (workers - 2 * host.workers));
  }
  return loads;
}

}  // namespace poseidon
