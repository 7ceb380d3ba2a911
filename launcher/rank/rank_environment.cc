#include "launcher/rank/rank_environment.h"

#include <sched.h>

#include <algorithm>
#include <fstream>
#include <thread>

#include "launcher/job/daemon.h"
#include "launcher/os/token.h"
#include "launcher/os/variables.h"

namespace poseidon::launcher {

Environment rank_environment(Environment given, const Cluster& cluster, std::size_t rank, const Workload& workload,
                             const HostShare& host) {
  const Node& me = cluster.ranks.at(rank);
  const bool works = me.role == Role::worker;
  given.erase(token_variable);  // A program that prints its environment would put it in a log.
  given.erase(agent_variable);
  if (const auto task = given.extract(task_variable)) {
    given["TMPDIR"] = Fields::from_line(task.mapped()).text("tmpdir");
    if (given["TMPDIR"].empty()) given.erase("TMPDIR");
  }
  given[variable_of("client_id")] = std::to_string(works ? me.index : -1);
  given["PATH"] = workload.path_here();
  if (works) given["PWD"] = workload.folder;
  if (!workload.virtualenv.empty()) {
    given["VIRTUAL_ENV"] = workload.virtualenv_here();
    given.erase("PYTHONHOME");
  }

  const auto unless_set = [&](const char* name, const std::string& value) {
    if (value_of(given, name).empty()) given[name] = value;
  };
  const auto is_neighbour = [&](const Node& node) { return node.role == Role::worker && node.host == me.host; };
  const auto neighbours = std::ranges::count_if(cluster.ranks, is_neighbour);
  if (works) {
    // As torchrun sets them.
    given["RANK"] = std::to_string(me.index);
    given["WORLD_SIZE"] = std::to_string(cluster.count(Role::worker));
    given["LOCAL_RANK"] = std::to_string(std::ranges::count_if(std::span(cluster.ranks).first(rank), is_neighbour));
    given["LOCAL_WORLD_SIZE"] = std::to_string(neighbours);
  }
  unless_set("OMP_NUM_THREADS", std::to_string(works ? std::max<std::ptrdiff_t>(host.cores / neighbours, 1) : 1));
  unless_set("PYTHONUNBUFFERED", "1");
  if (!host.interface.empty()) {
    unless_set("NCCL_SOCKET_IFNAME", '=' + host.interface);  // Without "=", eth1 would match eth10 too.
    unless_set("GLOO_SOCKET_IFNAME", host.interface);
  }
  return given;
}

int usable_cores() {
  cpu_set_t allowed;
  long cores =
      sched_getaffinity(0, sizeof(allowed), &allowed) == 0 ? CPU_COUNT(&allowed) : std::thread::hardware_concurrency();
  long quota = 0;
  long period = 0;
  if (std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period) cores = std::min(cores, quota / period);
  return static_cast<int>(std::max(cores, 1L));
}

}  // namespace poseidon::launcher
