// Changes the hosts of a job while it trains. The new hosts are checked, and the next attempt is started and held. Only
// then is the running attempt asked to pause. So a newcomer that fails before that costs the job nothing.
#pragma once

#include <future>
#include <memory>

#include "launcher/members/roster.h"
#include "launcher/supervise/starter.h"

namespace poseidon::launcher {

class Resizer {
 public:
  Resizer(const Recovery& recovery, Starter& starter, Pool& pool, Roster& roster, const RunLog& log)
      : recovery_(recovery), starter_(starter), pool_(pool), roster_(roster), log_(log) {}

  void add_descriptors(std::vector<int>& descriptors) const;
  /// Whether `tend` should be called very soon.
  [[nodiscard]] bool is_checking() const { return check_.valid(); }
  /// Call it often, after the roster has seen the pool.
  void tend(Attempt& current, History& history);
  /// Why the job is known to be unable to resize, or nothing.
  [[nodiscard]] const std::string& obstacle() const { return obstacle_; }
  /// Whether that is more than a slow start.
  [[nodiscard]] bool is_hopeless() const { return is_hopeless_; }

  /// After a pause: the attempt that has been prepared, if it is still good, and its hosts.
  std::unique_ptr<Attempt> take_next(Words& hosts, const History& history);
  void cancel();

 private:
  /// Of the members.
  struct Departures {
    bool has_leaver = false;
    bool is_urgent = false;   ///< One must leave, and has not just been dropped.
    bool has_signal = false;  ///< That has come to a rank, so the workers are stopping already.
    bool has_loss = false;
  };

  Departures note_departures(const Attempt& current);
  void advance(Attempt& current, const History& history, const Departures& departures);
  void judge(const Attempt& current, History& history);
  void name_heir(Attempt& current) const;
  void tend_next(bool is_needless);
  void begin_check(const Words& hosts, const History& history);
  void end_check();
  /// The resize has come to nothing. `culprits` are the hosts at fault, as far as they are known.
  void give_up(const std::map<std::string, std::string>& culprits, const std::string& cause);
  void ask_to_pause(Attempt& current, const Words& hosts) const;
  [[nodiscard]] bool are_willing(const Words& hosts) const;

  Recovery recovery_;
  Starter& starter_;
  Pool& pool_;
  Roster& roster_;
  const RunLog& log_;
  std::string obstacle_;
  bool is_hopeless_ = false;
  std::optional<Clock::time_point> urgent_since_;
  Words hosts_;  ///< Of the check, or the next attempt.
  std::future<JobSpec> check_;
  std::unique_ptr<Attempt> next_;
  bool is_abandoned_ = false;
  bool has_given_up_ = false;  ///< Since a member has had to leave.
};

}  // namespace poseidon::launcher
