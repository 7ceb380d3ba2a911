#include "core/transport/roll_calls.h"

#include <algorithm>
#include <array>
#include <list>
#include <optional>

#include "core/base/serialize.h"
#include "core/math/tensor_view.h"
#include "core/transport/transport.h"

namespace poseidon {
namespace {

/// The answers of some members. It does not own their bytes.
class Tally {
 public:
  Tally(int rank, std::size_t member, ConstBytes answer) : last_rank(rank) {
    members_[text_of(answer)] = {{member, member + 1}};
  }

  [[nodiscard]] ByteString encode() const { return serialize(std::tie(last_rank, members_)); }

  void add(ConstBytes encoded, bool came_last) {
    using Encoded = std::pair<int, std::vector<std::pair<ConstBytes, std::vector<Range>>>>;
    const auto [their_last_rank, answers] = deserialize<Encoded>(encoded);
    if (came_last) last_rank = their_last_rank;
    for (const auto& [answer, runs] : answers) join(members_[text_of(answer)], runs);
  }

  void copy_to(std::vector<ByteString>& all) const {
    for (const auto& [answer, runs] : members_) {
      const ConstBytes bytes = bytes_of(answer);
      for (const Range run : runs) {
        for (std::size_t member = run.begin; member < run.end; ++member)
          all.at(member).assign(bytes.begin(), bytes.end());
      }
    }
  }

  int last_rank;

 private:
  static void join(std::vector<Range>& runs, std::vector<Range> others) {
    others.insert(others.end(), runs.begin(), runs.end());
    std::ranges::sort(others, {}, &Range::begin);
    runs.clear();
    for (const Range run : others) {
      if (runs.empty() || runs.back().end < run.begin) runs.push_back(run);
      runs.back().end = std::max(runs.back().end, run.end);
    }
  }

  std::map<std::string_view, std::vector<Range>> members_;
};

struct Absence {
  MessageId id;
  std::int64_t rank;
};

}  // namespace

class RollCalls::Open {
 public:
  struct Neighbour {
    int rank = 0;
    ByteString tally = {};
    Latch heard = {};
  };

  Open(RollCalls& calls, const MessageId& id, const Branch& branch) : calls_(calls), id_(id), branch_(branch) {
    if (!branch.children.empty()) calls.open_[id] = this;
  }
  Open(const Open&) = delete;
  Open& operator=(const Open&) = delete;
  ~Open() {
    calls_.open_.erase(id_);
    calls_.absentees_.erase(calls_.absentees_.lower_bound({id_, 0}), calls_.absentees_.lower_bound({id_.plus(1), 0}));
  }

  /// From the children, or else from the upper neighbours.
  std::list<Neighbour>& expect(bool from_children) {
    is_waiting_for_children_ = from_children;
    std::list<Neighbour>& next = is_waiting_for_children_ ? children_ : upper_;
    for (const int rank : is_waiting_for_children_ ? branch_.children : branch_.upper) {
      Neighbour& neighbour = next.emplace_back();
      neighbour.rank = rank;
      calls_.transport_.receive_control(rank, id_, neighbour.tally, neighbour.heard);
    }
    return next;
  }

  void tell_of_absentees(Clock::time_point now, double patience_s) {
    if (!since_) since_ = now;
    if (seconds_between(*since_, now) < patience_s) return;
    for (const int rank : listeners()) tell(rank);
  }

  void tell_of_presence() {
    const Absence absence{id_, calls_.transport_.rank()};
    for (const int rank : listeners()) {
      if (!told_.contains(rank)) calls_.transport_.send_control(rank, {absence_channel}, bytes_of_value(absence));
    }
  }

 private:
  /// Those that have not had this rank's message yet.
  [[nodiscard]] std::vector<int> listeners() const {
    std::vector<int> ranks = branch_.children;
    if (is_waiting_for_children_) ranks.insert(ranks.end(), branch_.upper.begin(), branch_.upper.end());
    return ranks;
  }

  void tell(int listener) {
    for (const Neighbour& other : is_waiting_for_children_ ? children_ : upper_) {
      if (other.heard.is_done() || other.rank == listener) continue;
      const auto named = calls_.absentees_.find({id_, other.rank});
      const Absence absence{id_, named != calls_.absentees_.end() ? named->second : other.rank};
      if (told_.contains(listener) && told_[listener] == absence.rank) return;
      told_[listener] = absence.rank;
      return calls_.transport_.send_control(listener, {absence_channel}, bytes_of_value(absence));
    }
  }

  RollCalls& calls_;
  MessageId id_;
  const Branch& branch_;
  std::list<Neighbour> children_;
  std::list<Neighbour> upper_;
  bool is_waiting_for_children_ = true;
  std::optional<Clock::time_point> since_;
  std::map<int, std::int64_t> told_;
};

Task RollCalls::call(MessageId id, Branch branch, int member, ByteString mine, std::vector<ByteString>& all) {
  static constexpr std::array ways{true, false};
  Open open(*this, id, branch);
  Tally tally(transport_.rank(), member, mine);
  for (const bool goes_up : ways) {
    for (Open::Neighbour& neighbour : open.expect(/*from_children=*/goes_up)) {
      const bool is_late = !neighbour.heard.is_done();
      co_await neighbour.heard;
      tally.add(neighbour.tally, is_late);
    }
    const std::vector<int>& listeners = goes_up ? branch.upper : branch.children;
    const ByteString encoded = listeners.empty() ? ByteString() : tally.encode();
    for (const int rank : listeners) transport_.send_control(rank, id, encoded);
  }
  tally.copy_to(all);
  if (on_end_ && tally.last_rank != transport_.rank()) on_end_(tally.last_rank, id.channel);
}

void RollCalls::tell_of_absentees(Clock::time_point now, double patience_s) {
  if (seconds_between(last_told_, now) < patience_s / 32) return;
  last_told_ = now;
  for (const auto& [id, open] : open_) open->tell_of_absentees(now, patience_s);
}

void RollCalls::tell_of_presence() {
  for (const auto& [id, open] : open_) open->tell_of_presence();
}

void RollCalls::hear_of_absentee(int peer, ConstBytes payload) {
  const auto absence = ByteReader(payload).read<Absence>();
  absentees_[{absence.id, peer}] = static_cast<int>(absence.rank);
}

int RollCalls::absentee_behind(int peer, Channel channel) const { return named_by(peer, channel).value_or(peer); }

std::optional<int> RollCalls::named_by(int peer, Channel channel) const {
  const auto named = std::ranges::find_if(
      absentees_, [&](const auto& each) { return each.first.first.channel == channel && each.first.second == peer; });
  return named != absentees_.end() ? std::optional(named->second) : std::nullopt;
}

}  // namespace poseidon
