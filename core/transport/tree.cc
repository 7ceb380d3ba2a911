#include "core/transport/tree.h"

#include <cmath>
#include <map>

namespace poseidon {
namespace {

constexpr int no_parent = -1;

std::vector<int> parents_in_tree(std::span<const int> hosts, std::span<const int> sites) {
  std::vector<int> parents(hosts.size(), no_parent);
  if (hosts.size() <= most_members_without_tree) return parents;
  std::vector<int> children(hosts.size());
  // Fills each level before the next.
  const auto hang_from_first = [&](const std::vector<int>& members, int firsts_children) {
    for (std::size_t next = 1, parent = 0; next < members.size(); ++next) {
      while (children[members[parent]] >= (parent == 0 ? firsts_children : most_children)) ++parent;
      parents[members[next]] = members[parent];
      ++children[members[parent]];
    }
  };
  const std::vector<std::vector<int>> on_hosts = group_by(hosts);
  std::map<int, std::vector<int>> leaders_by_site;
  for (const std::vector<int>& members : on_hosts) {
    // A hop between hosts takes longest, so a leader keeps its room for those.
    hang_from_first(members, on_hosts.size() > 1 ? 1 : most_children);
    leaders_by_site[sites[members.front()]].push_back(members.front());
  }
  for (const auto& [site, leaders] : leaders_by_site) hang_from_first(leaders, most_children);
  return parents;
}

}  // namespace

Branch branch_of(int member, std::span<const int> hosts, std::span<const int> sites) {
  const std::vector<int> parents = parents_in_tree(hosts, sites);
  Branch branch;
  for (int other = 0; other < std::ssize(parents); ++other) {
    const bool both_at_top = parents[other] == no_parent && parents[member] == no_parent;
    if (other == parents[member] || (both_at_top && other != member)) branch.upper.push_back(other);
    if (parents[other] == member) branch.children.push_back(other);
  }
  return branch;
}

std::vector<std::vector<int>> group_by(std::span<const int> numbers) {
  std::vector<std::vector<int>> groups;
  std::map<int, std::size_t> places;
  for (int place = 0; const int number : numbers) {
    const auto [entry, is_new] = places.try_emplace(number, groups.size());
    if (is_new) groups.emplace_back();
    groups[entry->second].push_back(place++);
  }
  return groups;
}

double roll_call_trips(int members) {
  return members <= most_members_without_tree ? 1 : 2 * std::ceil(std::log(members) / std::log(most_children));
}

}  // namespace poseidon
