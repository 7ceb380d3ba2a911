#include "launcher/tasks/rendezvous_client.h"

#include <fmt/core.h>

#include <system_error>

#include "launcher/net/network.h"
#include "launcher/os/stop_signal.h"

namespace poseidon::launcher {
namespace {

/// Where the chief may be, as far as can be told now.
std::vector<Endpoint> chiefs_addresses(const Rendezvous& rendezvous, const RendezvousToken& token,
                                       std::string& obstacle) {
  std::vector<Endpoint> addresses;
  if (rendezvous.address) {
    obstacle = fmt::format("the name {} does not resolve", rendezvous.address->host);
    for (const std::string& ip :
         rendezvous.meets_on_loopback() ? Words{"127.0.0.1"} : ipv4_addresses_of(rendezvous.address->host)) {
      addresses.push_back({ip, rendezvous.address->port});
    }
    return addresses;
  }
  obstacle = "it has left no address in " + shell_quote(rendezvous.folder);
  const std::optional<RendezvousFile> file = RendezvousFile::read(rendezvous.folder);
  if (!file) return {};
  if (file->hostname != own_hostname() && (!token.is_given || file->ips == Words{"127.0.0.1"})) {
    obstacle =
        fmt::format("the address in {} is of {}. {}", shell_quote(rendezvous.folder), file->hostname, token_advice());
    return {};
  }
  if (file->hostname == own_hostname() && file->ips != Words{"127.0.0.1"})
    addresses.push_back({"127.0.0.1", file->port});
  for (const std::string& ip : file->ips) addresses.push_back({ip, file->port});
  return addresses;
}

std::optional<TlsConnection> try_to_join(const JobSpec& job, const RendezvousToken& token, const RunLog& log,
                                         std::string& obstacle) {
  constexpr double answer_s = 10;
  const Rendezvous& rendezvous = *job.rendezvous;
  for (const Endpoint& address : chiefs_addresses(rendezvous, token, obstacle)) {
    Descriptor socket = connect_to(address.host, address.port);
    obstacle = fmt::format("{}: {}", address.address(), socket ? "no answer" : std::generic_category().message(errno));
    if (!socket) continue;
    keep_alive(socket.get(), job.config.timeout_s);
    TlsConnection chief(std::move(socket), token.secret, rendezvous_purpose, /*is_caller=*/true);
    Json hello{{"summary", rendezvous.summary()}, {"hostname", own_hostname()}};
    if (!rendezvous.takes_any_index) hello["rank"] = rendezvous.me;
    if (rendezvous.node_workers.contains(rendezvous.me)) hello["workers"] = rendezvous.node_workers.at(rendezvous.me);
    chief.send(hello);
    if (const Json answer = chief.await(answer_s); !answer.empty()) {
      if (answer.contains("refused")) throw Error(answer.value("refused", ""));
      log.say(answer.value("say", ""));
      return chief;
    }
    if (!chief.has_other_token()) continue;
    obstacle =
        fmt::format("the chief at {} has another token; give every task the same POSEIDON_TOKEN", address.address());
    if (rendezvous.address) throw Error(obstacle);  // A folder's may be an earlier job's port, which another has now.
  }
  return std::nullopt;
}

}  // namespace

TlsConnection join_chief(const JobSpec& job, const RendezvousToken& token, const RunLog& log) {
  constexpr double retry_s = 0.25;
  const std::string& chief = job.rendezvous->tasks[job.rendezvous->chief()];
  Reminder reminder;
  for (const auto start = Clock::now(); stop_signal() == 0; wait_readable(stop_descriptor(), retry_s)) {
    std::string obstacle;
    if (std::optional<TlsConnection> joined = try_to_join(job, token, log, obstacle)) return std::move(*joined);
    if (seconds_since(start) > job.config.stall_timeout_s) {
      throw Error(fmt::format("the chief, {}, did not come in {:g} s ('stall_timeout'): {}", chief,
                              job.config.stall_timeout_s, obstacle));
    }
    const std::string text = fmt::format("waiting for the chief, {}: {}", chief, obstacle);
    if (reminder.is_due(text)) log.say(text);
  }
  throw Error(stopped_by_signal());
}

void check_no_other_chief(const JobSpec& job, const RendezvousToken& token, const RunLog& log) {
  std::string ignored;
  if (!job.rendezvous->address) try_to_join(job, token, log, ignored);
}

}  // namespace poseidon::launcher
