#include "launcher/supervise/outcome.h"

#include <fmt/core.h>

#include <algorithm>

#include "launcher/os/stop_signal.h"

namespace poseidon::launcher {
namespace {

/// Open MPI 4 and 5 make a rank exit with these when a peer's connection breaks. That news can overtake the peer's own.
bool may_be_mpis_abort(const Exit& exit) { return exit.status == 255 || exit.status == 14; }

/// What a command that got a stop signal may end with.
bool is_signals_doing(const Exit& exit) { return exit.ok() || stop_signal_in(exit) != 0; }

}  // namespace

Outcome::Outcome(const JobSpec& job) : workers_(job.cluster.count(Role::worker)), saved_(job.history.saved) {
  for (const Node& node : job.cluster.ranks) ranks_.push_back({node, job.workload.logs});
}

void Outcome::note(const Json& event) {
  Rank& rank = ranks_.at(event.at("rank"));
  if (!rank.exit) rank.state = event.value("state", rank.state);
  if (rank.node.role == Role::worker && rank.state != SessionState::none && opener_ == nullptr) opener_ = &rank;
  rank.tail = event.value("tail", rank.tail);
  heeds_stop_ |= event.value("heeds", false);

  const std::string kind = event.at("event");
  if (kind == "started") {
    rank.hostname = event.at("hostname");
    rank.logs = event.value("logs", rank.logs);
    ++talking_;
  } else if (kind == "status") {
    rank.address = event.at("report").at("address");
    has_stepped_ |= event.at("report").at("step") > 0;
  } else if (kind == "ready") {
    ++ready_;
  } else if (kind == "obstacle") {
    obstacle_ = event.at("obstacle");
  } else if (kind == "cause") {
    rank.cause = event.at("text");
    rank.culprit = event.value("culprit", -1);
    if (rank.state == SessionState::failed) note_sign(Sign::error, rank);
  } else if (kind == "ended" && !rank.exit) {
    note_end(rank, event);
  } else if (kind == "stopped") {
    rank.stopped = true;
    if (!failure()) note_sign(Sign::stop, rank);
  } else if (kind == "signal") {
    if (!failure()) signalled_hosts_.insert(rank.node.listed_host());
    if (ranks_signal_.number == 0 && !failure()) ranks_signal_ = {event.at("signal"), name(rank)};
  } else if (kind == "asked") {
    rank.has_answered = true;
  } else if (kind == "saved") {
    saved_ = event.at("saved");
    has_saved_in_stop_ = event.at("stopping");
    ++saves_;
  } else if (kind == "lost") {
    rank.is_over = true;
    signs_.emplace_back(Sign::loss, &rank);
  } else if (kind == "closed" && !rank.hostname.empty()) {
    --talking_;
    rank.is_over = true;
    if (!rank.exit && !rank.stopped) note_sign(Sign::vanishing, rank);
  }
}

void Outcome::note_sign(Sign sign, const Rank& rank) {
  if (!is_closed_) signs_.emplace_back(sign, &rank);
}

void Outcome::note_end(Rank& rank, const Json& event) {
  const Exit exit{event.value("status", 0), event.value("signal", 0)};
  rank.exit = exit;
  rank.step = event.value("step", std::int64_t{0});
  rank.was_signalled = event.value("signalled", false);
  was_cut_short_ |= rank.was_signalled || event.value("obeyed", false);
  // The keepers send signals too, once the job has failed.
  const bool is_consequence = rank.was_signalled && failure();
  ended_.push_back(&rank);
  const bool needed = ranks_.size() > 1 && rank.state != SessionState::none && rank.state != SessionState::closed;
  const bool is_fine = rank.was_signalled ? is_signals_doing(exit) : exit.ok();
  if (rank.state != SessionState::failed && !is_consequence && (!is_fine || needed)) {
    note_sign(needed && may_be_mpis_abort(exit) ? Sign::abort : Sign::crash, rank);
  }
}

std::string Outcome::describe(const Json& event) const {
  const std::string kind = event.at("event");
  if (kind == "status" || kind == "closed" || kind == "tail" || kind == "obstacle") return "";
  if (kind == "saved") return saves_ == 1 ? "the job has a checkpoint" : "";
  const Rank& rank = ranks_.at(event.at("rank"));
  const std::string news = kind == "ended" ? rank.exit->describe() : kind == "cause" ? rank.cause : kind;
  return fmt::format("{}: {}", name(rank), news);
}

std::optional<Failure> Outcome::failure() const {
  if (std::optional<Failure> found = absence()) return found;
  // A rank that died while its job was sound is the cause, however soon the others told of its loss.
  const auto is_death = [](const auto& sign) { return sign.first == Sign::crash || sign.first == Sign::vanishing; };
  const auto stop = std::ranges::find(signs_, Sign::stop, &std::pair<Sign, const Rank*>::first);
  if (const auto death = std::find_if(signs_.begin(), stop, is_death); death != stop) {
    return explain(death->first, *death->second);
  }
  // The runtime says more of a lost host than a lifeline can.
  const auto first = std::ranges::min_element(signs_, {}, [](const auto& sign) { return sign.first == Sign::loss; });
  if (first != signs_.end()) return explain(first->first, *first->second);
  for (const Rank* rank : ended_) {
    if (rank->state != SessionState::failed) continue;
    return blame(*rank, fmt::format("{} {} after its job had failed", name(*rank), rank->exit->describe()));
  }
  return std::nullopt;
}

std::optional<Failure> Outcome::crash_in_stop() const {
  for (const auto& [sign, rank] : signs_) {
    if (sign == Sign::crash && !is_signals_doing(*rank->exit)) return crash(*rank);
    if (sign == Sign::loss || sign == Sign::stop || sign == Sign::vanishing) return explain(sign, *rank);
  }
  return std::nullopt;
}

bool Outcome::workers_have_ended() const {
  return std::ranges::all_of(
      ranks_, [](const Rank& rank) { return rank.is_over || rank.hostname.empty() || rank.node.role == Role::server; });
}

bool Outcome::workers_did_without_session() const {
  return !any_opened() && std::ranges::all_of(ranks_, [](const Rank& rank) {
    return rank.node.role == Role::server || (rank.exit && rank.exit->ok());
  });
}

bool Outcome::ranks_have_ended() const {
  return std::ranges::all_of(ranks_, [](const Rank& rank) { return rank.is_over || rank.hostname.empty(); });
}

bool Outcome::all_answered() const {
  return std::ranges::all_of(ranks_, [](const Rank& rank) {
    return rank.has_answered || rank.exit || rank.hostname.empty() || rank.node.role == Role::server;
  });
}

Words Outcome::missing_hosts() const {
  Cluster missing;
  for (const Rank& rank : ranks_) {
    if (rank.hostname.empty()) missing.ranks.push_back(rank.node);
  }
  return missing.rank_hosts();
}

Words Outcome::lost_hosts() const {
  Cluster lost;
  for (const auto& [sign, rank] : signs_) {
    if (sign == Sign::loss) lost.ranks.push_back({.host = rank->node.listed_host()});
  }
  return lost.rank_hosts();
}

std::multimap<std::string, std::string> Outcome::aliases() const {
  std::multimap<std::string, std::string> found;
  for (const Rank& rank : ranks_)
    found.insert({{rank.hostname, rank.node.listed_host()}, {rank.address, rank.node.listed_host()}});
  return found;
}

std::optional<Failure> Outcome::absence() const {
  const auto is_absent = [](const Rank* rank) {
    return rank->exit->ok() && rank->state == SessionState::none && !rank->was_signalled;
  };
  const auto absent = std::ranges::find_if(ended_, is_absent);
  if (absent == ended_.end()) return std::nullopt;
  const Rank& rank = **absent;
  if (opener_ != nullptr) {
    return blame(rank, fmt::format("{} exited without opening a Poseidon session, while {} waited for it", name(rank),
                                   name(*opener_)));
  }
  if (workers_ == std::ssize(ranks_) || std::ranges::count_if(ended_, is_absent) < workers_) return std::nullopt;
  return Failure{
      "the command ended on every worker without opening a Poseidon session, so the servers had nothing to "
      "serve, and nothing was trained together. The program must call Poseidon's init, or make a Session",
      ""};
}

Failure Outcome::explain(Sign sign, const Rank& rank) const {
  if (sign == Sign::error) {
    const Rank& culprit = rank.culprit >= 0 ? ranks_.at(rank.culprit) : rank;
    Failure failure = blame(culprit, rank.cause);
    if (&culprit != &rank) failure.failed_rank = -1;  // It is late or has left. The others' tracebacks say for what.
    return failure;
  }
  if (sign == Sign::loss) return loss(rank);
  if (sign == Sign::vanishing) return blame(rank, "psd_run's process beside " + name(rank) + " was killed");
  if (sign != Sign::stop) return crash(rank);
  return {name(rank) + " was ended from outside: by SIGKILL, or because mpirun or one of its daemons had died", "", 1,
          true};
}

Failure Outcome::crash(const Rank& rank) const {
  const Exit& exit = *rank.exit;
  std::string cause = fmt::format("{} {}", name(rank), exit.describe());
  if (rank.step > 0) cause += fmt::format(" after step {}", rank.step);
  if (exit.ok()) cause += ", without closing its session";
  if (exit.code() == 128 + SIGKILL) cause += " (as when a host runs out of memory; see dmesg there)";
  // An error that the log goes on after has been handled.
  if (!rank.cause.empty() && (rank.tail.empty() || rank.tail.ends_with(rank.cause))) cause += ": " + rank.cause;
  Failure failure = blame(rank, cause);
  if (!exit.ok()) failure.status = exit.code();
  return failure;
}

Failure Outcome::loss(const Rank& first) const {
  const Words hosts = lost_hosts();
  if (hosts.size() == 1)
    return blame(first, name(first) + " is out of reach: its host is down, or cut off from this one");
  return {fmt::format("{} are out of reach; this host may be the one that is cut off", join(hosts, ", ")), ""};
}

Failure Outcome::blame(const Rank& rank, std::string cause) const {
  Failure failure{std::move(cause), ""};
  failure.failed_rank = static_cast<int>(&rank - ranks_.data());
  const std::string& log = failure.log =
      fmt::format("{} on {}", shell_quote(rank.logs + '/' + log_name(rank.node)), rank.hostname);
  failure.last_lines = rank.tail.empty()
                           ? "the log is " + log
                           : fmt::format("the last lines of {}:\n  | {}", log, join(split(rank.tail, '\n'), "\n  | "));
  return failure;
}

std::string Outcome::name(const Rank& rank) {
  const std::string& listed = rank.node.host;
  return fmt::format("{} {} on {}{}", name_of(rank.node.role), rank.node.index, rank.hostname,
                     listed == rank.hostname || listed == this_host ? "" : " (" + listed + ')');
}

}  // namespace poseidon::launcher
