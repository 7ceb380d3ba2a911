#include "launcher/outcome.h"

#include <fmt/core.h>

#include <algorithm>

namespace poseidon::launcher {
namespace {

/// mpirun takes two seconds to end the other ranks once one has exited.
constexpr double abort_s = 3;
/// The runtime leaves a program up to six seconds after a failure, in which it may save its work.
constexpr double failure_s = 6.5;
constexpr double exit_s = 10;

}  // namespace

Outcome::Outcome(const Cluster& cluster, std::string logs)
    : logs_(std::move(logs)), workers_(cluster.count(Role::worker)) {
  for (const Node& node : cluster.ranks) ranks_.push_back({node});
}

void Outcome::note(const Fields& event) {
  const auto number = static_cast<std::size_t>(event.number("rank"));
  if (number >= ranks_.size()) return;
  Rank& rank = ranks_[number];
  const std::string kind = event.text("event");
  if (kind == "lost") return lost_.push_back(&rank);
  any_stopped_ = any_stopped_ || kind == "stopped";
  if (!rank.exit) rank.state = static_cast<SessionState>(event.number("state"));
  if (rank.node.role == Role::worker && rank.state != SessionState::none && opener_ == nullptr) opener_ = &rank;
  if (kind == "started") rank.hostname = event.text("hostname");
  if (kind == "tail") rank.tail = (event.has("continued") ? rank.tail : "") + event.text("text");
  if (kind == "cause") {
    if (rank.cause.empty()) explained_.push_back(&rank);
    rank.cause = event.text("text");
  }
  if (kind == "ended" && !rank.exit) {
    rank.exit = {static_cast<int>(event.number("status")), static_cast<int>(event.number("signal"))};
    rank.step = event.number("step");
    ended_.push_back(&rank);
  }
}

std::string Outcome::describe(const Fields& event) const {
  const auto number = static_cast<std::size_t>(event.number("rank"));
  const std::string kind = event.text("event");
  if (number >= ranks_.size() || kind == "tail") return "";
  const Rank& rank = ranks_[number];
  const std::string news = kind == "ended" ? rank.exit->describe() : kind == "cause" ? rank.cause : kind;
  return fmt::format("{}: {}", name(rank), news);
}

std::optional<double> Outcome::patience_s() const {
  const auto has_failed = [](const Rank* rank) { return rank->state == SessionState::failed; };
  if (absence()) return 0;
  if (std::ranges::any_of(ended_, [&](const Rank* rank) { return has_crashed(*rank) || has_failed(rank); }))
    return abort_s;
  if (any_stopped_ || !lost_.empty()) return abort_s;
  if (std::ranges::any_of(explained_, has_failed)) return failure_s;
  return all_ended() ? std::optional(exit_s) : std::nullopt;
}

std::optional<Failure> Outcome::failure() const {
  // A rank that crashed while its job was sound is the cause, whatever the others made of its loss.
  for (const auto find : {&Outcome::absence, &Outcome::first_crash, &Outcome::first_error, &Outcome::loss}) {
    if (std::optional<Failure> found = (this->*find)()) return found;
  }
  for (const Rank* rank : ended_) {
    if (rank->state == SessionState::failed)
      return blame(*rank, fmt::format("{} {} after its job had failed", name(*rank), rank->exit->describe()));
  }
  return std::nullopt;
}

Words Outcome::missing_hosts() const {
  Cluster missing;
  for (const Rank& rank : ranks_) {
    if (rank.hostname.empty()) missing.ranks.push_back(rank.node);
  }
  return missing.rank_hosts();
}

bool Outcome::has_crashed(const Rank& rank) const {
  const bool needed = ranks_.size() > 1 && rank.state != SessionState::none && rank.state != SessionState::closed;
  return rank.state != SessionState::failed && (!rank.exit->ok() || needed);
}

std::optional<Failure> Outcome::first_crash() const {
  const Rank* first = nullptr;
  for (const Rank* rank : ended_) {
    // Open MPI makes a rank exit when a peer's connection breaks, and that news can overtake the peer's own.
    if (has_crashed(*rank) && (first == nullptr || (first->exit->status == 255 && rank->exit->status != 255)))
      first = rank;
  }
  if (first == nullptr) return std::nullopt;
  if (!first->cause.empty() && first->exit->signal == 0)
    return blame(*first, fmt::format("{}: {}", name(*first), first->cause));
  std::string cause = fmt::format("{} {}", name(*first), first->exit->describe());
  if (first->step > 0) cause += fmt::format(" after step {}", first->step);
  if (first->exit->ok()) cause += ", without closing its session";
  if (first->exit->code() == 128 + SIGKILL) cause += " (as when a host runs out of memory; see dmesg there)";
  return blame(*first, cause);
}

std::optional<Failure> Outcome::first_error() const {
  const auto reporter = std::ranges::find(explained_, SessionState::failed, &Rank::state);
  if (reporter == explained_.end()) return std::nullopt;
  // The runtime's errors open with the rank at fault, which need not be the one that tells.
  const std::string& cause = (*reporter)->cause;
  const auto culprit = std::ranges::find_if(ranks_, [&](const Rank& rank) {
    return cause.starts_with(fmt::format("{} {} on ", name_of(rank.node.role), rank.node.index));
  });
  return blame(culprit != ranks_.end() ? *culprit : **reporter, cause);
}

std::optional<Failure> Outcome::absence() const {
  const auto is_absent = [](const Rank* rank) { return rank->exit->ok() && rank->state == SessionState::none; };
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

std::optional<Failure> Outcome::loss() const {
  if (lost_.empty()) return std::nullopt;
  Cluster lost;
  for (const Rank* rank : lost_) lost.ranks.push_back(rank->node);
  const Words hosts = lost.rank_hosts();
  if (hosts.size() == 1) {
    return blame(*lost_.front(), name(*lost_.front()) + " is out of reach: its host is down, or cut off from this one");
  }
  return Failure{fmt::format("{} are out of reach; this host may be the one that is cut off", join(hosts, ", ")), ""};
}

Failure Outcome::blame(const Rank& rank, std::string cause) const {
  Failure failure{std::move(cause), "", rank.exit && !rank.exit->ok() ? rank.exit->code() : 1};
  const std::string log = fmt::format("{} on {}", shell_quote(logs_ + '/' + log_name(rank.node)), rank.hostname);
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
