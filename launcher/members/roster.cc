#include "launcher/members/roster.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <set>

namespace poseidon::launcher {
namespace {

/// From the last arrival, and at most from the first.
constexpr double settling_s = 2;
constexpr double longest_settling_s = 10;
constexpr double first_setback_s = 5;
/// A member that has stayed for as long starts with a clean record.
constexpr double longest_setback_s = 600;
/// Between the checks of a faulty host that the job cannot do without.
constexpr double urgent_setback_s = 30;

}  // namespace

void Roster::see(const std::vector<Candidate>& candidates, double now_s) {
  now_s_ = now_s;
  std::vector<Entry> entries;
  for (const Candidate& candidate : candidates) {
    const Entry* const known = find(candidate.host);
    Entry& entry = entries.emplace_back(known != nullptr ? *known : Entry{candidate});
    const bool was_present = known != nullptr && known->candidate.presence == Presence::present;
    const bool is_present = candidate.presence == Presence::present;
    if (was_present && !is_present && entry.is_member && !entry.is_signalled) count_setback(entry);
    if (is_present && !was_present) entry.since_s = now_s;
    entry.candidate = candidate;
  }
  entries_ = std::move(entries);
  places_.clear();
  for (const Entry& entry : entries_) places_.emplace(entry.candidate.host, places_.size());
}

const Roster::Entry* Roster::find(const std::string& host) const {
  return places_.contains(host) ? &entries_[places_.at(host)] : nullptr;
}

Words Roster::members() const {
  Words hosts;
  for (const Entry& entry : entries_) {
    if (entry.is_member) hosts.push_back(entry.candidate.host);
  }
  return hosts;
}

int Roster::workers_on(const Words& hosts) const {
  int workers = 0;
  for (const std::string& host : hosts) workers += find(host)->candidate.workers;
  return workers;
}

bool Roster::are_enough(const Words& hosts) const {
  const std::set<std::string> given(hosts.begin(), hosts.end());
  return workers_on(hosts) >= std::max(min_workers_, 1) && std::ranges::all_of(entries_, [&](const Entry& entry) {
           return !entry.candidate.is_needed || entry.is_dropped || given.contains(entry.candidate.host);
         });
}

std::string Roster::names_of(const Words& hosts) const {
  Words names;
  for (const std::string& host : hosts) names.push_back(find(host) != nullptr ? find(host)->candidate.name : host);
  return some_of(names);
}

double Roster::wait_s(const Entry& entry, bool is_urgent) const {
  if (entry.is_member || entry.candidate.is_needed || entry.setbacks == 0) return -1;
  const double longest_s = !is_urgent ? longest_setback_s : entry.fault.empty() ? -1 : urgent_setback_s;
  return entry.since_s + std::min(first_setback_s * std::exp2(entry.setbacks - 1), longest_s) - now_s_;
}

Words Roster::wanted(bool needs_all) const {
  Words hosts;
  for (const bool is_urgent : {needs_all, true}) {
    hosts.clear();
    for (const Entry& entry : entries_) {
      if (entry.is_willing() && wait_s(entry, is_urgent) < 0) hosts.push_back(entry.candidate.host);
    }
    if (are_enough(hosts)) break;
  }
  return hosts;
}

bool Roster::has_settled() const {
  double first_s = now_s_;
  double last_s = -longest_settling_s;
  for (const Entry& entry : entries_) {
    if (entry.candidate.presence == Presence::awaited) return false;
    if (entry.is_member || !entry.is_willing() || wait_s(entry, /*is_urgent=*/false) >= 0) continue;
    first_s = std::min(first_s, entry.since_s);
    last_s = std::max(last_s, entry.since_s);
  }
  return now_s_ - last_s >= settling_s || now_s_ - first_s >= longest_settling_s;
}

std::vector<Outsider> Roster::outsiders(const std::string& obstacle) const {
  std::vector<Outsider> found;
  for (const Entry& entry : entries_) {
    if (entry.is_member) continue;
    const bool is_there = entry.candidate.presence == Presence::present;
    std::string reason = !is_there ? entry.candidate.absence : !entry.fault.empty() ? entry.fault : obstacle;
    if (const double left_s = wait_s(entry, /*is_urgent=*/false); is_there && left_s > 0) {
      reason = fmt::format("{}; its next try is in {:.0f} s", reason.empty() ? "it has left lately" : reason,
                           std::ceil(left_s));
    }
    found.push_back({entry.candidate.name, is_there, reason});
  }
  return found;
}

void Roster::take_in(const Words& hosts) {
  const std::set<std::string> given(hosts.begin(), hosts.end());
  for (Entry& entry : entries_) {
    const bool is_in = given.contains(entry.candidate.host);
    if (!std::exchange(entry.is_member, is_in) && is_in) entry.since_s = now_s_;
    if (is_in) entry.fault.clear();
  }
}

void Roster::end_attempt() {
  for (Entry& entry : entries_) {
    entry.is_member &= entry.is_willing();
    entry.is_signalled = false;
  }
}

Words Roster::take_leavers() {
  Words hosts;
  for (Entry& entry : entries_) {
    if (entry.is_member) continue;
    if (std::exchange(entry.is_dropped, false) || entry.candidate.presence == Presence::leaving)
      hosts.push_back(entry.candidate.host);
  }
  return hosts;
}

void Roster::count_setback(Entry& entry) const {
  if (entry.is_member && now_s_ - entry.since_s >= longest_setback_s) entry.setbacks = 0;
  ++entry.setbacks;
  entry.since_s = now_s_;
}

void Roster::set_back(const std::string& host, const std::string& fault) {
  Entry& entry = at(host);
  count_setback(entry);
  entry.fault = fault;
  entry.is_member = false;
}

void Roster::note_signal(const std::string& host) {
  Entry& entry = at(host);
  if (entry.candidate.is_needed || std::exchange(entry.is_signalled, true)) return;
  if (entry.candidate.presence == Presence::present) count_setback(entry);
}

void Roster::pardon(const std::string& host, const std::string& fault) {
  Entry& entry = at(host);
  entry.is_dropped = false;
  entry.setbacks = 0;
  entry.fault = fault;
}

}  // namespace poseidon::launcher
