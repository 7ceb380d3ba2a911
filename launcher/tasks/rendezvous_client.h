// A task's side of the rendezvous: it calls the chief, and then runs what the chief's logins ask for.
#pragma once

#include <optional>

#include "launcher/job/job_spec.h"
#include "launcher/net/tls_connection.h"
#include "launcher/os/logs.h"
#include "launcher/tasks/succession.h"

namespace poseidon::launcher {

class RendezvousClient {
 public:
  /// All must outlive it.
  RendezvousClient(const JobSpec& job, const RendezvousToken& token, const Seat& seat, const RunLog& log)
      : job_(job), token_(token), seat_(seat), log_(log) {}

  /// Calls until a chief has let this task in. Returns nothing when it is this task's turn to stand. Throws if the
  /// chief refuses, or at the deadline.
  std::optional<TlsConnection> join(Succession& known);
  /// Calls once wherever a chief may be. A task that stands, or leads, gives its `standing`.
  std::optional<TlsConnection> try_to_join(Succession& known, const std::optional<Standing>& standing,
                                           std::string& obstacle) const;
  /// Tells whoever listens at the meeting, or at a `former` chief's seat, that this task leads. It may learn otherwise.
  void announce(Succession& known, const RendezvousFile& former) const;

 private:
  [[nodiscard]] std::vector<Endpoint> meetings_addresses(std::string& obstacle) const;
  [[nodiscard]] Json hello(const Succession& known) const;
  /// `is_refused` becomes whether the host has said that nothing listens there.
  std::optional<TlsConnection> call(const Endpoint& address, const Json& hello, Succession& known,
                                    std::string& obstacle, bool& is_refused) const;

  const JobSpec& job_;
  const RendezvousToken& token_;
  const Seat& seat_;
  const RunLog& log_;
  Clock::time_point chief_lost_at_;
};

/// Takes part in the job, and shows its rank's output. Returns the job's status, or nothing if the job outlasts this
/// chief. `known` follows what the chief tells.
std::optional<int> serve_chief(const JobSpec& job, TlsConnection chief, const Environment& environment,
                               Succession& known, const RunLog& log);

/// Replaces this process with the command, which runs alone.
[[noreturn]] void become_evaluator(const JobSpec& job);

/// `psd_run @login PORT HOST WORDS...`, on the chief's machine.
int run_login(const Words& arguments);

}  // namespace poseidon::launcher
