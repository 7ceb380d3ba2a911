#include "launcher/tasks/rendezvous_server.h"

#include <fmt/core.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>

#include "core/base/quiet_thread.h"
#include "launcher/os/stop_signal.h"

namespace poseidon::launcher {
namespace {

constexpr double greeting_s = 10;
constexpr double chiefs_look_s = 0.05;

constexpr const char* loopback_ip = "127.0.0.1";
constexpr const char* every_ip = "0.0.0.0";

Words ips_to_offer(const RendezvousToken& token, const Words& network) {
  Words ips;
  for (const Address& address : token.is_given ? own_addresses() : std::vector<Address>()) {
    if (is_outer_ipv4(address.ip) && (network.empty() || address_on({address}, network))) ips.push_back(address.ip);
  }
  return ips.empty() ? Words{loopback_ip} : ips;
}

/// The logins call over loopback.
std::set<std::string> ips_to_meet_at(const Rendezvous& rendezvous, const RendezvousToken& token, const Words& network) {
  std::set<std::string> ips{loopback_ip};
  if (!rendezvous.address) {
    for (const std::string& ip : ips_to_offer(token, network)) ips.insert(ip);
  } else if (!rendezvous.meets_on_loopback()) {
    const Words named = ipv4_addresses_of(rendezvous.address->host);
    for (const Address& address : own_addresses()) {
      if (is_outer_ipv4(address.ip) && std::ranges::count(named, address.ip) > 0) ips.insert(address.ip);
    }
    // The name does not resolve yet, or is that of a proxy.
    if (ips.size() == 1) return {every_ip};
  }
  return ips;
}

}  // namespace

RendezvousServer::RendezvousServer(const JobSpec& job, RendezvousToken token, const RunLog& log)
    : job_(job),
      rendezvous_(*job.rendezvous),
      token_(std::move(token)),
      log_(log),
      rendezvous_ips_(ips_to_meet_at(rendezvous_, token_, job.config.network)),
      port_(rendezvous_.address ? rendezvous_.address->port : free_port()) {
  listen_at(rendezvous_ips_);
  if (!rendezvous_.address) {
    RendezvousFile{own_hostname(), ips_to_offer(token_, job.config.network), port_}.post(rendezvous_.folder);
  }
  allow_many_descriptors();
  thread_ = start_quiet_thread("psd-rendezvous", [this] { serve(); });
}

RendezvousServer::~RendezvousServer() {
  is_over_ = true;
  thread_.join();
  if (!rendezvous_.address) RendezvousFile::remove(rendezvous_.folder);
}

void RendezvousServer::gather(JobSpec& job) {
  Reminder reminder;
  for (const auto start = Clock::now();; wait_readable(stop_descriptor(), chiefs_look_s)) {
    if (stop_signal() != 0) throw Error(stopped_by_signal());
    const std::lock_guard lock(mutex_);
    const Words missing = missing_tasks();
    if (missing.empty()) break;
    listen_at(rendezvous_ips_);
    if (seconds_since(start) > job.config.stall_timeout_s) {
      throw Error(
          fmt::format("{} did not come in {:g} s ('stall_timeout')", some_of(missing), job.config.stall_timeout_s));
    }
    if (const std::string text = "waiting for " + some_of(missing); reminder.is_due(text)) {
      log_.say(text);
      tell_tasks({{"say", text}});
    }
  }
  const std::lock_guard lock(mutex_);
  has_started_ = true;
  lost_task_.clear();
  tell_tasks({{"say", "all tasks have come"}});
  for (const Caller& caller : callers_) {
    if (caller.rank && caller.workers > 0) job.rendezvous->node_workers[*caller.rank] = caller.workers;
  }
  job.cluster = job.rendezvous->cluster();
  if (job.cluster.ranks.size() > max_ranks) throw Error(fmt::format("the tasks have over {} ranks", max_ranks));
  for (Node& node : job.cluster.ranks) node.machine = own_hostname();
  std::set<std::string> called{loopback_ip};
  for (Caller& caller : callers_) {
    if (!caller.rank) continue;
    Words logs;
    for (Node& node : job.cluster.ranks) {
      if (node.host != rendezvous_.host_of(*caller.rank)) continue;
      node.machine = caller.hostname;
      logs.push_back(log_name(node));
    }
    caller.connection.send({{"logs", logs}});
    const std::string ip = ends_of(caller.connection.descriptor()).mine;
    if (caller.hostname != own_hostname() && is_outer_ipv4(ip)) called.insert(ip);
  }
  listen_at(called);
  job.login.ssh = {"psd_run", "@login", std::to_string(port_)};
}

void RendezvousServer::end(int status) {
  const std::lock_guard lock(mutex_);
  if (status != 0 && !lost_task_.empty() && stop_signal() == 0) {
    log_.say(fmt::format("error: {} has gone: it has failed, was killed, or is cut off", lost_task_));
  }
  tell_tasks({{"end", status}, {"why", status == 0 ? "" : log_.last_said()}});
}

void RendezvousServer::listen_at(const std::set<std::string>& ips) try {
  for (const auto& [ip, listener] : listeners_) {
    // Merely closed, it would keep the port for as long as the other thread polls it.
    if (!ips.contains(ip)) shutdown(listener.descriptor(), SHUT_RDWR);
  }
  std::erase_if(listeners_, [&](const auto& entry) { return !ips.contains(entry.first); });
  for (const std::string& ip : ips) listeners_.try_emplace(ip, ip, port_);
} catch (const Error& error) {
  throw Error(fmt::format("{}. Is {} running twice?", error.what(), rendezvous_.tasks[rendezvous_.me]));
}

void RendezvousServer::serve() {
  for (std::vector<int> watched; !is_over_; wait_readable(watched, chiefs_look_s)) {
    const std::lock_guard lock(mutex_);
    watched.clear();
    for (const auto& [address, listener] : listeners_) {
      while (Descriptor socket = listener.accept()) {
        keep_alive(socket.get(), job_.config.timeout_s);
        std::string ip = ends_of(socket.get()).theirs;
        callers_.push_back({TlsConnection(std::move(socket), token_.secret, rendezvous_purpose, /*is_caller=*/false),
                            std::move(ip), ++calls_});
      }
      watched.push_back(listener.descriptor());
    }
    for (Caller& caller : callers_) {
      for (const Json& message : caller.connection.take()) hear(caller, message);
      if (!caller.rank && caller.task_id == 0 && seconds_since(caller.since) > greeting_s) caller.connection.close();
      watched.push_back(caller.connection.descriptor());
    }
    callers_.remove_if([&](const Caller& caller) { return caller.connection.ended() && (part_from(caller), true); });
  }
}

void RendezvousServer::hear(Caller& caller, const Json& message) {
  if (caller.rank) {
    if (Caller* login = with_id(message.value("id", std::uint64_t{0}))) login->connection.send(message);
    if (message.contains("signal")) note_tasks_signal(message.at("signal") == SIGINT ? SIGINT : SIGTERM);
    if (message.contains("urgent")) urge_stop();
  } else if (caller.task_id == 0) {
    message.contains("run") ? admit_login(caller, message) : admit_task(caller, message);
  } else if (Caller* task = with_id(caller.task_id)) {
    Json passed = message;
    passed["id"] = caller.id;
    task->connection.send(passed);
  }
}

void RendezvousServer::admit_task(Caller& caller, const Json& hello) {
  std::size_t first_free = 0;
  while (first_free + 1 < rendezvous_.tasks.size() && (first_free == rendezvous_.me || task_of(first_free) != nullptr))
    ++first_free;
  const auto rank = hello.value("rank", first_free);
  std::string refusal;
  if (hello.value("summary", "") != rendezvous_.summary() || rank >= rendezvous_.tasks.size()) {
    refusal = fmt::format("the chief's job has {}, but that of the task on {} has {}", rendezvous_.summary(),
                          hello.value("hostname", ""), hello.value("summary", ""));
  } else if (const Caller* twin = task_of(rank); twin != nullptr || rank == rendezvous_.me) {
    refusal = fmt::format("{} has joined already, from {}; give each task its own index", rendezvous_.tasks[rank],
                          twin != nullptr ? twin->hostname : own_hostname());
  }
  if (!refusal.empty()) {
    log_.say("warning: a task was refused: " + refusal);
    return caller.connection.send({{"refused", refusal}});
  }
  caller.rank = rank;
  caller.hostname = hello.value("hostname", "");
  caller.workers = hello.value("workers", 0);
  const Words missing = missing_tasks();
  caller.connection.send(
      {{"say", missing.empty() ? "this task is the last to come" : "waiting for " + some_of(missing)}});
}

void RendezvousServer::admit_login(Caller& caller, const Json& hello) {
  const auto task = std::ranges::find_if(callers_, [&](const Caller& each) {
    return each.rank && rendezvous_.host_of(*each.rank) == hello.value("host", "");
  });
  if (task == callers_.end()) return caller.connection.close();
  caller.task_id = task->id;
  task->connection.send({{"id", caller.id}, {"run", hello.at("run")}});
}

void RendezvousServer::part_from(const Caller& caller) {
  if (caller.connection.has_other_token() && strangers_.insert(caller.ip).second)
    log_.say(fmt::format("warning: a caller from {} has another token", caller.ip));
  if (Caller* task = with_id(caller.task_id)) task->connection.send({{"id", caller.id}, {"hangup", true}});
  if (!caller.rank) return;
  if (has_started_) lost_task_ = fmt::format("{} on {}", rendezvous_.tasks[*caller.rank], caller.hostname);
  for (Caller& login : callers_) {
    if (login.task_id == caller.id) login.connection.close();
  }
}

RendezvousServer::Caller* RendezvousServer::with_id(std::uint64_t id) {
  const auto found = std::ranges::find(callers_, id, &Caller::id);
  return found != callers_.end() ? &*found : nullptr;
}

RendezvousServer::Caller* RendezvousServer::task_of(std::size_t rank) {
  const auto found = std::ranges::find(callers_, std::optional(rank), &Caller::rank);
  return found != callers_.end() ? &*found : nullptr;
}

Words RendezvousServer::missing_tasks() {
  Words names = rendezvous_.tasks;
  names[rendezvous_.me].clear();
  for (const Caller& caller : callers_) {
    if (caller.rank) names[*caller.rank].clear();
  }
  std::erase(names, "");
  return names;
}

void RendezvousServer::tell_tasks(const Json& message) {
  for (Caller& caller : callers_) {
    if (caller.rank) caller.connection.send(message);
  }
}

}  // namespace poseidon::launcher
