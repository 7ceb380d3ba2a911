#include "runtime/progress/liveness.h"

#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "core/base/serialize.h"
#include "core/keeper/status_page.h"
#include "core/settings/config.h"
#include "core/transport/tree.h"

namespace poseidon {
namespace {

constexpr double settle_s = 2;
/// psd_run tells all ranks at once, and one that has died sends no notice.
constexpr double settle_when_told_s = 0.25;
constexpr double longest_beat_s = 1;
constexpr double beats_per_timeout = 6;

}  // namespace

Liveness::Liveness(Transport& transport, std::function<double()> recovery_s, std::function<std::string()> activity)
    : transport_(transport),
      wires_recovery_s_(std::move(recovery_s)),
      activity_(std::move(activity)),
      peers_(transport.size()),
      timeout_s_(Config().timeout_s),
      settle_s_(settle_s) {
  for (int rank = 0; rank < transport.size(); ++rank) {
    names_.push_back(fmt::format("rank {}", rank));
    if (rank != transport.rank()) others_.push_back(rank);
  }
  neighbours_ = others_;
  transport.listen(liveness_channel, [this](int rank, ConstBytes payload) { hear(rank, payload); });
}

void Liveness::set_ranks(std::vector<std::string> names, std::vector<int> hosts) {
  names_ = std::move(names);
  hosts_ = std::move(hosts);
  const Branch branch = branch_of(transport_.rank(), hosts_, std::vector<int>(hosts_.size()));
  neighbours_ = branch.upper;
  neighbours_.insert(neighbours_.end(), branch.children.begin(), branch.children.end());
  for (Peer& peer : peers_) peer.silent_s = 0;
}

void Liveness::tell(const std::vector<int>& ranks, Kind kind, const Notice& notice) {
  if (self().left) return;
  const ByteString payload = serialize(std::tuple(kind, self().activity, notice));
  for (const int rank : ranks) transport_.send_control(rank, {liveness_channel}, payload);
}

void Liveness::hear(int rank, ConstBytes payload) {
  const auto [kind, activity, notice] = deserialize<std::tuple<Kind, std::string, Notice>>(payload);
  Peer& peer = peers_[rank];
  peer.activity = activity;
  if (is_remote(rank)) remote_silent_s_ = 0;
  if (kind == Kind::question) tell({rank}, Kind::heartbeat, {});
  peer.finished |= kind == Kind::finished;
  peer.left |= kind == Kind::left;
  if (kind != Kind::notice) return;
  peer.notice = notice;
  // Whoever notices a silence first, the chief reports it: the reporter's exit ends a job under a bare mpirun.
  fail(notice.fault == Fault::silence ? Fault::silence : Fault::none, notice.cause, notice.culprit);
}

void Liveness::tick(Clock::time_point now) {
  heed_keeper();
  if (phase_ == Phase::running) {
    const double interval_s = std::min(longest_beat_s, timeout_s_ / beats_per_timeout);
    const double elapsed_s = seconds_between(last_beat_, now);
    if (elapsed_s < interval_s) return;
    last_beat_ = now;
    // A long gap means that this process stood still, as when a whole job is suspended. That is not the peers' silence.
    beat(std::min(elapsed_s, 2 * interval_s));
  } else if (phase_ == Phase::failing) {
    const bool all_know = std::ranges::all_of(peers_, [](const Peer& peer) { return peer.notice || peer.left; });
    const bool quiet = all_know && transport_.drained();
    // A GPU goes on writing to the buffers until NCCL's abort is over.
    const bool gpu_is_busy = transport_.completion_queue() != nullptr && !transport_.completion_queue()->has_stopped();
    if (quiet || seconds_between(failed_at_, now) > settle_s_ + (gpu_is_busy ? timeout_s_ : 0)) settle(quiet);
  }
}

void Liveness::heed_keeper() {
  const std::optional<std::string> cause = own_status_page().failure_elsewhere();
  if (!cause || settle_s_ == settle_when_told_s || phase_ == Phase::failed) return;
  settle_s_ = settle_when_told_s;
  fail_if_silent(timeout_s_);  // That says more than psd_run can.
  fail(Fault::none, *cause);
}

void Liveness::beat(double elapsed_s) {
  for (const int rank : neighbours_) {
    Peer& peer = peers_[rank];
    if (peer.left) continue;
    const std::uint64_t packets = transport_.packets_from(rank);
    peer.silent_s = std::exchange(peer.packets, packets) != packets ? 0 : peer.silent_s + elapsed_s;
  }
  const double silent_s = std::ranges::max_element(peers_, {}, &Peer::silent_s)->silent_s;
  // This rank's notice may come too late to say what it was waiting for.
  self().activity = silent_s > 0 ? activity_() : "";
  tell(neighbours_, Kind::heartbeat, {});
  remote_silent_s_ += elapsed_s;
  if (remote_neighbours_are_silent(timeout_s_ / 4)) ask_other_hosts();

  // An outage that ends just in time is over only at TCP's next try, and the heartbeat after that.
  if (silent_s == 0) {
    recovery_s_ = 0;
  } else if (const double pause_s = silent_s < timeout_s_ ? wires_recovery_s_() : 0; pause_s > 0) {
    recovery_s_ = std::max(recovery_s_, pause_s + longest_beat_s);
  }
  fail_if_silent(timeout_s_ + recovery_s_);
}

void Liveness::fail_if_silent(double limit_s) {
  const auto silent = std::ranges::find_if(peers_, [&](const Peer& peer) { return peer.silent_s >= limit_s; });
  if (silent == peers_.end()) return;
  const std::string& me = name(transport_.rank());
  const auto rank = static_cast<int>(silent - peers_.begin());
  if (is_cut_off()) {
    return fail(Fault::silence,
                fmt::format("{} has heard from no other host for {:g} s ('timeout'): it is cut off", me, timeout_s_),
                transport_.rank());
  }
  fail(Fault::silence,
       fmt::format("{} has been silent for {:g} s ('timeout'): it has died, is stopped, or is cut off "
                   "from {}",
                   name(rank), timeout_s_, me),
       rank);
}

bool Liveness::remote_neighbours_are_silent(double limit_s) const {
  bool has_any = false;
  for (const int rank : neighbours_) {
    if (!is_remote(rank) || peers_[rank].left) continue;
    if (peers_[rank].silent_s < limit_s) return false;
    has_any = true;
  }
  return has_any;
}

/// A rank has neighbours on few hosts, so their silence does not say on which side the fault is.
void Liveness::ask_other_hosts() {
  for (const std::vector<int>& ranks : group_by(hosts_)) {
    const int leader = ranks.front();
    if (is_remote(leader) && std::ranges::count(neighbours_, leader) == 0) tell({leader}, Kind::question, {});
  }
}

/// If several hosts fall silent together and no other is heard, the fault is on this side.
bool Liveness::is_cut_off() const {
  std::set<int> remote_hosts;
  for (const int rank : others_) {
    if (is_remote(rank) && !peers_[rank].left) remote_hosts.insert(hosts_[rank]);
  }
  return remote_hosts.size() > 1 && remote_silent_s_ >= timeout_s_ / 2 && remote_neighbours_are_silent(timeout_s_ / 2);
}

void Liveness::fail(Fault fault, std::string cause, int culprit) {
  std::optional<Notice>& mine = self().notice;
  if (mine) {
    if (mine->fault != Fault::unexplained || fault != Fault::error) return;
    mine->fault = fault;
    mine->cause = cause;
    if (must_report_) verdict_.cause = std::move(cause);
    return;
  }
  mine = {fault, std::move(cause), culprit};
  self().activity = activity_();
  phase_ = Phase::failing;
  own_status_page().state = SessionState::failed;
  failed_at_ = Clock::now();
  transport_.cancel();
  tell(others_, Kind::notice, *mine);
}

void Liveness::give_up() {
  if (phase_ == Phase::failing) settle(false);
  wire_usable_ = false;
}

void Liveness::settle(bool wire_usable) {
  phase_ = Phase::failed;
  wire_usable_ = wire_usable;
  transport_.executor().clear();

  const auto origin =
      std::ranges::find_if(peers_, [](const Peer& peer) { return peer.notice && peer.notice->fault != Fault::none; });
  verdict_ = origin != peers_.end() ? *origin->notice : *self().notice;
  const auto waiter = std::ranges::find_if(
      peers_, [&](const Peer& peer) { return !peer.activity.empty() && (peer.notice || peer.silent_s < timeout_s_); });
  if (verdict_.fault == Fault::silence && waiter != peers_.end()) verdict_.cause += "; " + waiter->activity;

  const StatusPage& page = own_status_page();
  is_reporter_ = origin != peers_.end() ? &*origin == &self() : !page.failure_elsewhere();
  // Workers that get a signal from psd_run leave one by one. That is no error, and psd_run has the last word.
  const bool is_signals_doing = page.has_keeper && page.stop_is_requested && !page.heeds_stop;
  must_report_ = is_reporter_ && !(is_signals_doing && (fault() == Fault::error || fault() == Fault::finished));
  if (verdict_.fault != Fault::unexplained || !wire_usable) report();
}

void Liveness::report() {
  if (std::exchange(must_report_, false)) log_error(verdict_.cause, verdict_.culprit);
}

void Liveness::finish() {
  transport_.roll_calls().tell_of_presence();
  tell(others_, Kind::finished, {});
  self().finished = true;
}

std::vector<int> Liveness::unfinished_peers() const {
  std::vector<int> ranks;
  for (int rank = 0; rank < transport_.size(); ++rank) {
    if (!peers_[rank].finished) ranks.push_back(rank);
  }
  return ranks;
}

void Liveness::leave() {
  tell(others_, Kind::left, {});
  self().left = true;
  neighbours_ = others_;  // Those who watched for this rank have left too, and can send no notice.
}

bool Liveness::all_left() const { return std::ranges::all_of(peers_, &Peer::left); }

}  // namespace poseidon
