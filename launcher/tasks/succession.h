// How an elastic job of tasks outlives its chief task.
//
// The chief tells all tasks of the Succession. When it has gone, they look for a chief at the meeting and at every
// *seat*. A task that has a seat and finds none *stands*: it listens there. Its *term* begins when it has enough
// workers and a *quorum*, which keeps a task that is merely cut off from leading a second job. Until then, and whenever
// it lacks workers, it goes on looking, and joins a chief of a higher Standing.
#pragma once

#include <algorithm>
#include <string>
#include <tuple>
#include <vector>

#include "launcher/job/job_spec.h"

namespace poseidon::launcher {

struct Seat {
  std::string task;  ///< Random, for each start of a task.
  std::size_t rank = 0;
  RendezvousFile address;
  bool is_member = false;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Seat, task, rank, address, is_member)

/// What the first chief's command line has said for the whole job.
struct ChiefsWill {
  Recovery recovery;
  Settings settings;
  Environment forwarded;
  Environment defaults;
  bool replaces_ddp = false;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(ChiefsWill, recovery, settings, forwarded, defaults, replaces_ddp)

/// The term, whether it is the task's own, and the negative of its place among the seats.
using Standing = std::tuple<int, bool, std::ptrdiff_t>;

struct Succession {
  int term = 0;  ///< 0 until a chief has started the job.
  /// The chief's, the other members', and the newcomers'. A server's task has none.
  std::vector<Seat> seats;
  History history;
  ChiefsWill will;
  bool chief_has_left = false;  ///< It has said so, after the job has saved.
  bool chief_is_dead = false;   ///< Its host has answered, and nothing listens there.

  /// The count of the seats if the task has none.
  [[nodiscard]] std::ptrdiff_t place_of(const std::string& task) const {
    return std::ranges::find(seats, task, &Seat::task) - seats.begin();
  }

  /// Whether the tasks go on when their chief has gone.
  [[nodiscard]] bool outlasts_chief() const {
    return term > 0 && (chief_has_left || history.restarts < will.recovery.max_restarts);
  }

  [[nodiscard]] bool is_quorum(const Words& tasks) const {
    const auto is_there = [&](const Seat& seat) { return seat.is_member && is_among(tasks, seat.task); };
    return term == 0 || chief_has_left || chief_is_dead ||
           2 * std::ranges::count_if(seats, is_there) > std::ranges::count_if(seats, &Seat::is_member);
  }

  /// Keeps what is newer.
  void learn(const Succession& other) {
    if (other.term < term) return;
    const bool is_same_term = other.term == term;
    const bool has_left = other.chief_has_left || (is_same_term && chief_has_left);
    const bool is_dead = other.chief_is_dead || (is_same_term && chief_is_dead);
    const auto age = [](const History& each) { return std::tuple(each.restarts + each.resizes, each.saved.step); };
    if (!is_same_term || age(other.history) >= age(history)) *this = other;
    chief_has_left = has_left;
    chief_is_dead = is_dead;
  }
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Succession, term, seats, history, will, chief_has_left, chief_is_dead)

}  // namespace poseidon::launcher
