// Tasks that start separately. Each runs psd_run, and has one rank. The chief's is the *leader*: it listens at the
// *meeting place*, and launches the job as ever, but with the other tasks in the place of sshd.
#pragma once

#include <optional>
#include <string>

#include "launcher/job/cluster.h"
#include "launcher/os/text.h"

namespace poseidon::launcher {

/// Of the TlsLines to the leader.
constexpr const char* meeting_purpose = "meeting";

struct Meeting {
  /// In rank order, as the user knows them: "worker 1", "ps 0" or "task 3".
  Words tasks;
  std::vector<Role> roles;
  std::size_t me = 0;
  /// The leader's address, or else a shared folder, in which it leaves one.
  std::optional<Endpoint> address = {};
  std::string folder = {};
  /// Whether the description puts every task on this machine.
  bool is_local = false;

  /// Whether the leader's address is known to be on every task's own machine.
  [[nodiscard]] bool meets_on_loopback() const { return is_local && address; }
  [[nodiscard]] std::size_t leader() const;
  /// All tasks must have the same.
  [[nodiscard]] std::string summary() const;
  /// Each task but the leader is a host of its own, with a made-up name.
  [[nodiscard]] Cluster cluster() const;
};

/// Who has been given no token can meet only this user's tasks on this machine.
struct MeetingKey {
  std::string token;
  bool is_given = false;

  static MeetingKey of(const Meeting& meeting, const Environment& environment);
};

/// How to mend a missing token.
std::string token_advice();

/// What the leader leaves in the folder.
struct Notice {
  std::string hostname;
  Words ips;
  int port = 0;

  void post(const std::string& folder) const;
  static std::optional<Notice> read(const std::string& folder);
  static void remove(const std::string& folder);
};

}  // namespace poseidon::launcher
