#include "launcher/tasks/rendezvous_client.h"

#include <fmt/core.h>

#include <system_error>

#include "launcher/net/network.h"
#include "launcher/os/stop_signal.h"

namespace poseidon::launcher {
namespace {

/// Where the leader may be, as far as can be told now.
std::vector<Endpoint> leaders_addresses(const Meeting& meeting, const MeetingKey& key, std::string& obstacle) {
  std::vector<Endpoint> addresses;
  if (meeting.address) {
    obstacle = fmt::format("the name {} does not resolve", meeting.address->host);
    for (const std::string& ip :
         meeting.meets_on_loopback() ? Words{"127.0.0.1"} : ipv4_addresses_of(meeting.address->host)) {
      addresses.push_back({ip, meeting.address->port});
    }
    return addresses;
  }
  obstacle = "it has left no address in " + shell_quote(meeting.folder);
  const std::optional<Notice> notice = Notice::read(meeting.folder);
  if (!notice) return {};
  if (notice->hostname != own_hostname() && (!key.is_given || notice->ips == Words{"127.0.0.1"})) {
    obstacle =
        fmt::format("the address in {} is of {}. {}", shell_quote(meeting.folder), notice->hostname, token_advice());
    return {};
  }
  if (notice->hostname == own_hostname() && notice->ips != Words{"127.0.0.1"})
    addresses.push_back({"127.0.0.1", notice->port});
  for (const std::string& ip : notice->ips) addresses.push_back({ip, notice->port});
  return addresses;
}

std::optional<Joined> try_to_join(const Job& job, const MeetingKey& key, std::string& obstacle) {
  constexpr double answer_s = 10;
  const Meeting& meeting = *job.meeting;
  for (const Endpoint& address : leaders_addresses(meeting, key, obstacle)) {
    Descriptor socket = connect_to(address.host, address.port);
    obstacle = fmt::format("{}: {}", address.address(), socket ? "no answer" : std::generic_category().message(errno));
    if (!socket) continue;
    keep_alive(socket.get(), job.config.timeout_s);
    Joined joined{TlsLine(std::move(socket), key.token, meeting_purpose, /*is_caller=*/true), {}};
    joined.line.send(
        {{"rank", std::to_string(meeting.me)}, {"summary", meeting.summary()}, {"hostname", own_hostname()}});
    joined.first_lines = joined.line.await(answer_s);
    if (!joined.first_lines.empty()) {
      if (joined.first_lines.front().has("refused")) throw Error(joined.first_lines.front().text("refused"));
      return joined;
    }
    if (!joined.line.has_other_token()) continue;
    obstacle =
        fmt::format("the chief at {} has another token; give every task the same POSEIDON_TOKEN", address.address());
    if (meeting.address) throw Error(obstacle);  // A folder's may be an earlier job's port, which another has now.
  }
  return std::nullopt;
}

}  // namespace

Joined join_leader(const Job& job, const MeetingKey& key, const RunLog& log) {
  constexpr double retry_s = 0.25;
  const std::string& leader = job.meeting->tasks[job.meeting->leader()];
  Reminder reminder;
  for (const auto start = Clock::now(); stop_signal() == 0; wait_readable(stop_descriptor(), retry_s)) {
    std::string obstacle;
    if (std::optional<Joined> joined = try_to_join(job, key, obstacle)) return std::move(*joined);
    if (seconds_since(start) > job.config.stall_timeout_s) {
      throw Error(fmt::format("the chief, {}, did not come in {:g} s ('stall_timeout'): {}", leader,
                              job.config.stall_timeout_s, obstacle));
    }
    const std::string text = fmt::format("waiting for the chief, {}: {}", leader, obstacle);
    if (reminder.is_due(text)) log.say(text);
  }
  throw Error(stopped_by_signal());
}

void check_no_other_leader(const Job& job, const MeetingKey& key) {
  std::string ignored;
  if (!job.meeting->address) try_to_join(job, key, ignored);
}

}  // namespace poseidon::launcher
