// Turns the command line, the settings and the scheduler's variables into a JobSpec.
#include <fmt/core.h>
#include <unistd.h>

#include <filesystem>

#include "core/settings/roles.h"
#include "core/transport/shared_memory.h"
#include "launcher/describe/command_line.h"
#include "launcher/describe/slurm_gpus.h"
#include "launcher/describe/sources.h"
#include "launcher/net/network.h"
#include "launcher/os/process.h"
#include "launcher/os/token.h"
#include "launcher/os/variables.h"

namespace poseidon::launcher {
namespace {

namespace fs = std::filesystem;

/// For all host names together. A name that takes longer is left to ssh, and may be an alias that only ssh knows.
constexpr double lookup_s = 2;

/// A relative path starts from the current folder, or from the config's if only that has it.
std::string locate(const std::string& path, const Config& config) {
  if (path.empty() || path.starts_with("~/")) return path;
  const fs::path beside = fs::path(config.file).parent_path() / path;
  std::error_code ignored;
  std::string full = fs::absolute(!fs::exists(path, ignored) && fs::exists(beside, ignored) ? beside : fs::path(path))
                         .lexically_normal();
  if (full.size() > 1 && full.ends_with('/')) full.pop_back();
  return full;
}

std::optional<Rendezvous> read_tasks(const JobSpec& job, const CommandLine& line, const Environment& environment) {
  const Config& config = job.config;
  Config without_needs = config;  // The chief of an elastic job starts a server if that needs one, and has none.
  without_needs.staleness = 0;
  without_needs.scheme = Config().scheme;
  const bool is_elastic = line.recovery.is_elastic();
  std::optional<Rendezvous> rendezvous = read_rendezvous(
      line.task, is_elastic && config.servers == 0 ? without_needs : config, job.workload.role_hint(), environment);
  if (!rendezvous) return rendezvous;
  const Cluster cluster = cluster_of(rendezvous->tasks, rendezvous->roles);
  check_cluster(cluster, is_elastic ? without_needs : config);
  check_training(config, cluster.count(Role::worker), /*servers=*/1);
  return rendezvous;
}

/// Host lists and -n come first, then the flags of other sources, and last what a scheduler has left in variables.
void read_source(JobSpec& job, const CommandLine& line, const Environment& environment) {
  const Config& config = job.config;
  const bool is_listed = line.local_workers || !config.worker_nodes.empty() || !config.server_nodes.empty();
  const int sources = int{is_listed} + int{!line.hostfile.empty()} + int{line.task.any()};
  if (sources > 1)
    throw Error("the hosts are given twice; choose -n, 'worker_nodes', --hostfile, or the flags of tasks");
  const std::string hostfile = sources == 0 ? value_of(environment, hostfile_variable) : line.hostfile;
  const std::string tf_config(trim(value_of(environment, "TF_CONFIG")));
  if (line.task.any() || (sources == 0 && !tf_config.empty() && tf_config != "{}")) {
    job.rendezvous = read_tasks(job, line, environment);
    job.login.by = Login::By::tasks;
    job.cluster = job.rendezvous ? job.rendezvous->cluster() : cluster_of({this_host}, {Role::worker});
  } else if (!hostfile.empty() || (sources == 0 && job.is_in_slurm)) {
    if (hostfile.empty()) job.login.by = Login::By::slurm;
    const Words hosts = hostfile.empty() ? slurm_hosts(environment) : read_hostfile(hostfile);
    job.cluster = cluster_of(hosts, assign_roles(config, hosts, std::vector(hosts.size(), job.workload.role_hint())));
    check_cluster(job.cluster, config);
  } else {
    try {
      job.cluster = cluster_from(config, line.local_workers);
    } catch (const Error& error) {
      throw Error(config.file.empty() ? error.what() : fmt::format("{}: {}", config.file, error.what()));
    }
  }
}

void find_this_host(Cluster& cluster, bool may_look_up) {
  Words hosts = cluster.rank_hosts();
  hosts.push_back(cluster.master);
  const std::set<std::string> own = own_names_among(hosts, may_look_up ? lookup_s : 0);
  for (Node& node : cluster.ranks) node.host = own.contains(node.host) ? this_host : node.host;
  if (own.contains(cluster.master)) cluster.master = this_host;
}

Workload describe_workload(const CommandLine& line, const Config& config, const Environment& environment) {
  Workload workload{line.command.empty() ? Words{config.command} : line.command,
                    line.command.empty(),
                    fs::current_path(),
                    {},
                    value_of(environment, "PATH"),
                    locate(config.virtualenv, config)};
  if (workload.virtualenv.find(':') != std::string::npos) {
    throw Error(fmt::format("virtualenv: {} has a colon, which no folder on a PATH can have",
                            shell_quote(workload.virtualenv)));
  }
  return workload;
}

void choose_variables(JobSpec& job, Words named, const Environment& environment) {
  append(named, job.options.variables);
  job.forwarded = named_variables(environment, named);
  // A scheduler gives each host its variables itself, and CUDA_VISIBLE_DEVICES may differ.
  Environment usual = job.login.by == Login::By::slurm ? environment : library_variables(environment);
  if (job.login.by == Login::By::ssh) usual.merge(machine_variables(environment));
  usual.merge(matched_variables(environment, named));
  std::erase_if(usual, [&](const auto& variable) {
    return job.forwarded.contains(variable.first) || variable.first == token_variable ||
           variable.first.starts_with("SLURM_");
  });
  job.withheld = take_credentials(usual);
  if (job.login.by == Login::By::ssh) job.forwarded.merge(usual);
  if (job.login.by == Login::By::tasks) job.defaults = usual;
  if (const auto path = job.forwarded.extract("PATH")) job.workload.path = path.mapped();
}

/// The ranks get the options that srun must not. mpirun's own SLURM_GPUS is not the job's, so they get that too.
void read_slurms_gpus(JobSpec& job, const Environment& environment) {
  job.slurm_gpus = slurm_gpus(environment);
  job.forwarded.merge(slurm_gpu_options(environment));
  int total = 0;
  for (const auto& node : job.slurm_gpus) total += node.second;
  if (total > 0) job.forwarded.try_emplace("SLURM_GPUS", std::to_string(total));
}

}  // namespace

JobSpec describe_job(const CommandLine& line, const Environment& environment) {
  JobSpec job;
  job.config = load_config(line.settings, environment);
  const Config& config = job.config;
  job.options = read_mpirun_options(line.mpirun_args, environment);
  job.login = {job.options.ssh, job.options.ssh_options, config.username, expand_home(locate(config.pem_file, config)),
               config.ssh_port};
  job.is_in_slurm = !value_of(environment, "SLURM_JOB_NODELIST").empty();
  job.workload = describe_workload(line, config, environment);
  job.out = expand_home(line.out);
  read_source(job, line, environment);
  const Login::By by = job.login.by;
  if (by != Login::By::tasks) find_this_host(job.cluster, !line.dry_run && by == Login::By::ssh);
  if (by == Login::By::tasks) job.login.ssh = {"psd_run", "@login", "PORT"};
  if (job.rendezvous && config.ship)
    throw Error("--ship is not for tasks that start separately, since each starts in a folder of its own");
  job.recovery = line.recovery;
  job.shown = line.shown;
  job.replaces_ddp = line.replaces_ddp;
  if (job.replaces_ddp && config.staleness != 0)
    throw Error("--replace_ddp gives DDP's results, so 'staleness' must be 0");
  job.has_shared_memory = has_shared_memory_for(static_cast<int>(job.cluster.ranks.size()));
  const bool has_nodes = job.rendezvous && !job.rendezvous->node_workers.empty();  // Only they know their workers.
  if (const int workers = job.cluster.count(Role::worker); line.recovery.min_workers > workers && !has_nodes) {
    throw Error(
        fmt::format("--min_workers is {}, but the job has {}", line.recovery.min_workers, count_of(workers, "worker")));
  }
  choose_variables(job, line.variables, environment);
  if (by == Login::By::slurm) read_slurms_gpus(job, environment);
  job.mpirun = job.workload.find_mpirun().value_or("mpirun");
  if (by != Login::By::tasks) job.program_folder = own_folder();
  const std::string slurms_name = by == Login::By::slurm ? value_of(environment, "SLURMD_NODENAME") : "";
  job.hostname = slurms_name.empty() ? own_hostname() : slurms_name;

  const bool is_local = job.cluster.rank_hosts() == Words{this_host} && job.cluster.master == this_host;
  if (!is_local && by != Login::By::tasks)
    job.master.host = job.cluster.master == this_host ? job.hostname : job.cluster.master;
  if (!config.master_address.empty()) {
    const Endpoint given = Endpoint::parse(config.master_address);
    job.master.port = given.port;
    job.has_master_ip = is_outer_ipv4(given.host);
    if (job.has_master_ip) job.master.host = given.host;
  }
  if (!is_local && by == Login::By::ssh && !line.dry_run && !job.login.pem_file.empty()) {
    const std::string what = fmt::format("pem_file: cannot read {}", shell_quote(job.login.pem_file));
    if (access(job.login.pem_file.c_str(), R_OK) != 0) throw_errno(what);
  }
  return job;
}

}  // namespace poseidon::launcher
