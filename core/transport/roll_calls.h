// In a *roll call*, every member learns every member's answer. The answers go up the tree, and all of them come down.
// Equal answers travel as one, so in an ordinary step a message does not grow with the job.
//
// A rank sees only which neighbour has not answered, and that one may itself be waiting. So a rank that has waited for
// a while tells its neighbours the *absentee*: the rank that it waits for, or whom that one has named in its turn.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "core/base/clock.h"
#include "core/base/task.h"
#include "core/transport/message.h"
#include "core/transport/tree.h"

namespace poseidon {

class Transport;

class RollCalls {
 public:
  explicit RollCalls(Transport& transport) : transport_(transport) {}

  /// `branch` has ranks in the job. `all` must have a place for each member.
  Task call(MessageId id, Branch branch, int member, ByteString mine, std::vector<ByteString>& all);

  /// The watcher is told when a roll call ends in which another rank came last.
  void watch(std::function<void(int last_rank, Channel channel)> watcher) { on_end_ = std::move(watcher); }

  /// For the roll calls that have lasted for `patience_s`.
  void tell_of_absentees(Clock::time_point now, double patience_s);
  /// For a rank that is about to say that it has finished: it still passes on the roll calls that it has answered.
  void tell_of_presence();
  void hear_of_absentee(int peer, ConstBytes payload);
  /// Whose doing it is that this neighbour has not answered.
  [[nodiscard]] int absentee_behind(int peer, Channel channel) const;
  /// Whether this neighbour has said that it is in a roll call there.
  [[nodiscard]] bool is_present(int peer, Channel channel) const { return named_by(peer, channel).has_value(); }

 private:
  class Open;

  [[nodiscard]] std::optional<int> named_by(int peer, Channel channel) const;

  Transport& transport_;
  std::map<MessageId, Open*> open_;                     ///< Those in which others wait for this rank's word.
  std::map<std::pair<MessageId, int>, int> absentees_;  ///< By the neighbour that has named them.
  Clock::time_point last_told_;
  std::function<void(int, Channel)> on_end_;
};

}  // namespace poseidon
