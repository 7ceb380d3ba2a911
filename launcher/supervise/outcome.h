// Makes sense of the ranks' events: whether the job still has a future, and what ended it first.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "launcher/job/job_spec.h"
#include "launcher/os/json_line.h"
#include "launcher/os/process.h"
#include "launcher/rank/events.h"

namespace poseidon::launcher {

struct Failure {
  std::string cause;
  /// Where the log of the rank at fault is, and how it ends. Empty if no one rank is at fault.
  std::string last_lines;
  int status = 1;
  bool concerns_mpirun = false;  ///< Then what mpirun said tells more than a log.
  int failed_rank = -1;          ///< The one whose own error or death this is, if any.
  std::string log = {};          ///< Where the log of the rank at fault is.
};

/// A stop signal that has come to a rank.
struct RanksSignal {
  int number = 0;
  std::string rank;  ///< As in "worker 1 on node3".
};

class Outcome {
 public:
  explicit Outcome(const JobSpec& job);

  void note(const Json& event);
  /// For the log, once it has been noted. Empty if it is not worth a line.
  [[nodiscard]] std::string describe(const Json& event) const;

  /// psd_run is ending the job, so what happens to a rank from now on is not its cause.
  void close() { is_closed_ = true; }

  /// The first cause, as far as the ranks have told.
  [[nodiscard]] std::optional<Failure> failure() const;
  /// The first rank that died while its job was sound, of something else than the stop signal that it had got.
  [[nodiscard]] std::optional<Failure> crash_in_stop() const;
  /// These two count the ranks that are lost, that their keepers have ended, or that have not started.
  [[nodiscard]] bool workers_have_ended() const;
  [[nodiscard]] bool ranks_have_ended() const;
  /// Whether every rank's command has ended by itself.
  [[nodiscard]] bool all_ended() const { return ended_.size() == ranks_.size(); }
  /// Whether no keeper that has started will say more.
  [[nodiscard]] bool all_closed() const { return talking_ == 0; }
  [[nodiscard]] bool any_opened() const { return opener_ != nullptr; }
  /// Whether every worker has ended well, and none has opened a session.
  [[nodiscard]] bool workers_did_without_session() const;
  /// Of a request to stop: whether every running worker's keeper has answered, and what any has said.
  [[nodiscard]] bool all_answered() const;
  [[nodiscard]] bool heeds_stop() const { return heeds_stop_; }
  /// Whether a rank has ended for a request to stop, or for a signal.
  [[nodiscard]] bool was_cut_short() const { return was_cut_short_; }
  /// The first, unless the job had failed before.
  [[nodiscard]] const RanksSignal& ranks_signal() const { return ranks_signal_; }
  [[nodiscard]] bool has_saved_in_stop() const { return has_saved_in_stop_; }
  /// The newest checkpoint that is known. It is an earlier attempt's until this one has resumed or saved.
  [[nodiscard]] const LastSaved& saved() const { return saved_; }
  [[nodiscard]] bool has_checkpoint() const { return saves_ > 0; }
  void inherit(const LastSaved& saved) { saved_ = saved; }
  /// Whether every command is held, and waits for nothing but its release.
  [[nodiscard]] bool all_ready() const { return ready_ == ranks_.size(); }
  [[nodiscard]] bool has_stepped() const { return has_stepped_; }
  [[nodiscard]] const ResizeObstacle& obstacle() const { return obstacle_; }
  /// The hosts of the ranks that have not started, that are out of reach, and that have got a stop signal.
  [[nodiscard]] Words missing_hosts() const;
  [[nodiscard]] Words lost_hosts() const;
  [[nodiscard]] const std::set<std::string>& signalled_hosts() const { return signalled_hosts_; }
  /// From the names and the addresses that the ranks have told, to their hosts.
  [[nodiscard]] std::multimap<std::string, std::string> aliases() const;

 private:
  struct Rank {
    Node node;
    std::string logs;
    std::string hostname{};
    std::string address{};
    SessionState state = SessionState::none;
    std::optional<Exit> exit{};
    bool stopped = false;
    bool is_over = false;  ///< Its keeper will say no more.
    bool was_signalled = false;
    bool has_answered = false;
    std::int64_t step = 0;
    std::string cause{};
    int culprit = -1;  ///< Of its cause, if that is another rank.
    std::string tail{};
  };

  enum class Sign : std::uint8_t { crash, abort, error, loss, stop, vanishing };

  void note_sign(Sign sign, const Rank& rank);
  void note_end(Rank& rank, const Json& event);
  [[nodiscard]] std::optional<Failure> absence() const;
  [[nodiscard]] Failure explain(Sign sign, const Rank& rank) const;
  [[nodiscard]] Failure crash(const Rank& rank) const;
  [[nodiscard]] Failure loss(const Rank& first) const;
  [[nodiscard]] Failure blame(const Rank& rank, std::string cause) const;
  static std::string name(const Rank& rank);

  std::vector<Rank> ranks_;
  int workers_;
  int talking_ = 0;
  bool heeds_stop_ = false;
  bool was_cut_short_ = false;
  bool has_saved_in_stop_ = false;
  bool is_closed_ = false;
  RanksSignal ranks_signal_;
  std::set<std::string> signalled_hosts_;
  ResizeObstacle obstacle_{"it is starting"};
  bool has_stepped_ = false;
  std::size_t ready_ = 0;
  LastSaved saved_;
  std::int64_t saves_ = 0;
  // In the order in which they were heard.
  std::vector<const Rank*> ended_;
  std::vector<std::pair<Sign, const Rank*>> signs_;
  const Rank* opener_ = nullptr;  ///< A worker that has begun to open a session.
};

}  // namespace poseidon::launcher
