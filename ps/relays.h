// Who speaks to the servers for whom.
//
// Where workers share a host and its link, they are one *party*. For each block, one of them is the *relay*: it adds
// the others' values to its own, sends the server that sum, and hands the result round. So a gradient crosses the
// link once. They take turns, block by block.
#pragma once

#include <algorithm>
#include <map>
#include <vector>

#include "core/transport/communicator.h"

namespace poseidon {

/// Some workers' numbers, in their order.
using Party = std::vector<int>;

/// Without `pooled`, every worker is a party of its own.
inline std::vector<Party> form_parties(const Communicator& workers, bool pooled) {
  std::vector<Party> parties;
  std::map<int, std::size_t> party_of_host;
  for (int worker = 0; worker < workers.size(); ++worker) {
    const auto [entry, is_new] = party_of_host.try_emplace(pooled ? workers.hosts()[worker] : worker, parties.size());
    if (is_new) parties.emplace_back();
    parties[entry->second].push_back(worker);
  }
  return parties;
}

inline int relay_of(const Party& party, std::uint64_t turn) { return party[turn % party.size()]; }

/// The weight of what the party sends. A relay's sum has been weighted already.
inline double weight_of(const Party& party, const std::vector<double>& weights) {
  if (party.size() == 1) return weights[party.front()];
  return std::ranges::any_of(party, [&](int worker) { return weights[worker] != 0; }) ? 1 : 0;
}

}  // namespace poseidon
