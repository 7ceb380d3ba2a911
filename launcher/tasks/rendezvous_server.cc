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
constexpr double leaders_look_s = 0.05;

constexpr const char* loopback_ip = "127.0.0.1";
constexpr const char* every_ip = "0.0.0.0";

Words ips_to_offer(const MeetingKey& key, const Words& network) {
  Words ips;
  for (const Address& address : key.is_given ? own_addresses() : std::vector<Address>()) {
    if (is_outer_ipv4(address.ip) && (network.empty() || address_on({address}, network))) ips.push_back(address.ip);
  }
  return ips.empty() ? Words{loopback_ip} : ips;
}

/// The logins call over loopback.
std::set<std::string> ips_to_meet_at(const Meeting& meeting, const MeetingKey& key, const Words& network) {
  std::set<std::string> ips{loopback_ip};
  if (!meeting.address) {
    for (const std::string& ip : ips_to_offer(key, network)) ips.insert(ip);
  } else if (!meeting.meets_on_loopback()) {
    const Words named = ipv4_addresses_of(meeting.address->host);
    for (const Address& address : own_addresses()) {
      if (is_outer_ipv4(address.ip) && std::ranges::count(named, address.ip) > 0) ips.insert(address.ip);
    }
    // The name does not resolve yet, or is that of a proxy.
    if (ips.size() == 1) return {every_ip};
  }
  return ips;
}

}  // namespace

Leader::Leader(const Job& job, MeetingKey key, const RunLog& log)
    : job_(job),
      meeting_(*job.meeting),
      key_(std::move(key)),
      log_(log),
      meeting_ips_(ips_to_meet_at(meeting_, key_, job.config.network)),
      port_(meeting_.address ? meeting_.address->port : free_port()) {
  listen_at(meeting_ips_);
  if (!meeting_.address) {
    Notice{own_hostname(), ips_to_offer(key_, job.config.network), port_}.post(meeting_.folder);
  }
  allow_many_descriptors();
  thread_ = start_quiet_thread("psd-meeting", [this] { serve(); });
}

Leader::~Leader() {
  is_over_ = true;
  thread_.join();
  if (!meeting_.address) Notice::remove(meeting_.folder);
}

void Leader::gather(Job& job) {
  Reminder reminder;
  for (const auto start = Clock::now();; wait_readable(stop_descriptor(), leaders_look_s)) {
    if (stop_signal() != 0) throw Error(stopped_by_signal());
    const std::lock_guard lock(mutex_);
    const Words missing = missing_tasks();
    if (missing.empty()) break;
    listen_at(meeting_ips_);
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
  for (Node& node : job.cluster.ranks) node.machine = own_hostname();
  std::set<std::string> called{loopback_ip};
  for (const Caller& caller : callers_) {
    if (!caller.rank) continue;
    job.cluster.ranks[*caller.rank].machine = caller.hostname;
    const std::string ip = ends_of(caller.line.descriptor()).mine;
    if (caller.hostname != own_hostname() && is_outer_ipv4(ip)) called.insert(ip);
  }
  listen_at(called);
  job.login.ssh = {"psd_run", "@login", std::to_string(port_)};
}

void Leader::end(int status) {
  const std::lock_guard lock(mutex_);
  if (status != 0 && !lost_task_.empty() && stop_signal() == 0) {
    log_.say(fmt::format("error: {} has gone: it has failed, was killed, or is cut off", lost_task_));
  }
  tell_tasks({{"end", std::to_string(status)}, {"why", status == 0 ? "" : log_.last_said()}});
}

void Leader::listen_at(const std::set<std::string>& ips) try {
  for (const auto& [ip, listener] : listeners_) {
    // Merely closed, it would keep the port for as long as the other thread polls it.
    if (!ips.contains(ip)) shutdown(listener.descriptor(), SHUT_RDWR);
  }
  std::erase_if(listeners_, [&](const auto& entry) { return !ips.contains(entry.first); });
  for (const std::string& ip : ips) listeners_.try_emplace(ip, ip, port_);
} catch (const Error& error) {
  throw Error(fmt::format("{}. Is {} running twice?", error.what(), meeting_.tasks[meeting_.me]));
}

void Leader::serve() {
  for (std::vector<int> watched; !is_over_; wait_readable(watched, leaders_look_s)) {
    const std::lock_guard lock(mutex_);
    watched.clear();
    for (const auto& [address, listener] : listeners_) {
      while (Descriptor socket = listener.accept()) {
        keep_alive(socket.get(), job_.config.timeout_s);
        std::string ip = ends_of(socket.get()).theirs;
        callers_.push_back({TlsLine(std::move(socket), key_.token, meeting_purpose, /*is_caller=*/false), std::move(ip),
                            std::to_string(++calls_)});
      }
      watched.push_back(listener.descriptor());
    }
    for (Caller& caller : callers_) {
      for (const Fields& fields : caller.line.take()) hear(caller, fields);
      if (!caller.rank && caller.task_id.empty() && seconds_since(caller.since) > greeting_s) caller.line.close();
      watched.push_back(caller.line.descriptor());
    }
    callers_.remove_if([&](const Caller& caller) { return caller.line.ended() && (part_from(caller), true); });
  }
}

void Leader::hear(Caller& caller, const Fields& fields) {
  if (caller.rank) {
    if (Caller* login = with_id(fields.text("id"))) login->line.send(fields);
    if (fields.has("signal")) note_tasks_signal(fields.number("signal") == SIGINT ? SIGINT : SIGTERM);
    if (fields.has("urgent")) urge_stop();
  } else if (caller.task_id.empty()) {
    fields.has("run") ? admit_login(caller, fields) : admit_task(caller, fields);
  } else if (Caller* task = with_id(caller.task_id)) {
    task->line.send(Fields(fields).add("id", caller.id));
  }
}

void Leader::admit_task(Caller& caller, const Fields& hello) {
  const auto rank = static_cast<std::size_t>(hello.number("rank"));
  std::string refusal;
  if (hello.text("summary") != meeting_.summary() || rank >= meeting_.tasks.size()) {
    refusal = fmt::format("the chief's job has {}, but that of the task on {} has {}", meeting_.summary(),
                          hello.text("hostname"), hello.text("summary"));
  } else if (const Caller* twin = task_of(rank); twin != nullptr || rank == meeting_.me) {
    refusal = fmt::format("{} has joined already, from {}; give each task its own index", meeting_.tasks[rank],
                          twin != nullptr ? twin->hostname : own_hostname());
  }
  if (!refusal.empty()) {
    log_.say("warning: a task was refused: " + refusal);
    return caller.line.send({{"refused", refusal}});
  }
  caller.rank = rank;
  caller.hostname = hello.text("hostname");
  const Words missing = missing_tasks();
  caller.line.send({{"say", missing.empty() ? "this task is the last to come" : "waiting for " + some_of(missing)}});
}

void Leader::admit_login(Caller& caller, const Fields& hello) {
  const std::vector<Node> nodes = meeting_.cluster().ranks;
  Caller* const task = task_of(std::ranges::find(nodes, hello.text("host"), &Node::host) - nodes.begin());
  if (task == nullptr) return caller.line.close();
  caller.task_id = task->id;
  task->line.send({{"id", caller.id}, {"run", hello.text("run")}});
}

void Leader::part_from(const Caller& caller) {
  if (caller.line.has_other_token() && strangers_.insert(caller.ip).second)
    log_.say(fmt::format("warning: a caller from {} has another token", caller.ip));
  if (Caller* task = with_id(caller.task_id)) task->line.send({{"id", caller.id}, {"hangup", "yes"}});
  if (!caller.rank) return;
  if (has_started_) lost_task_ = fmt::format("{} on {}", meeting_.tasks[*caller.rank], caller.hostname);
  for (Caller& login : callers_) {
    if (login.task_id == caller.id) login.line.close();
  }
}

Leader::Caller* Leader::with_id(const std::string& id) {
  const auto found = std::ranges::find(callers_, id, &Caller::id);
  return found != callers_.end() ? &*found : nullptr;
}

Leader::Caller* Leader::task_of(std::size_t rank) {
  const auto found = std::ranges::find(callers_, std::optional(rank), &Caller::rank);
  return found != callers_.end() ? &*found : nullptr;
}

Words Leader::missing_tasks() {
  Words names = meeting_.tasks;
  names[meeting_.me].clear();
  for (const Caller& caller : callers_) {
    if (caller.rank) names[*caller.rank].clear();
  }
  std::erase(names, "");
  return names;
}

void Leader::tell_tasks(const Fields& fields) {
  for (Caller& caller : callers_) {
    if (caller.rank) caller.line.send(fields);
  }
}

}  // namespace poseidon::launcher
