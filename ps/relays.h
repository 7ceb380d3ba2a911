// Who speaks to the servers for whom.
//
// Where workers share a host and its link, they are one *host group*. For each block, one worker is the *relay*: it
// adds the others' values to its own, sends the server that sum, and hands the result round. So a gradient crosses the
// link once. They take turns, block by block.
#pragma once

#include <algorithm>
#include <map>
#include <vector>

#include "core/transport/communicator.h"

namespace poseidon {

/// Some workers' numbers, in their order.
using HostGroup = std::vector<int>;

/// Without `pooled`, every worker is a group of its own.
inline std::vector<HostGroup> form_host_groups(const Communicator& workers, bool pooled) {
  std::vector<HostGroup> groups;
  std::map<int, std::size_t> group_of_host;
  for (int worker = 0; worker < workers.size(); ++worker) {
    const auto [entry, is_new] = group_of_host.try_emplace(pooled ? workers.hosts()[worker] : worker, groups.size());
    if (is_new) groups.emplace_back();
    groups[entry->second].push_back(worker);
  }
  return groups;
}

inline int relay_of(const HostGroup& group, std::uint64_t turn) { return group[turn % group.size()]; }

/// The weight of what the group sends. A relay's sum has been weighted already.
inline double weight_of(const HostGroup& group, const std::vector<double>& weights) {
  if (group.size() == 1) return weights[group.front()];
  return std::ranges::any_of(group, [&](int worker) { return weights[worker] != 0; }) ? 1 : 0;
}

}  // namespace poseidon
