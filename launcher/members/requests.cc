#include "launcher/members/requests.h"

#include <fmt/core.h>
#include <unistd.h>

#include <filesystem>
#include <thread>

#include "launcher/os/token.h"

namespace poseidon::launcher {
namespace {

constexpr std::string_view request_prefix = "request-";
constexpr std::string_view answer_prefix = "answer-";
constexpr std::chrono::milliseconds request_interval{100};
constexpr int host_waits = 1;
constexpr int request_refused = 2;

}  // namespace

int request_resize(const RunningJob& job, const Words& added, const Words& dropped) {
  if (job.path.empty()) throw Error("only the user who has started a job can resize it, on the host where that was");
  const std::string id = job_token("");
  const auto path_of = [&](std::string_view prefix) { return fmt::format("{}/{}{}", job.path, prefix, id); };
  write_file(path_of(request_prefix), to_line({{"add", added}, {"drop", dropped}}), "cannot ask the job");
  const auto is_this = [&](const RunningJob& each) { return each.path == job.path; };
  for (; std::ranges::any_of(running_jobs(), is_this); std::this_thread::sleep_for(request_interval)) {
    const Json answer = from_line(first_line_of(path_of(answer_prefix)));
    if (answer.empty()) continue;
    unlink(path_of(answer_prefix).c_str());
    const std::string text = answer.at("text");
    if (answer.at("status") == request_refused) throw Error(text);
    write_all(STDOUT_FILENO, text + '\n');
    return answer.at("status");
  }
  throw Error("the job has ended meanwhile");
}

void HostRequests::take(const std::function<Aliases()>& aliases) {
  if (Clock::now() - looked_at_ < request_interval) return;
  looked_at_ = Clock::now();
  std::error_code ignored;
  for (const std::filesystem::path& path : std::filesystem::directory_iterator(folder_.path(), ignored)) {
    const std::string name = path.filename();
    if (!name.starts_with(request_prefix)) continue;
    const Json asked = from_line(first_line_of(path));
    unlink(path.c_str());
    Request request{name.substr(request_prefix.size()), !asked.value("add", Words()).empty()};
    const Words names = asked.value(request.adds ? "add" : "drop", Words());
    request.names = some_of(names);
    try {
      request.hosts = request.adds ? add(names, aliases()) : drop(names, aliases());
      log_.note(fmt::format("--{}_host {}", request.adds ? "add" : "drop", request.names));
      open_.push_back(std::move(request));
    } catch (const Error& error) {
      reply(request, request_refused, error.what());
    }
  }
}

Words HostRequests::hosts_named(const std::string& name, const Aliases& aliases) const {
  std::set<std::string> hosts;
  for (const Roster::Entry& entry : roster_.entries()) {
    if (entry.candidate.name == name || entry.candidate.host == name) hosts.insert(entry.candidate.host);
  }
  for (auto [each, end] = aliases.equal_range(name); each != end; ++each) {
    if (roster_.find(each->second) != nullptr) hosts.insert(each->second);
  }
  return {hosts.begin(), hosts.end()};
}

Words HostRequests::add(const Words& names, const Aliases& aliases) {
  Words listed;
  for (const std::string& name : names) {
    const Words known = hosts_named(name, aliases);
    listed.push_back(known.empty() ? name : known.front());
  }
  return pool_.add(listed);
}

Words HostRequests::drop(const Words& names, const Aliases& aliases) {
  Words hosts;
  for (const std::string& name : names) {
    const Words named = hosts_named(name, aliases);
    if (named.empty())
      throw Error(fmt::format("the job has no host {}; --status shows those that it has", excerpt(name)));
    append(hosts, named);
  }
  Roster without = roster_;
  for (const std::string& host : hosts) {
    pool_.check_may_drop(host);
    without.drop(host);
  }
  without.end_attempt();
  const bool has_member = std::ranges::any_of(hosts, [&](const auto& host) { return roster_.find(host)->is_member; });
  // A worker that stays brings the checkpoint.
  if (has_member && (!without.are_enough(without.wanted()) || without.workers_on(without.members()) == 0)) {
    throw Error(fmt::format("without {}, the job would have {}, which is too few; add another host first",
                            some_of(names), count_of(without.workers_on(without.members()), "worker")));
  }
  for (const std::string& host : hosts) roster_.drop(host);
  return hosts;
}

void HostRequests::answer(const std::string& obstacle) {
  std::erase_if(open_, [&](Request& request) {
    return request.adds ? answer_add(request, obstacle) : answer_drop(request, obstacle);
  });
}

bool HostRequests::answer_add(Request& request, const std::string& obstacle) {
  const bool is_new = std::exchange(request.is_new, false);
  Words reasons;
  for (const std::string& host : request.hosts) {
    const Roster::Entry* const entry = roster_.find(host);
    if (entry != nullptr && is_new) roster_.pardon(host);
    if (entry != nullptr && entry->is_member) continue;
    const std::string reason = entry == nullptr                                ? "it has been dropped"
                               : entry->candidate.presence == Presence::absent ? entry->candidate.absence
                               : entry->fault.empty()                          ? obstacle
                                                                               : entry->fault;
    if (reason.empty()) return false;
    reasons.push_back(fmt::format("{} waits: {}", roster_.names_of({host}), reason));
  }
  const std::string workers = count_of(roster_.workers_on(roster_.members()), "worker");
  reasons.empty()
      ? reply(request, EXIT_SUCCESS, fmt::format("the job goes on with {}, and has {}", request.names, workers))
      : reply(request, host_waits, join(reasons, "\n"));
  return true;
}

bool HostRequests::answer_drop(const Request& request, const std::string& obstacle) {
  std::string refusal;
  for (const std::string& host : request.hosts) {
    const Roster::Entry* const entry = roster_.find(host);
    if (entry == nullptr || !entry->is_member) continue;
    if (entry->is_dropped && obstacle.empty()) return false;
    if (entry->is_dropped) roster_.pardon(host, obstacle);
    refusal =
        fmt::format("{} stays: {}", entry->candidate.name, entry->fault.empty() ? "it was added again" : entry->fault);
  }
  refusal.empty() ? reply(request, EXIT_SUCCESS, "the job goes on without " + request.names)
                  : reply(request, request_refused, refusal);
  return true;
}

void HostRequests::reply(const Request& request, int status, const std::string& text) const try {
  std::ignore =
      folder_.write(fmt::format("{}{}", answer_prefix, request.id), to_line({{"status", status}, {"text", text}}));
} catch (const Error& error) {
  log_.say(fmt::format("warning: {}", error.what()));
}

}  // namespace poseidon::launcher
