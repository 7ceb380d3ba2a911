// How tasks that start separately find each other. Each runs psd_run, and has one rank, or a node's
// workers. The chief's psd_run listens for the others, and launches the job as ever, but with the other tasks in the
// place of sshd.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "launcher/job/cluster.h"
#include "launcher/os/json_line.h"
#include "launcher/os/text.h"

namespace poseidon::launcher {

/// Of the TlsConnections to the chief.
constexpr const char* rendezvous_purpose = "rendezvous";

struct Rendezvous {
  /// In rank order, as the user knows them: "worker 1", "ps 0" or "task 3".
  Words tasks;
  std::vector<Role> roles;
  std::size_t me = 0;
  /// The chief's address, or else a shared folder, in which it leaves one.
  std::optional<Endpoint> address = {};
  std::string folder = {};
  /// Whether the description puts every task on this machine.
  bool is_local = false;
  /// Whether the task that can listen at the address is the chief, and the others are numbered as they come.
  bool takes_any_index = false;
  /// The workers of each task that is a whole node, as far as they are known.
  std::map<std::size_t, int> node_workers = {};
  /// The task that has taken over from the first chief.
  std::optional<std::size_t> successor = {};

  /// Whether the chief's address is known to be on every task's own machine.
  [[nodiscard]] bool meets_on_loopback() const { return is_local && address; }
  [[nodiscard]] std::size_t chief() const;
  /// All tasks must have the same.
  [[nodiscard]] std::string summary() const;
  /// Each task but the chief is a host of its own, with a made-up name.
  [[nodiscard]] std::string host_of(std::size_t task) const;
  [[nodiscard]] Cluster cluster() const;
};

/// Who has been given no token can meet only this user's tasks on this machine.
struct RendezvousToken {
  std::string secret;
  bool is_given = false;

  static RendezvousToken of(const Rendezvous& rendezvous, const Environment& environment);
};

/// How to mend a missing token.
std::string token_advice();

/// Where a chief listens. It leaves this in the folder.
struct RendezvousFile {
  std::string hostname;
  Words ips;
  int port = 0;

  void post(const std::string& folder) const;
  static std::optional<RendezvousFile> read(const std::string& folder);
  /// Unless another has taken its place.
  void remove(const std::string& folder) const;
  bool operator==(const RendezvousFile&) const = default;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RendezvousFile, hostname, ips, port)

}  // namespace poseidon::launcher
