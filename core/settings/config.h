// The one schema of Poseidon's settings, after parsing.
#pragma once

#include <poseidon/settings.h>

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace poseidon {

enum class Role : std::uint8_t { worker, server };

struct Config {
  std::vector<std::string> worker_nodes;
  std::vector<std::string> server_nodes;
  std::string master_node = "localhost";
  std::string pem_file;
  std::string virtualenv;
  std::string username;  ///< Empty: ssh's own.
  std::optional<int> ssh_port;
  std::vector<std::string> network;  ///< Interfaces' names and subnets.
  std::string command = "psd_worker";
  bool ship = false;
  std::optional<int> servers;
  std::vector<Role> roles;
  std::string scheme = "auto";  ///< Or a name in core/settings/scheme_list.h.
  bool use_sfb = true;
  std::size_t block_size = std::size_t{4} << 20;
  int num_push_threads = 4;
  int num_pull_threads = 8;
  std::optional<std::int64_t> staleness = 0;  ///< Empty: "unbounded".
  std::optional<double> compression = 1;      ///< The ratio. 1: "off". Empty: "auto".
  double timeout_s = 30;
  double stall_timeout_s = 1800;
  std::string trace;  ///< The file. Empty: none.
  bool distributed = true;
  std::string master_address;
  std::optional<int> client_id;

  /// What the sources set, as it would be typed after a flag.
  Settings given;
  /// The file that was read, if any.
  std::string file;
};

using Environment = std::map<std::string, std::string>;

Environment process_environment();

/// As POSEIDON_BLOCK_SIZE is for "block_size".
std::string variable_of(std::string_view key);

/// Merges the arguments over the POSEIDON_* variables over the file, if one is named. Throws Error with the source
/// (flag, variable, or file and line), the key and the cause.
Config load_config(const Settings& arguments, const Environment& environment);

/// Throws if a job of that size cannot train as `staleness` and `compression` say.
void check_training(const Config& config, std::size_t workers, std::size_t servers);

/// The settings that must be equal on every rank of a job, each in one canonical spelling.
Settings shared_settings(const Config& config);

}  // namespace poseidon
