#include "launcher/job/rendezvous.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <numeric>

#include "launcher/os/descriptor.h"
#include "launcher/os/job_folder.h"
#include "launcher/os/json_line.h"
#include "launcher/os/token.h"
#include "launcher/os/variables.h"

namespace poseidon::launcher {
namespace {

std::string path_in(const std::string& folder) { return folder + "/poseidon-chief"; }

}  // namespace

std::size_t Rendezvous::chief() const {
  return successor.value_or(std::ranges::find(roles, Role::worker) - roles.begin());
}

std::string Rendezvous::summary() const {
  std::string letters;
  for (const Role role : roles) letters += name_of(role).front();
  return fmt::format("{} from {} to {}, which 'servers', 'roles' or the command makes {} (w works, s serves)",
                     count_of(tasks.size(), "task"), tasks.front(), tasks.back(), letters);
}

std::string Rendezvous::host_of(std::size_t task) const {
  std::string name = tasks.at(task);
  std::ranges::replace(name, ' ', '-');
  return task == chief() ? this_host : "poseidon-" + name;
}

Cluster Rendezvous::cluster() const {
  Words hosts;
  std::vector<Role> ranks_roles;
  std::vector<std::size_t> order(tasks.size());
  std::iota(order.begin(), order.end(), 0);
  if (successor) std::ranges::stable_sort(order, {}, [&](std::size_t task) { return task != successor; });
  for (const std::size_t task : order) {
    const bool is_node = roles[task] == Role::worker && node_workers.contains(task);
    hosts.insert(hosts.end(), is_node ? node_workers.at(task) : 1, host_of(task));
    ranks_roles.resize(hosts.size(), roles[task]);
  }
  return cluster_of(hosts, ranks_roles);
}

std::string token_advice() {
  return "Tasks on several machines need the same secret in POSEIDON_TOKEN; make one with `openssl rand -hex 16`";
}

RendezvousToken RendezvousToken::of(const Rendezvous& rendezvous, const Environment& environment) {
  if (const std::string given = value_of(environment, token_variable); !given.empty()) {
    if (given == read_token_of(given))
      throw Error("POSEIDON_TOKEN holds a token that can only read. " + token_advice());
    return {job_token(given), true};
  }
  if (!rendezvous.is_local) throw Error("there is no token. " + token_advice());
  return {users_own_token()};
}

void RendezvousFile::post(const std::string& folder) const {
  std::error_code ignored;
  std::filesystem::create_directories(folder, ignored);
  write_file(path_in(folder), to_line(*this), "cannot write in the meeting folder " + shell_quote(folder));
}

std::optional<RendezvousFile> RendezvousFile::read(const std::string& folder) try {
  return from_line(first_line_of(path_in(folder))).get<RendezvousFile>();
} catch (const Json::exception&) {
  return std::nullopt;
}

void RendezvousFile::remove(const std::string& folder) const {
  if (read(folder) == *this) unlink(path_in(folder).c_str());
}

}  // namespace poseidon::launcher
