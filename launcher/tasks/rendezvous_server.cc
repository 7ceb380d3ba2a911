#include "launcher/tasks/rendezvous_server.h"

#include <fmt/core.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>

#include "core/base/quiet_thread.h"
#include "launcher/os/stop_signal.h"
#include "launcher/os/token.h"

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

/// Those of this host's addresses that the meeting's name leads to.
Words named_ips(const Rendezvous& rendezvous) {
  const Words named = ipv4_addresses_of(rendezvous.address->host);
  Words ips;
  for (const Address& address : own_addresses()) {
    if (is_outer_ipv4(address.ip) && is_among(named, address.ip)) ips.push_back(address.ip);
  }
  return ips;
}

/// The logins call over loopback.
std::set<std::string> ips_to_meet_at(const Rendezvous& rendezvous, const Seat& seat) {
  const bool is_home = rendezvous.address && rendezvous.address->port == seat.address.port;
  // The name does not resolve yet, or is that of a proxy.
  if (is_home && !rendezvous.meets_on_loopback() && named_ips(rendezvous).empty()) return {every_ip};
  std::set<std::string> ips(seat.address.ips.begin(), seat.address.ips.end());
  ips.insert(loopback_ip);
  return ips;
}

}  // namespace

Seat own_seat(const JobSpec& job, const RendezvousToken& token, bool is_home) {
  const Rendezvous& rendezvous = *job.rendezvous;
  Words ips = rendezvous.meets_on_loopback() ? Words{loopback_ip} : is_home ? named_ips(rendezvous) : Words();
  if (ips.empty()) ips = ips_to_offer(token, job.config.network);
  return {job_token(""), rendezvous.me, {own_hostname(), ips, is_home ? rendezvous.address->port : free_port()}};
}

RendezvousServer::RendezvousServer(const JobSpec& job, RendezvousToken token, Seat seat, Succession known,
                                   const RunLog& log)
    : job_(job),
      rendezvous_(*job.rendezvous),
      token_(std::move(token)),
      seat_(std::move(seat)),
      log_(log),
      rendezvous_ips_(ips_to_meet_at(rendezvous_, seat_)),
      succession_(std::move(known)) {
  listen_at(rendezvous_ips_);
  if (!rendezvous_.address && succession_.term == 0) seat_.address.post(rendezvous_.folder);
  allow_many_descriptors();
  thread_ = start_quiet_thread("psd-rendezvous", [this] { serve(); });
}

RendezvousServer::~RendezvousServer() {
  is_over_ = true;
  thread_.join();
  if (!rendezvous_.address) seat_.address.remove(rendezvous_.folder);
}

std::map<std::size_t, RendezvousServer::Task> RendezvousServer::tasks() {
  const std::lock_guard lock(mutex_);
  std::map<std::size_t, Task> found;
  for (const Caller& caller : callers_) {
    if (caller.task) found.emplace(caller.task->seat.rank, *caller.task);
  }
  return found;
}

void RendezvousServer::tell(std::size_t rank, const Json& message) {
  const std::lock_guard lock(mutex_);
  if (Caller* caller = task_of(rank)) caller->connection.send(message);
}

void RendezvousServer::tell_all(const Json& message) {
  const std::lock_guard lock(mutex_);
  for (Caller& caller : callers_) {
    if (caller.task) caller.connection.send(message);
  }
}

void RendezvousServer::dismiss(std::size_t rank, int status, const std::string& why) {
  const std::lock_guard lock(mutex_);
  Caller* const caller = task_of(rank);
  if (caller == nullptr) return;
  caller->connection.send({{"end", status}, {"why", why}});
  part_from(*caller);
  caller->since = Clock::now();  // It is hung up on as a stranger is, if it does not do that itself.
  lost_task_.clear();
}

std::string RendezvousServer::take_lost_task() {
  const std::lock_guard lock(mutex_);
  return std::exchange(lost_task_, {});
}

void RendezvousServer::listen(bool for_more) {
  const std::lock_guard lock(mutex_);
  if (for_more) return listen_at(rendezvous_ips_);
  std::set<std::string> called{loopback_ip};
  for (const Caller& caller : callers_) {
    if (!caller.task || caller.task->seat.address.hostname == own_hostname()) continue;
    if (const std::string ip = ends_of(caller.connection.descriptor()).mine; is_outer_ipv4(ip)) called.insert(ip);
  }
  listen_at(called);
}

Succession RendezvousServer::succession() {
  const std::lock_guard lock(mutex_);
  return succession_;
}

Standing RendezvousServer::standing() {
  const std::lock_guard lock(mutex_);
  return own_standing();
}

Standing RendezvousServer::own_standing() const {
  const std::ptrdiff_t place = succession_.place_of(seat_.task);
  return {succession_.term, leads_, place < std::ssize(succession_.seats) ? -place : 0};
}

void RendezvousServer::learn(const Succession& other) {
  const std::lock_guard lock(mutex_);
  adopt(other);
}

void RendezvousServer::adopt(const Succession& other) {
  leads_ &= other.term <= succession_.term;
  if (!leads_) succession_.learn(other);
}

bool RendezvousServer::leads() {
  const std::lock_guard lock(mutex_);
  return leads_;
}

void RendezvousServer::publish(const Succession& succession, bool begins) {
  const std::lock_guard lock(mutex_);
  if (!leads_ && !begins) return;
  leads_ = has_led_ = true;
  succession_ = succession;
  for (Caller& caller : callers_) {
    if (!caller.task) continue;
    caller.connection.post({{"succession", succession}});  // A task that is suspended must not hold the job up.
    caller.connection.flush();
  }
}

void RendezvousServer::step_down() {
  const std::lock_guard lock(mutex_);
  has_stepped_down_ = true;
  leads_ = false;
  for (Caller& caller : callers_) {
    if (caller.task) caller.connection.send({{"moved", succession_}});
    caller.task.reset();
    caller.connection.close();
  }
}

void RendezvousServer::listen_at(const std::set<std::string>& ips) try {
  for (const auto& [ip, listener] : listeners_) {
    // Merely closed, it would keep the port for as long as the other thread polls it.
    if (!ips.contains(ip)) shutdown(listener.descriptor(), SHUT_RDWR);
  }
  std::erase_if(listeners_, [&](const auto& entry) { return !ips.contains(entry.first); });
  for (const std::string& ip : ips) listeners_.try_emplace(ip, ip, port());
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
      if (!caller.task && caller.task_id == 0 && seconds_since(caller.since) > greeting_s) caller.connection.close();
      watched.push_back(caller.connection.descriptor());
    }
    callers_.remove_if([&](Caller& caller) { return caller.connection.ended() && (part_from(caller), true); });
  }
}

void RendezvousServer::hear(Caller& caller, const Json& message) {
  if (caller.task) {
    if (Caller* login = with_id(message.value("id", std::uint64_t{0}))) login->connection.send(message);
    hear_task(*caller.task, message);
  } else if (caller.task_id == 0) {
    if (message.contains("run")) admit_login(caller, message);
    if (message.contains("summary")) admit_task(caller, message);
  } else if (Caller* task = with_id(caller.task_id)) {
    Json passed = message;
    passed["id"] = caller.id;
    task->connection.send(passed);
  }
}

void RendezvousServer::hear_task(Task& task, const Json& message) const {
  if (message.contains("urgent")) urge_stop();
  if (!message.contains("signal")) return;
  const int signal = message.at("signal");
  if (!job_.recovery.is_elastic()) return note_tasks_signal(signal == SIGINT ? SIGINT : SIGTERM);
  task.is_leaving = signal == SIGTERM;
  if (!task.is_leaving) note_tasks_signal(signal);
}

void RendezvousServer::admit_task(Caller& caller, const Json& hello) {
  Task task{hello.value("seat", Seat()), hello.value("workers", 0)};
  const std::string& hostname = task.seat.address.hostname;
  const bool is_of_this_job = hello.value("summary", "") == rendezvous_.summary() && hello.contains("seat");
  if (is_of_this_job && job_.recovery.is_elastic()) {
    const Succession theirs = hello.at("succession");
    adopt(theirs);
    const bool is_outranked = hello.contains("standing") && hello.at("standing").get<Standing>() >= own_standing();
    // A chief that has been cut off learns so from the first task of a later term.
    const bool is_former_chief = !leads_ && succession_.term > 0 && has_led_;
    if (has_stepped_down_ || is_former_chief || is_outranked || hello.contains("announces") ||
        task.seat.task == seat_.task)
      return caller.connection.send({{"succession", succession_}});
  }
  for (Caller& earlier : callers_) {  // It has noticed first that the connection was broken.
    if (!earlier.task || earlier.task->seat.task != task.seat.task) continue;
    part_from(earlier);
    earlier.connection.close();
  }

  std::size_t first_free = 0;
  while (first_free + 1 < rendezvous_.tasks.size() && (first_free == rendezvous_.me || task_of(first_free) != nullptr))
    ++first_free;
  const std::size_t rank = task.seat.rank = hello.value("rank", first_free);
  std::string refusal;
  if (!is_of_this_job || rank >= rendezvous_.tasks.size()) {
    refusal = fmt::format("the chief's job has {}, but that of the task on {} has {}", rendezvous_.summary(), hostname,
                          hello.value("summary", ""));
  } else if (const Caller* twin = task_of(rank); twin != nullptr || rank == rendezvous_.me) {
    refusal = fmt::format("{} has joined already, from {}; give each task its own index", rendezvous_.tasks[rank],
                          twin != nullptr ? twin->task->seat.address.hostname : own_hostname());
  }
  if (!refusal.empty()) {
    log_.say("warning: a task was refused: " + refusal);
    return caller.connection.send({{"refused", refusal}});
  }
  caller.task = task;
  const Words missing = missing_tasks();
  caller.connection.send(
      {{"say", job_.recovery.is_elastic() ? "waiting to be taken in by " + rendezvous_.tasks[rendezvous_.me]
               : missing.empty()          ? "this task is the last to come"
                                          : "waiting for " + some_of(missing)}});
  if (leads_) caller.connection.send({{"succession", succession_}});
}

void RendezvousServer::admit_login(Caller& caller, const Json& hello) {
  const auto task = std::ranges::find_if(callers_, [&](const Caller& each) {
    return each.task && rendezvous_.host_of(each.task->seat.rank) == hello.value("host", "");
  });
  if (task == callers_.end()) return caller.connection.close();
  caller.task_id = task->id;
  task->connection.send({{"id", caller.id}, {"run", hello.at("run")}});
}

void RendezvousServer::part_from(Caller& caller) {
  if (caller.connection.has_other_token() && strangers_.insert(caller.ip).second)
    log_.say(fmt::format("warning: a caller from {} has another token", caller.ip));
  if (Caller* task = with_id(caller.task_id)) task->connection.send({{"id", caller.id}, {"hangup", true}});
  if (!caller.task) return;
  const Seat seat = std::exchange(caller.task, std::nullopt)->seat;
  lost_task_ = fmt::format("{} on {}", rendezvous_.tasks[seat.rank], seat.address.hostname);
  for (Caller& login : callers_) {
    if (login.task_id == caller.id) login.connection.close();
  }
}

RendezvousServer::Caller* RendezvousServer::with_id(std::uint64_t id) {
  const auto found = std::ranges::find(callers_, id, &Caller::id);
  return found != callers_.end() ? &*found : nullptr;
}

RendezvousServer::Caller* RendezvousServer::task_of(std::size_t rank) {
  const auto found =
      std::ranges::find_if(callers_, [&](const Caller& each) { return each.task && each.task->seat.rank == rank; });
  return found != callers_.end() ? &*found : nullptr;
}

Words RendezvousServer::missing_tasks() {
  Words names = rendezvous_.tasks;
  names[rendezvous_.me].clear();
  for (const Caller& caller : callers_) {
    if (caller.task) names[caller.task->seat.rank].clear();
  }
  std::erase(names, "");
  return names;
}

}  // namespace poseidon::launcher
