#include "launcher/rank/rank_spec.h"

#include <sched.h>

#include <algorithm>
#include <fstream>
#include <thread>

#include "launcher/job/daemon.h"
#include "launcher/job/mpirun_command.h"
#include "launcher/os/token.h"
#include "launcher/os/variables.h"

namespace poseidon::launcher {

Environment setting_variables(const JobSpec& job) {
  Settings settings = job.config.given;
  Words roles;
  for (const Node& node : job.cluster.ranks) roles.emplace_back(node.role == Role::worker ? "worker" : "ps");
  settings["roles"] = join(roles, ",");
  settings["distributed"] = "True";
  settings["master_address"] = job.master.address();
  settings.erase("client_id");
  if (!job.login.pem_file.empty()) settings["pem_file"] = job.login.pem_file;
  // Host lists that are too long for a variable stay behind. The roles say all that a rank needs of them.
  constexpr std::size_t longest_value = 120'000;
  if (std::max(settings["worker_nodes"].size(), settings["server_nodes"].size()) > longest_value) {
    settings["worker_nodes"] = settings["server_nodes"] = "";
  }
  Environment variables{{"MASTER_ADDR", job.torch_store.host}, {"MASTER_PORT", std::to_string(job.torch_store.port)}};
  std::erase_if(variables, [&](const auto& variable) { return job.forwarded.contains(variable.first); });
  for (const auto& [key, value] : settings) {
    if (!value.empty()) variables[variable_of(key)] = value;
  }
  return variables;
}

RankSpec rank_spec(const JobSpec& job, std::size_t rank) {
  const std::vector<Node>& ranks = job.cluster.ranks;
  const Node& me = ranks.at(rank);
  const auto is_local_worker = [&](const Node& node) {
    return node.role == Role::worker && (me.machine.empty() ? node.host == me.host : node.machine == me.machine);
  };
  const auto local_workers = static_cast<int>(std::ranges::count_if(ranks, is_local_worker));
  Environment variables = listening_variables(job);
  variables[variable_of("client_id")] = std::to_string(me.role == Role::worker ? me.index : -1);
  if (me.role == Role::worker) {
    // As torchrun sets them.
    variables["RANK"] = std::to_string(me.index);
    variables["WORLD_SIZE"] = std::to_string(job.cluster.count(Role::worker));
    variables["LOCAL_RANK"] = std::to_string(std::ranges::count_if(std::span(ranks).first(rank), is_local_worker));
    variables["LOCAL_WORLD_SIZE"] = std::to_string(local_workers);
  }
  variables.merge(setting_variables(job));
  variables.insert(job.forwarded.begin(), job.forwarded.end());
  if (me.host == this_host) variables.insert(job.withheld.begin(), job.withheld.end());
  return {me,
          job.workload,
          variables,
          job.defaults,
          job.cluster.is_local() ? Words() : job.subnets,
          static_cast<int>(ranks.size()),
          job.cluster.count(Role::server),
          local_workers,
          job.step_saved_elsewhere};
}

Environment rank_environment(const RankSpec& spec, Environment own, int cores, const std::string& interface) {
  const Workload& workload = spec.workload;
  const bool works = spec.node.role == Role::worker;
  Environment given = spec.variables;
  given.merge(own);
  given.insert(spec.defaults.begin(), spec.defaults.end());
  given.erase(token_variable);  // A program that prints its environment would put it in a log.
  given.erase(agent_variable);
  if (const auto task = given.extract(task_variable)) {
    given["TMPDIR"] = from_line(task.mapped()).at("tmpdir");
    if (given["TMPDIR"].empty()) given.erase("TMPDIR");
  }
  given["PATH"] = workload.path_here();
  if (works) given["PWD"] = workload.folder;
  if (!workload.virtualenv.empty()) {
    given["VIRTUAL_ENV"] = expand_home(workload.virtualenv);
    given.erase("PYTHONHOME");
  }

  const auto unless_set = [&](const char* name, const std::string& value) {
    if (value_of(given, name).empty()) given[name] = value;
  };
  unless_set("OMP_NUM_THREADS", std::to_string(works ? std::max(cores / spec.local_workers, 1) : 1));
  unless_set("PYTHONUNBUFFERED", "1");
  if (!interface.empty()) {
    unless_set("NCCL_SOCKET_IFNAME", '=' + interface);  // Without "=", eth1 would match eth10 too.
    unless_set("GLOO_SOCKET_IFNAME", interface);
  }
  preload_bind_library(given);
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
