#include "launcher/members/host_pool.h"

#include <algorithm>

#include "launcher/net/network.h"

namespace poseidon::launcher {
namespace {

/// Each takes an ssh process and four descriptors.
constexpr int knocks_at_once = 128;
constexpr double shortest_knock_pause_s = 1;
/// sshd bans a caller whose logins fail more often.
constexpr double longest_knock_pause_s = 30;

}  // namespace

HostPool::HostPool(JobSpec job, Environment environment) : job_(std::move(job)), environment_(std::move(environment)) {
  const bool is_elastic = job_.recovery.is_elastic();
  for (const Node& node : job_.cluster.ranks) {
    Candidate& candidate = enter(node.host, is_elastic ? Presence::awaited : Presence::present).candidate;
    candidate.is_needed = !is_elastic;
    candidate.workers += int{node.role == Role::worker};
  }
}

HostPool::Host& HostPool::enter(const std::string& name, Presence presence) {
  const bool is_this = name == this_host;
  const Candidate candidate{name, is_this ? job_.hostname : name, 0, is_this ? Presence::present : presence};
  return hosts_.try_emplace(name, Host{candidate}).first->second;
}

std::vector<Candidate> HostPool::look() {
  auto knocks = std::ranges::count_if(hosts_, [](const auto& entry) { return entry.second.knock != nullptr; });
  std::vector<Candidate> candidates;
  for (const std::string& name : job_.cluster.rank_hosts()) {
    Host& host = hosts_.at(name);
    if (host.is_dismissed) continue;
    knocks -= int{host.knock != nullptr};
    if (host.candidate.presence != Presence::present) tend_knock(host, knocks < knocks_at_once);
    knocks += int{host.knock != nullptr};
    candidates.push_back(host.candidate);
  }
  return candidates;
}

void HostPool::tend_knock(Host& host, bool may_start) {
  constexpr int ssh_failed = 255;
  Candidate& candidate = host.candidate;
  if (!host.knock) {
    if (!may_start || seconds_since(host.since) < host.pause_s) return;
    host.knock = std::make_unique<RemoteCommand>(job_.login, candidate.host, Words{"true"}, environment_);
    host.since = Clock::now();
  }
  if (!host.knock->listen() && seconds_since(host.since) < login_patience_s) return;
  // If anything else is wrong with the host, the preflight says what.
  const std::optional<Exit> exit = host.knock->exit();
  const bool answers = exit && exit->signal == 0 && exit->status != ssh_failed;
  candidate.presence = answers ? Presence::present : Presence::absent;
  if (!exit || exit->signal == 0) candidate.absence = answers ? "" : host.knock->explain_silence();
  host.pause_s = answers ? 0 : std::clamp(1.5 * host.pause_s, shortest_knock_pause_s, longest_knock_pause_s);
  host.knock.reset();
  host.since = Clock::now();
}

JobSpec HostPool::job_on(const Words& hosts, const History& history) {
  JobSpec job = job_;
  job.history = history;
  keep_hosts(job, hosts);
  const std::string& master = job.cluster.master;
  if (master != this_host && (hosts_.contains(master) ? !is_among(hosts, master) : has_lost_master_)) {
    job.cluster.master = this_host;
    job.has_master_ip = false;
  }
  if (!job.has_master_ip) job.master.host = JobSpec().master.host;  // The preflight finds one for other hosts.
  return job;
}

bool HostPool::miss(const std::string& host, const std::string& cause) {
  if (!hosts_.contains(host))  // It has only the master.
    return job_.recovery.is_elastic() && host == job_.cluster.master && !std::exchange(has_lost_master_, true);
  Host& missed = hosts_.at(host);
  if (missed.candidate.is_needed || host == this_host) return false;
  missed.candidate.presence = Presence::absent;
  missed.candidate.absence = cause;
  missed.since = Clock::now();
  missed.pause_s = std::max(missed.pause_s, shortest_knock_pause_s);
  return true;
}

void HostPool::dismiss(const std::string& host) {
  hosts_.at(host).is_dismissed = true;
  hosts_.at(host).knock.reset();
}

Words HostPool::add(const Words& names) {
  constexpr double lookup_s = 2;
  Words hosts;
  for (const std::string& name : names) hosts.push_back(parse_host({.text = name}));
  Cluster added = cluster_of(hosts, std::vector(hosts.size(), Role::worker));
  const std::set<std::string> own = own_names_among(added.rank_hosts(), lookup_s);
  for (Node& node : added.ranks) node.host = own.contains(node.host) ? this_host : node.host;
  hosts = added.rank_hosts();
  // One that has been listed before keeps its ranks.
  std::erase_if(added.ranks, [&](const Node& node) { return hosts_.contains(node.host); });
  for (const Node& node : added.ranks) {
    job_.cluster.ranks.push_back(node);
    ++enter(node.host, Presence::awaited).candidate.workers;
  }
  for (const std::string& name : hosts) {
    Host& host = hosts_.at(name);
    const bool was_dismissed = std::exchange(host.is_dismissed, false);
    if (was_dismissed) host.candidate.is_needed = false;
    if (name == this_host || (!was_dismissed && host.candidate.presence == Presence::present)) continue;
    host.candidate.presence = Presence::awaited;
    host.knock.reset();  // The user may have mended the host since this one began.
    host.pause_s = 0;
  }
  return hosts;
}

}  // namespace poseidon::launcher
