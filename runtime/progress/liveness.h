// How the ranks learn that one of them is dead, agree on why a job failed, and part.
//
// Every rank sends its few *neighbours* a *heartbeat*, and watches theirs. A rank that has a fault, or hears of one,
// sends one *notice* to all, and gives up its messages. Once it has every peer's notice and its buffers are off the
// wire, or after a short time, the failure has *settled*. Of the ranks that had a fault of their own the lowest prints
// it, so the user reads one cause. A rank says *finished* when it needs nothing more, and *left* as its very last
// message.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "core/base/clock.h"
#include "core/transport/transport.h"

namespace poseidon {

/// For `Fault::finished`, which an adapter has a remedy for: the workers' data is uneven.
class POSEIDON_API WorkerFinished : public JobFailed {
 public:
  using JobFailed::JobFailed;
};

class Liveness {
 public:
  enum class Phase : std::uint8_t { running, failing, failed };

  enum class Fault : std::uint8_t {
    none,         ///< The notice only passes on another rank's.
    error,        ///< The cause says all.
    finished,     ///< As `error`: a rank has finished that others still need.
    silence,      ///< The report adds what the job was waiting for.
    unexplained,  ///< An exception is on its way out. Its text may come in a later `fail`.
  };

  /// `recovery_s` is the wire's. `activity` says what this rank is waiting for, or nothing.
  Liveness(Transport& transport, std::function<double()> recovery_s, std::function<std::string()> activity);

  /// For each rank, a name as in "worker 1 on node3", and its host's number.
  void set_ranks(std::vector<std::string> names, std::vector<int> hosts);
  [[nodiscard]] const std::string& name(int rank) const { return names_[rank]; }
  void set_timeout(double timeout_s) { timeout_s_ = timeout_s; }

  /// Sends heartbeats, looks for silent peers, and settles a failure.
  void tick(Clock::time_point now);

  /// Only the first fault counts. `culprit` is the rank at fault, if that is another.
  void fail(Fault fault, std::string cause, int culprit = -1);
  /// Settles at once, for when the wire itself is broken.
  void give_up();
  /// Prints the cause if that falls to this rank, and it has not yet.
  void report();

  [[nodiscard]] Phase phase() const { return phase_; }
  [[nodiscard]] Fault fault() const { return verdict_.fault; }
  [[nodiscard]] const std::string& cause() const { return verdict_.cause; }
  [[nodiscard]] Clock::time_point failed_at() const { return failed_at_; }
  /// Whether it falls to this rank to print the cause.
  [[nodiscard]] bool is_reporter() const { return is_reporter_; }
  /// False if a failure left packets on the wire, which must then never be touched again.
  [[nodiscard]] bool wire_usable() const { return wire_usable_; }

  void finish();
  [[nodiscard]] bool has_finished(int rank) const { return peers_[rank].finished; }
  [[nodiscard]] std::vector<int> unfinished_peers() const;
  void leave();
  [[nodiscard]] bool all_left() const;

 private:
  enum class Kind : std::uint8_t { heartbeat, question, notice, finished, left };

  struct Notice {
    Fault fault;
    std::string cause;
    int culprit;

    static auto fields(auto& self) { return std::tie(self.fault, self.cause, self.culprit); }
  };

  /// There is one for this rank too.
  struct Peer {
    std::uint64_t packets = 0;
    double silent_s = 0;
    std::string activity;  ///< As of its notice, or of its last heartbeat.
    std::optional<Notice> notice;
    bool finished = false;
    bool left = false;
  };

  void tell(const std::vector<int>& ranks, Kind kind, const Notice& notice);
  void hear(int rank, ConstBytes payload);
  void beat(double elapsed_s);
  void fail_if_silent(double limit_s);
  void heed_keeper();
  [[nodiscard]] bool is_remote(int rank) const { return !hosts_.empty() && hosts_[rank] != hosts_[transport_.rank()]; }
  [[nodiscard]] bool remote_neighbours_are_silent(double limit_s) const;
  void ask_other_hosts();
  [[nodiscard]] bool is_cut_off() const;
  void settle(bool wire_usable);
  Peer& self() { return peers_[transport_.rank()]; }

  Transport& transport_;
  std::function<double()> wires_recovery_s_;
  std::function<std::string()> activity_;
  std::vector<std::string> names_;
  std::vector<int> hosts_;
  std::vector<Peer> peers_;
  std::vector<int> others_;
  std::vector<int> neighbours_;  ///< All others, until the hosts are known.
  double timeout_s_;
  Clock::time_point last_beat_ = Clock::now();
  double remote_silent_s_ = 0;  ///< Since any other host was heard.
  double recovery_s_ = 0;       ///< What the wire may need after an outage, on top of the timeout.
  Clock::time_point failed_at_;
  double settle_s_;
  Phase phase_ = Phase::running;
  Notice verdict_{};  ///< Once the failure has settled.
  bool is_reporter_ = false;
  bool must_report_ = false;
  bool wire_usable_ = true;
};

}  // namespace poseidon
