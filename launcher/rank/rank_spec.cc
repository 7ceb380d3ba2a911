#include "launcher/rank/rank_spec.h"

#include <fmt/core.h>
#include <sched.h>

#include <algorithm>
#include <fstream>
#include <map>
#include <thread>

#include "core/keeper/status_page.h"
#include "launcher/job/daemon.h"
#include "launcher/job/mpirun_command.h"
#include "launcher/os/token.h"
#include "launcher/os/variables.h"

namespace poseidon::launcher {
namespace {

const std::string& machine_of(const Node& node) { return node.machine.empty() ? node.host : node.machine; }

/// A *group* is what one torchrun would start: a machine's workers, or those of a task that is a whole node.
Environment torchrun_variables(const JobSpec& job, const Node& me) {
  const bool has_node_tasks = job.rendezvous && !job.rendezvous->node_workers.empty();
  const auto group_of = [&](const Node& node) -> const std::string& {
    return has_node_tasks ? node.host : machine_of(node);
  };
  std::map<std::string_view, int> group_ranks;
  int local_rank = 0;
  int local_size = 0;
  for (const Node& node : job.cluster.ranks) {
    if (node.role != Role::worker) continue;
    group_ranks.try_emplace(group_of(node), static_cast<int>(group_ranks.size()));
    local_size += int{group_of(node) == group_of(me)};
    local_rank += int{group_of(node) == group_of(me) && node.index < me.index};
  }
  const std::string size = std::to_string(job.cluster.count(Role::worker));
  const auto unless_named = [&](const char* name, const char* value) {
    return job.forwarded.contains(name) ? job.forwarded.at(name) : value;
  };
  const std::string run_id = unless_named("TORCHELASTIC_RUN_ID", "poseidon");
  return {{"RANK", std::to_string(me.index)},
          {"WORLD_SIZE", size},
          {"LOCAL_RANK", std::to_string(local_rank)},
          {"LOCAL_WORLD_SIZE", std::to_string(local_size)},
          {"GROUP_RANK", std::to_string(group_ranks.at(group_of(me)))},
          {"GROUP_WORLD_SIZE", std::to_string(group_ranks.size())},
          {"ROLE_NAME", unless_named("ROLE_NAME", "default")},
          {"ROLE_RANK", std::to_string(me.index)},
          {"ROLE_WORLD_SIZE", size},
          {"TORCHELASTIC_RUN_ID", run_id},
          {own_run_id_variable, run_id},
          {"TORCHELASTIC_RESTART_COUNT", std::to_string(job.history.restarts)},
          {"TORCHELASTIC_MAX_RESTARTS", std::to_string(job.recovery.max_restarts)},
          {"TORCHELASTIC_USE_AGENT_STORE", "False"}};
}

}  // namespace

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
    return node.role == Role::worker && machine_of(node) == machine_of(me);
  };
  const auto local_workers = static_cast<int>(std::ranges::count_if(ranks, is_local_worker));
  Environment variables = listening_variables(job);
  variables[variable_of("client_id")] = std::to_string(me.role == Role::worker ? me.index : -1);
  if (me.role == Role::worker) variables.merge(torchrun_variables(job, me));
  // python/poseidon_startup.py reads it.
  if (job.replaces_ddp) variables["_POSEIDON_REPLACE_DDP"] = std::to_string(job.cluster.count(Role::worker));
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
          job.history.saved,
          job.has_other_hosts,
          job.shows(me),
          job.is_held};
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
  if (works) {
    unless_set("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1");
    given["TORCHELASTIC_ERROR_FILE"] = fmt::format("{}/worker{}.error.json", workload.logs, spec.node.index);
  }
  if (!interface.empty()) {
    unless_set("NCCL_SOCKET_IFNAME", '=' + interface);  // Without "=", eth1 would match eth10 too.
    unless_set("GLOO_SOCKET_IFNAME", interface);
  }
  preload_bind_library(given);
  return given;
}

void keep_own_subnets(Environment& environment, Words subnets, const std::vector<Address>& addresses) {
  const auto list = environment.find("OMPI_MCA_btl_tcp_if_include");
  if (list == environment.end() || list->second != join(subnets, ",")) return;
  std::erase_if(subnets, [&](const std::string& subnet) { return !address_on(addresses, {subnet}); });
  if (!subnets.empty()) list->second = join(subnets, ",");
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
