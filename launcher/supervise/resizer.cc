#include "launcher/supervise/resizer.h"

#include <fmt/core.h>

#include <algorithm>

#include "launcher/os/stop_signal.h"
#include "launcher/preflight/preflight.h"

namespace poseidon::launcher {
namespace {

/// A program that has taken no step that Poseidon counts may be starting for so long.
constexpr double program_start_s = 30;
/// For the next attempt's imports, before the job pauses anyway. Whoever has told a member to leave will soon kill it.
constexpr double preparation_s = 120;
constexpr double urgent_preparation_s = 5;

}  // namespace

void Resizer::add_descriptors(std::vector<int>& descriptors) const {
  if (next_) next_->add_descriptors(descriptors);
}

bool Resizer::are_willing(const Words& hosts) const {
  return std::ranges::all_of(hosts, [&](const std::string& host) {
    return roster_.find(host) != nullptr && roster_.find(host)->is_willing();
  });
}

void Resizer::judge(const Attempt& current, History& history) {
  if (current.is_pausing() || stop_signal() != 0) return;
  const auto& [cause, is_certain] = current.outcome().obstacle();
  history.was_resumable |= cause.empty();
  const bool is_overdue = urgent_since_ && seconds_since(*urgent_since_) > recovery_.grace_s;
  is_hopeless_ = is_certain || (!history.was_resumable && (current.outcome().has_stepped() || is_overdue));
  const bool is_known = is_hopeless_ || (!history.was_resumable && current.age_s() > program_start_s);
  obstacle_ = is_known ? "the job cannot resume with other hosts, since " + cause : "";
}

void Resizer::name_heir(Attempt& current) const {
  const bool hands_over = current.job().is_handed_over_on(stop_signal());
  if (stop_signal() != 0 && !hands_over) return;
  for (const Node& node : current.job().cluster.ranks) {
    if (node.role != Role::worker || !are_willing({node.listed_host()}) || (hands_over && node.host == this_host))
      continue;
    return current.name_heir(node.index);
  }
}

Resizer::Departures Resizer::note_departures(const Attempt& current) {
  Departures found;
  found.has_signal = recovery_.is_elastic() && !current.outcome().signalled_hosts().empty();
  if (found.has_signal) {
    for (const std::string& host : current.outcome().signalled_hosts()) roster_.note_signal(host);
  }
  found.has_leaver = found.is_urgent = found.has_signal;
  for (const Roster::Entry& entry : roster_.entries()) {
    if (!entry.is_member) continue;
    found.has_leaver |= !entry.is_willing();
    found.is_urgent |= entry.candidate.presence == Presence::leaving;
    found.has_loss |= entry.candidate.presence == Presence::absent;
  }
  if (found.is_urgent && !urgent_since_) urgent_since_ = Clock::now();
  return found;
}

void Resizer::tend(Attempt& current, History& history) {
  const Departures departures = note_departures(current);
  judge(current, history);
  if (departures.is_urgent || current.is_pausing() || stop_signal() != 0) name_heir(current);
  const bool is_failing = (!current.is_sound() || departures.has_loss) && !current.has_paused();
  const bool is_ending = is_failing || stop_signal() != 0;
  tend_next(/*is_needless=*/is_ending || !obstacle_.empty());
  if (is_ending) return;
  if (obstacle_.empty()) return advance(current, history, departures);
  if (!departures.is_urgent || departures.has_signal || !is_hopeless_) return;
  log_.say(fmt::format("the whole job stops, and not just the task that got the signal: {}", obstacle_));
  note_tasks_signal(SIGTERM);
}

void Resizer::advance(Attempt& current, const History& history, const Departures& departures) {
  if (current.has_paused() && next_ && !is_abandoned_) next_->release(current.outcome().saved());
  if (check_.valid() && check_.wait_for(std::chrono::seconds(0)) == std::future_status::ready) end_check();
  const bool may_pause = departures.has_leaver ? history.was_resumable || departures.has_signal
                                               : current.outcome().obstacle().cause.empty();
  if (!may_pause) return;

  const Words wanted = roster_.wanted();
  const bool is_due = departures.has_leaver || (wanted != roster_.members() && roster_.has_settled());
  const bool can_prepare = roster_.are_enough(wanted) && !has_given_up_;
  if (is_due && can_prepare && !check_.valid() && !next_ && !current.outcome().workers_have_ended())
    begin_check(wanted, history);

  const bool has_next = next_ && !is_abandoned_;
  const double patience_s = departures.has_signal ? 0 : std::min(urgent_preparation_s, recovery_.grace_s / 4.0);
  if ((has_next && (next_->outcome().all_ready() || next_->age_s() > preparation_s)) ||
      (urgent_since_ && (!can_prepare || seconds_since(*urgent_since_) >= patience_s))) {
    ask_to_pause(current, has_next ? hosts_ : wanted);
  }
}

void Resizer::ask_to_pause(Attempt& current, const Words& hosts) const {
  if (current.is_pausing()) return current.ask_to_pause(/*can_wait=*/!urgent_since_);
  Words joining = hosts;
  Words leaving = roster_.members();
  std::erase_if(joining, [&](const std::string& host) { return roster_.find(host)->is_member; });
  std::erase_if(leaving, [&](const std::string& host) { return is_among(hosts, host); });
  log_.say(fmt::format("saving, to go on{}{}{}", joining.empty() ? "" : " with " + roster_.names_of(joining),
                       joining.empty() || leaving.empty() ? "" : ", and",
                       leaving.empty() ? "" : " without " + roster_.names_of(leaving)));
  name_heir(current);
  current.ask_to_pause(/*can_wait=*/!urgent_since_);
}

void Resizer::tend_next(bool is_needless) {
  if (!next_) return;
  next_->tend();
  if (next_->is_released()) return;
  const bool has_failed = !next_->is_sound() || next_->is_over() || !next_->outcome().signalled_hosts().empty();
  if (!is_abandoned_ && (is_needless || has_failed || !are_willing(hosts_))) {
    is_abandoned_ = true;
    if (has_failed && !is_needless && are_willing(hosts_)) {
      const std::optional<Failure> failure = next_->failure();
      const std::string cause = failure ? failure->cause : "its ranks have ended before their start";
      std::map<std::string, std::string> culprits;
      if (failure && failure->failed_rank >= 0)
        culprits[next_->job().cluster.ranks.at(failure->failed_rank).listed_host()] = cause;
      give_up(culprits, cause);
    }
    next_->abandon();
  }
  if (next_->is_over()) next_.reset();
}

void Resizer::begin_check(const Words& hosts, const History& history) try {
  hosts_ = hosts;
  log_.note("preparing to go on with " + roster_.names_of(hosts));
  JobSpec job = pool_.job_on(hosts, history);
  job.is_held = job.has_other_hosts = true;
  check_ = std::async(std::launch::async, &Starter::check, &starter_, std::move(job));
} catch (const Error& error) {
  give_up({}, error.what());
}

void Resizer::end_check() try {
  JobSpec job = check_.get();
  if (!are_willing(hosts_)) return;
  next_ = starter_.start(std::move(job));
  is_abandoned_ = false;
} catch (const UnfitHosts& unfit) {
  std::map<std::string, std::string> culprits;
  for (const auto& [host, text, is_silence] : unfit.problems) {
    culprits.emplace(host, text);
    const Roster::Entry* const entry = roster_.find(host);
    if (is_silence && (entry == nullptr || !entry->is_member)) pool_.miss(host, text);
  }
  const HostProblem& first = unfit.problems.front();
  give_up(culprits, fmt::format("{}: {}", roster_.names_of({first.host}), first.text));
} catch (const Error& error) {
  give_up({}, error.what());
}

void Resizer::give_up(const std::map<std::string, std::string>& culprits, const std::string& cause) {
  if (stop_signal() != 0) return;
  Words newcomers = hosts_;
  std::erase_if(newcomers, [&](const std::string& host) {
    return roster_.find(host) == nullptr || roster_.find(host)->is_member;
  });
  const auto is_culprit = [&](const std::string& host) { return culprits.contains(host); };
  if (std::ranges::any_of(newcomers, is_culprit)) std::erase_if(newcomers, std::not_fn(is_culprit));
  for (const std::string& host : newcomers) {
    const std::string& fault = is_culprit(host) ? culprits.at(host) : cause;
    if (fault != roster_.find(host)->fault) log_.say(fmt::format("{} waits: {}", roster_.names_of({host}), fault));
    roster_.set_back(host, fault);
  }
  if (!newcomers.empty()) return;
  log_.note("the resize has come to nothing: " + cause);
  has_given_up_ = urgent_since_.has_value();
  for (const std::string& host : roster_.members()) {
    if (roster_.find(host)->is_dropped) roster_.pardon(host, cause);
  }
}

std::unique_ptr<Attempt> Resizer::take_next(Words& hosts, const History& history) {
  if (check_.valid()) end_check();
  std::unique_ptr<Attempt> next;
  if (next_ && !is_abandoned_ && (next_->is_released() || (next_->is_sound() && are_willing(hosts_)))) {
    next = std::move(next_);
    next->release(history.saved);
    hosts = hosts_;
  }
  cancel();
  return next;
}

void Resizer::cancel() {
  if (next_) next_->abandon();
  for (; next_ && !next_->is_over(); next_->tend()) {
    std::vector<int> descriptors;
    next_->add_descriptors(descriptors);
    wait_readable(descriptors, 0.1);
  }
  next_.reset();
  check_ = {};  // This waits for its thread.
  urgent_since_.reset();
  has_given_up_ = false;
}

}  // namespace poseidon::launcher
