// Who is in the job, and who shall be in its next attempt. Nothing here touches a clock, a process or the network.
//
// A *member* has ranks in the job. A *newcomer* is present, and is none. A member that goes away has a *setback*, and
// so has a newcomer that fails its check or its start. After each, it must be present for twice as long before it may
// join.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "launcher/master/node_table.h"
#include "launcher/members/pool.h"

namespace poseidon::launcher {

class Roster {
 public:
  struct Entry {
    Candidate candidate;
    bool is_member = false;
    bool is_dropped = false;    ///< By the user.
    bool is_signalled = false;  ///< One of its ranks, so it leaves, and may come back.
    int setbacks = 0;
    std::string fault = {};  ///< Of the last setback, if it was a newcomer's. Or why it could not be dropped.
    double since_s = 0;      ///< Its arrival, its last setback, or its joining.

    [[nodiscard]] bool is_willing() const {
      return candidate.presence == Presence::present && !is_dropped && !is_signalled;
    }
  };

  explicit Roster(int min_workers) : min_workers_(min_workers) {}

  /// All other calls take place at this time.
  void see(const std::vector<Candidate>& candidates, double now_s);
  [[nodiscard]] const std::vector<Entry>& entries() const { return entries_; }
  /// Null if the pool has no such host.
  [[nodiscard]] const Entry* find(const std::string& host) const;
  [[nodiscard]] Words members() const;
  [[nodiscard]] int workers_on(const Words& hosts) const;
  [[nodiscard]] bool are_enough(const Words& hosts) const;
  [[nodiscard]] std::string names_of(const Words& hosts) const;

  /// The members that stay, and the newcomers that may join. If those are not enough, or if the job `needs_all`, nobody
  /// waits for having flapped.
  [[nodiscard]] Words wanted(bool needs_all = false) const;
  /// Whether the newcomers have had a moment for others to come, with whom they can share one resize.
  [[nodiscard]] bool has_settled() const;
  /// `obstacle` is what keeps all newcomers waiting, if anything does.
  [[nodiscard]] std::vector<Outsider> outsiders(const std::string& obstacle) const;

  void take_in(const Words& hosts);
  /// The members that do not stay are none any more.
  void end_attempt();
  /// Those that are leaving or dropped, and are no members.
  Words take_leavers();
  void set_back(const std::string& host, const std::string& fault);
  void note_signal(const std::string& host);
  void drop(const std::string& host) { at(host).is_dropped = true; }
  /// It is not dropped any more, and its setbacks are forgotten.
  void pardon(const std::string& host, const std::string& fault = {});

 private:
  Entry& at(const std::string& host) { return entries_.at(places_.at(host)); }
  /// Until it may join. Negative once it may.
  [[nodiscard]] double wait_s(const Entry& entry, bool is_urgent) const;
  void count_setback(Entry& entry) const;

  int min_workers_;
  double now_s_ = 0;
  std::vector<Entry> entries_;
  std::map<std::string, std::size_t> places_;
};

}  // namespace poseidon::launcher
