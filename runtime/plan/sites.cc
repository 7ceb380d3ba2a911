#include "runtime/plan/sites.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

#include "core/transport/tree.h"

namespace poseidon {

Sites find_sites(int hosts, std::vector<PairTime> times, std::optional<bool> had_sites) {
  double least_ratio = 3;
  if (had_sites) least_ratio = *had_sites ? 2 : 5;
  // A busy host may hold up a transfer for some time slices.
  const double least_seconds = 0.01 * least_ratio;
  constexpr int most_sites = most_members_without_tree;

  // Joins the groups over the quickest links first, and keeps the groups from before the last great step in time.
  std::ranges::sort(times, {}, &PairTime::seconds);
  std::vector<int> groups(hosts);
  std::iota(groups.begin(), groups.end(), 0);
  Sites sites{std::vector<int>(hosts)};
  double last_s = 0;
  for (int count = hosts; const auto& [from, to, seconds] : times) {
    if (groups[from] == groups[to]) continue;
    if (count < hosts && count <= most_sites && seconds >= std::max(least_ratio * last_s, least_seconds)) {
      sites = {groups, last_s, seconds};
    }
    const int gone = groups[from];
    const int kept = groups[to];
    std::ranges::replace(groups, gone, kept);
    last_s = seconds;
    --count;
  }
  for (int number = 0; const std::vector<int>& site : group_by(sites.numbers)) {
    for (const int host : site) sites.numbers[host] = number;
    ++number;
  }
  return sites;
}

std::vector<int> hosts_with_slow_links(const Sites& sites) {
  std::vector<int> hosts;
  for (const std::vector<int>& site : group_by(sites.numbers)) {
    if (site.size() == 1) hosts.push_back(site.front());
  }
  if (2 * hosts.size() >= sites.numbers.size()) hosts.clear();
  return hosts;
}

std::vector<std::string> describe_sites(const Sites& sites, std::span<const std::string> host_names) {
  constexpr std::size_t most_names = 4;
  if (!sites.are_several()) return {};
  const auto listed = [&](const std::vector<int>& hosts) {
    std::vector<std::string> names;
    for (const int host : hosts) names.push_back(host_names[host]);
    if (names.size() > most_names) return fmt::format("{} and {} more", names.front(), names.size() - 1);
    return fmt::format("{}", fmt::join(names, ", "));
  };
  std::vector<std::string> groups;
  for (const std::vector<int>& site : group_by(sites.numbers)) groups.push_back(listed(site));
  std::vector lines{fmt::format("Sites: {}. The bytes above are those that leave a site", fmt::join(groups, " | "))};
  for (const int host : hosts_with_slow_links(sites)) {
    lines.push_back(fmt::format("{} has a slow link: the other hosts reach each other {:.0f} times as fast",
                                host_names[host], sites.between_s / sites.within_s));
  }
  return lines;
}

}  // namespace poseidon
