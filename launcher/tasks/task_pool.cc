#include "launcher/tasks/task_pool.h"

#include <fmt/core.h>

#include <algorithm>

#include "launcher/os/stop_signal.h"

namespace poseidon::launcher {
namespace {

constexpr double search_interval_s = 1;
constexpr double announcement_interval_s = 0.5;
/// The step of the last checkpoint is passed on no more often.
constexpr double saved_interval_s = 5;

}  // namespace

std::vector<Candidate> TaskPool::look() {
  tasks_ = server_.tasks();
  const bool is_elastic = job_.recovery.is_elastic();
  if (!is_elastic && tasks_.size() + 1 < rendezvous_.tasks.size()) server_.listen(/*for_more=*/true);
  std::vector<Candidate> candidates;
  for (std::size_t rank = 0; rank < rendezvous_.tasks.size(); ++rank) {
    const bool is_me = rank == rendezvous_.me;
    const auto task = tasks_.find(rank);
    const int own_workers = rendezvous_.node_workers.contains(rank) ? rendezvous_.node_workers.at(rank) : 0;
    const int workers = std::max(task != tasks_.end() ? task->second.workers : own_workers, 1);
    const Presence presence = is_me                     ? Presence::present
                              : task == tasks_.end()    ? Presence::absent
                              : task->second.is_leaving ? Presence::leaving
                                                        : Presence::present;
    candidates.push_back({rendezvous_.host_of(rank), rendezvous_.tasks[rank],
                          rendezvous_.roles[rank] == Role::worker ? workers : 0, presence, is_me || !is_elastic});
  }
  announce();
  return candidates;
}

/// Those who come later know only the meeting. And a chief that has been cut off may still be leading a job of its own.
void TaskPool::announce() {
  if (term_ == 0 || seconds_since(announced_at_) < announcement_interval_s || !server_.leads()) return;
  announced_at_ = Clock::now();
  if (announcement_.valid() && announcement_.wait_for(std::chrono::seconds(0)) != std::future_status::ready) return;
  if (rendezvous_.address && term_ == 1) return;
  announcement_ = std::async(std::launch::async, [this, known = server_.succession(), former = former_]() mutable {
    client_.announce(known, former);
    server_.learn(known);
    if (!rendezvous_.address && server_.leads() && RendezvousFile::read(rendezvous_.folder) != seat_.address)
      seat_.address.post(rendezvous_.folder);
  });
}

void TaskPool::look_for_chief() {
  Succession known = server_.succession();
  std::string obstacle;
  std::optional<TlsConnection> chief = client_.try_to_join(known, server_.standing(), obstacle);
  server_.learn(known);
  searched_at_ = Clock::now();
  if (chief) throw Superseded{std::make_shared<TlsConnection>(std::move(*chief))};
}

std::string TaskPool::obstacle_to_start(bool are_enough, History& history) {
  if (!job_.recovery.is_elastic() || (are_enough && server_.leads())) return {};
  const auto has_quorum = [&](const Succession& known) {
    Words present{seat_.task};
    for (const auto& [rank, task] : server_.tasks()) present.push_back(task.seat.task);
    const bool replaces_chief = known.term > 0 && !rendezvous_.takes_any_index && known.seats[0].rank == rendezvous_.me;
    return replaces_chief || known.is_quorum(present);
  };
  if ((are_enough && has_quorum(server_.succession())) || seconds_since(searched_at_) > search_interval_s)
    look_for_chief();
  if (server_.leads()) return {};
  const Succession known = server_.succession();
  if (!has_quorum(known))
    return "The chief is out of reach, and so are at least half of the job's tasks, itself among them";
  if (!are_enough) return {};
  if (server_.tasks().size() < tasks_.size()) return "A task has just gone";

  if (known.term > 0) {
    history = known.history;
    former_ = known.chief_has_left || known.chief_is_dead ? RendezvousFile() : known.seats[0].address;
    history.restarts += int{!known.chief_has_left};
    log_.say(fmt::format("{} leads the job from now on", rendezvous_.tasks[rendezvous_.me]));
  }
  term_ = known.term + 1;
  members_.clear();
  for (const auto& [rank, task] : tasks_) members_.push_back(rendezvous_.host_of(rank));
  server_.publish(succession_now(history), /*begins=*/true);
  return {};
}

JobSpec TaskPool::job_on(const Words& hosts, const History& history) {
  JobSpec job = job_;
  job.history = history;
  std::map<std::string, std::string> machines{{this_host, own_hostname()}};
  for (const auto& [rank, task] : tasks_) {
    if (task.workers > 0) job.rendezvous->node_workers[rank] = task.workers;
    machines[rendezvous_.host_of(rank)] = task.seat.address.hostname;
  }
  job.cluster = job.rendezvous->cluster();
  for (Node& node : job.cluster.ranks) node.machine = machines[node.host];
  keep_hosts(job, hosts);
  job.login.ssh = {"psd_run", "@login", std::to_string(server_.port())};
  if (job_.recovery.is_elastic()) return job;
  tell("all tasks have come");
  server_.listen(/*for_more=*/false);
  return job;
}

void TaskPool::begin(const JobSpec& job) {
  has_started_ = true;
  server_.take_lost_task();
  std::map<std::string, Words> logs;
  for (const Node& node : job.cluster.ranks) logs[node.host].push_back(log_name(node));
  for (const auto& [rank, task] : tasks_) server_.tell(rank, {{"logs", logs[rendezvous_.host_of(rank)]}});
}

Succession TaskPool::succession_now(const History& history) const {
  Succession succession{
      term_, {seat_}, history, {job_.recovery, job_.config.given, job_.forwarded, job_.defaults, job_.replaces_ddp}};
  succession.seats[0].is_member = true;
  for (const auto& [rank, task] : tasks_) {
    if (rendezvous_.roles[rank] != Role::worker || task.is_leaving) continue;
    succession.seats.emplace_back(task.seat).is_member = is_among(members_, rendezvous_.host_of(rank));
  }
  std::ranges::stable_sort(succession.seats, std::greater(), &Seat::is_member);
  return succession;
}

void TaskPool::follow(const Words& hosts, const History& history) {
  if (term_ == 0) return;
  if (!server_.leads() && seconds_since(searched_at_) > search_interval_s) look_for_chief();
  members_ = hosts;
  Json state{hosts, history.restarts, history.resizes, history.saved.run, history.saved.step > 0};
  for (const auto& [rank, task] : tasks_) state.push_back({task.seat.task, task.is_leaving});
  const bool has_saved = server_.succession().history.saved != history.saved;
  if (std::exchange(published_, state) == state && !(has_saved && seconds_since(published_at_) > saved_interval_s))
    return;
  published_at_ = Clock::now();
  server_.publish(succession_now(history), /*begins=*/false);
}

void TaskPool::dismiss(const std::string& host) {
  for (const auto& [rank, task] : tasks_) {
    if (rendezvous_.host_of(rank) != host) continue;
    server_.dismiss(rank, task.is_leaving ? 128 + SIGTERM : EXIT_SUCCESS, "this task has left the job, which goes on");
  }
}

Words TaskPool::add(const Words& /*names*/) {
  throw Error("psd_run cannot log in to the hosts of a job of tasks; start one of its missing tasks there");
}

void TaskPool::check_may_drop(const std::string& host) const {
  if (!job_.recovery.is_elastic()) throw Error("a job of tasks needs them all, unless it has --min_workers");
  if (host == this_host)
    throw Error(rendezvous_.tasks[rendezvous_.me] + " leads the job; to make it leave, send it SIGTERM");
}

bool TaskPool::hand_over(const History& history) {
  tasks_ = server_.tasks();
  if (!server_.leads()) return server_.succession().term > 0;
  Succession last = succession_now(history);
  if (last.seats.size() == 1) return false;
  last.chief_has_left = true;
  for (const auto& [rank, task] : tasks_) {
    if (task.is_leaving) dismiss(rendezvous_.host_of(rank));
  }
  server_.publish(last, /*begins=*/false);
  log_.say("this task has left the job, which goes on");
  return true;
}

void TaskPool::end(int status) {
  if (const std::string lost = server_.take_lost_task();
      has_started_ && status != 0 && !lost.empty() && stop_signal() == 0)
    log_.say(fmt::format("error: {} has gone: it has failed, was killed, or is cut off", lost));
  server_.tell_all({{"end", status}, {"why", status == 0 ? "" : log_.last_said()}});
}

}  // namespace poseidon::launcher
