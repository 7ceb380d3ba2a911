// Which hosts are near each other, from the times that one and the same transfer has taken between pairs of them.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

namespace poseidon {

struct PairTime {
  int from = 0;
  int to = 0;
  double seconds = 0;
};

struct Sites {
  /// For each host. Sites are numbered from 0, in the order of their first hosts.
  std::vector<int> numbers;
  /// The transfer's time on the slowest link that a site needs, and on the quickest between two sites.
  double within_s = 0;
  double between_s = 0;

  [[nodiscard]] bool are_several() const { return between_s > 0; }
};

/// There are several sites if every link between two of them is several times slower than those that hold each
/// together. A pair that was timed more than once counts with its best time.
///
/// Sites change the order of sums. So a close case goes the way of a checkpoint that says whether it `had_sites`.
Sites find_sites(int hosts, std::vector<PairTime> times, std::optional<bool> had_sites = {});

/// Those that are far from all others, while most are near some.
std::vector<int> hosts_with_slow_links(const Sites& sites);

/// For the plan.
std::vector<std::string> describe_sites(const Sites& sites, std::span<const std::string> host_names);

}  // namespace poseidon
