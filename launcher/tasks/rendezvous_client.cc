#include "launcher/tasks/rendezvous_client.h"

#include <fmt/core.h>

#include <system_error>

#include "launcher/net/network.h"
#include "launcher/os/stop_signal.h"

namespace poseidon::launcher {
namespace {

std::vector<Endpoint> addresses_in(const RendezvousFile& file) {
  std::vector<Endpoint> addresses;
  if (file.hostname == own_hostname() && file.ips != Words{"127.0.0.1"}) addresses.push_back({"127.0.0.1", file.port});
  if (file.hostname != own_hostname() && file.ips == Words{"127.0.0.1"}) return {};
  for (const std::string& ip : file.ips) addresses.push_back({ip, file.port});
  return addresses;
}

}  // namespace

std::vector<Endpoint> RendezvousClient::meetings_addresses(std::string& obstacle) const {
  const Rendezvous& rendezvous = *job_.rendezvous;
  if (rendezvous.address) {
    std::vector<Endpoint> addresses;
    obstacle = fmt::format("the name {} does not resolve", rendezvous.address->host);
    for (const std::string& ip :
         rendezvous.meets_on_loopback() ? Words{"127.0.0.1"} : ipv4_addresses_of(rendezvous.address->host)) {
      addresses.push_back({ip, rendezvous.address->port});
    }
    return addresses;
  }
  obstacle = "it has left no address in " + shell_quote(rendezvous.folder);
  const std::optional<RendezvousFile> file = RendezvousFile::read(rendezvous.folder);
  if (!file || *file == seat_.address) return {};
  if (file->hostname != own_hostname() && (!token_.is_given || file->ips == Words{"127.0.0.1"})) {
    obstacle =
        fmt::format("the address in {} is of {}. {}", shell_quote(rendezvous.folder), file->hostname, token_advice());
    return {};
  }
  return addresses_in(*file);
}

Json RendezvousClient::hello(const Succession& known) const {
  const Rendezvous& rendezvous = *job_.rendezvous;
  Json message{{"summary", rendezvous.summary()}, {"seat", seat_}, {"succession", known}};
  if (!rendezvous.takes_any_index) message["rank"] = rendezvous.me;
  if (rendezvous.node_workers.contains(rendezvous.me)) message["workers"] = rendezvous.node_workers.at(rendezvous.me);
  return message;
}

std::optional<TlsConnection> RendezvousClient::call(const Endpoint& address, const Json& hello, Succession& known,
                                                    std::string& obstacle, bool& is_refused) const {
  constexpr double answer_s = 10;
  // A job that has lost its chief waits meanwhile, and several of the hosts may be out of reach.
  Descriptor socket = known.term > 0 ? connect_to(address.host, address.port, /*patience_s=*/1)
                                     : connect_to(address.host, address.port);
  is_refused = !socket && errno == ECONNREFUSED;
  obstacle = fmt::format("{}: {}", address.address(), socket ? "no answer" : std::generic_category().message(errno));
  if (!socket) return std::nullopt;
  keep_alive(socket.get(), job_.config.timeout_s);
  TlsConnection chief(std::move(socket), token_.secret, rendezvous_purpose, /*is_caller=*/true);
  chief.send(hello);
  const Json answer = chief.await(answer_s);
  if (answer.contains("say")) {
    log_.say(answer.value("say", ""));
    return chief;
  }
  if (answer.contains("succession")) {
    known.learn(answer.at("succession"));
    obstacle = fmt::format("the task at {} does not lead the job", address.address());
  }
  if (answer.contains("refused")) obstacle = answer.value("refused", "");
  if (chief.has_other_token()) {
    obstacle =
        fmt::format("the chief at {} has another token; give every task the same POSEIDON_TOKEN", address.address());
  }
  // The port in a folder may be an earlier job's, which another has now. A task that has been in goes on trying.
  const bool is_final = answer.contains("refused") || (chief.has_other_token() && job_.rendezvous->address);
  if (is_final && known.term == 0) throw Error(obstacle);
  return std::nullopt;
}

std::optional<TlsConnection> RendezvousClient::try_to_join(Succession& known, const std::optional<Standing>& standing,
                                                           std::string& obstacle) const {
  Json message = hello(known);
  if (standing) message["standing"] = *standing;
  std::map<std::string, bool> is_refused;
  const auto call_each = [&](const std::vector<Endpoint>& addresses) -> std::optional<TlsConnection> {
    for (const Endpoint& address : addresses) {
      const auto [entry, is_new] = is_refused.try_emplace(address.address());
      if (!is_new || stop_signal() != 0) continue;
      if (auto chief = call(address, message, known, obstacle, entry->second)) return chief;
    }
    return std::nullopt;
  };
  if (auto chief = call_each(meetings_addresses(obstacle))) return chief;
  const Succession asked = known;
  for (const Seat& seat : asked.seats) {
    const bool is_chiefs = &seat == asked.seats.data();
    if (seat.task == seat_.task || (is_chiefs && asked.chief_has_left)) continue;
    const std::vector<Endpoint> addresses = addresses_in(seat.address);
    if (auto chief = call_each(addresses)) return chief;
    const auto refuses = [&](const Endpoint& address) { return is_refused[address.address()]; };
    // Later, it may be that this task has been cut off while the job has ended.
    constexpr double fresh_s = 5;
    if (is_chiefs && known.term == asked.term && seconds_since(chief_lost_at_) < fresh_s && !addresses.empty() &&
        std::ranges::all_of(addresses, refuses))
      known.chief_is_dead = true;
  }
  return std::nullopt;
}

std::optional<TlsConnection> RendezvousClient::join(Succession& known) {
  constexpr double retry_s = 0.25;
  constexpr double turn_s = 3;  // For each seat before this task's.
  Reminder reminder;
  for (const auto start = chief_lost_at_ = Clock::now(); stop_signal() == 0;
       wait_readable(stop_descriptor(), retry_s)) {
    std::string obstacle;
    if (std::optional<TlsConnection> joined = try_to_join(known, std::nullopt, obstacle)) return joined;
    const std::ptrdiff_t place = known.place_of(seat_.task);
    if (place < std::ssize(known.seats) && seconds_since(start) >= turn_s * static_cast<double>(place - 1))
      return std::nullopt;
    const std::string chief =
        known.term > 0 ? "a new chief" : fmt::format("the chief, {}", job_.rendezvous->tasks[job_.rendezvous->chief()]);
    if (seconds_since(start) > job_.config.stall_timeout_s) {
      throw Error(fmt::format("{}{} did not come in {:g} s ('stall_timeout'): {}", chief, known.term > 0 ? "" : ",",
                              job_.config.stall_timeout_s, obstacle));
    }
    const std::string text = fmt::format("waiting for {}: {}", chief, obstacle);
    if (reminder.is_due(text)) log_.say(text);
  }
  throw Error(stopped_by_signal());
}

void RendezvousClient::announce(Succession& known, const RendezvousFile& former) const {
  Json message = hello(known);
  message["announces"] = true;
  std::string obstacle;
  bool is_refused = false;
  for (const std::vector<Endpoint>& addresses : {meetings_addresses(obstacle), addresses_in(former)}) {
    for (const Endpoint& address : addresses) call(address, message, known, obstacle, is_refused);
  }
}

}  // namespace poseidon::launcher
