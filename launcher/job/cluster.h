// Which rank runs where. Every source of hosts ends in a Cluster.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/settings/config.h"
#include "launcher/os/json_line.h"

namespace poseidon::launcher {

/// A Cluster's name for the host that runs psd_run.
constexpr const char* this_host = "localhost";

/// The list of roles must fit in one variable, which Linux limits to 128 KiB.
constexpr std::size_t max_ranks = 16384;

struct Node {
  Role role = Role::worker;
  int index = 0;  ///< Among those of its role.
  std::string host;
  std::string machine = {};     ///< Where several hosts may share one, as tasks do.
  std::string first_name = {};  ///< Of its host, if the preflight has put another in its place.

  [[nodiscard]] const std::string& listed_host() const { return first_name.empty() ? host : first_name; }
  [[nodiscard]] bool is_chief() const { return role == Role::worker && index == 0; }
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Node, role, index, host)

struct Cluster {
  std::vector<Node> ranks;
  std::string master = this_host;

  [[nodiscard]] int count(Role role) const;
  [[nodiscard]] std::string chiefs_host() const;
  /// Whether all ranks are on the launcher's machine.
  [[nodiscard]] bool is_local() const;
  /// Each once, in the order of first mention.
  [[nodiscard]] std::vector<std::string> rank_hosts() const;
};

/// From the host lists, or for `local_workers` on this host.
Cluster cluster_from(const Config& config, std::optional<int> local_workers);

/// One host and one role a rank.
Cluster cluster_of(const std::vector<std::string>& hosts, const std::vector<Role>& roles);
/// Throws if the settings cannot work on it.
void check_cluster(const Cluster& cluster, const Config& config);

std::string_view name_of(Role role);
/// As in "worker1.log".
std::string log_name(const Node& node);

struct Endpoint {
  std::string host;
  int port = 0;

  /// From and to "tcp://HOST:PORT".
  static Endpoint parse(std::string_view address);
  [[nodiscard]] std::string address() const;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Endpoint, host, port)

}  // namespace poseidon::launcher
