#include "launcher/job/mpirun_command.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "launcher/job/daemon.h"
#include "launcher/os/stop_signal.h"
#include "launcher/preload/bind.h"

namespace poseidon::launcher {
namespace {

bool is_on_this_host(const JobSpec& job) { return job.cluster.rank_hosts() == Words{this_host}; }

/// All daemons get one list, and warn of each subnet that they are not on. Pods have a subnet each, but all have eth0.
std::string daemons_networks(const JobSpec& job) {
  const bool has_one_name = job.interfaces.size() == 1 && is_alphanumeric(*job.interfaces.begin(), "_-.");
  return job.subnets.size() > 1 && has_one_name ? *job.interfaces.begin() : join(job.subnets, ",");
}

/// The MCA parameters whose defaults do not suit, in names that Open MPI 4 and 5 both take.
std::vector<std::pair<std::string, std::string>> parameters(const JobSpec& job) {
  const Login::By by = job.login.by;
  const char* const paths = is_on_this_host(job) && job.has_shared_memory ? "self,vader"
                            : by == Login::By::tasks                      ? "self,tcp"
                                                                          : "self,vader,tcp";
  std::vector<std::pair<std::string, std::string>> all{
      {"pml", "ob1"}, {"btl", paths}, {"btl_tcp_disable_family", "6"}, {"oob_tcp_disable_ipv6_family", "1"}};
  // mpirun would sleep for two seconds while it ends the ranks. The keepers have given them their time by then.
  all.emplace_back("odls_base_sigkill_timeout", "0");
  // Open MPI would hold the hosts against the allocation's.
  if (job.is_in_slurm && by != Login::By::slurm) all.insert(all.end(), {{"plm", "^slurm"}, {"ras", "^slurm"}});
  const std::string networks = job.cluster.is_local() ? "lo" : join(job.subnets, ",");
  if (!networks.empty()) all.emplace_back("btl_tcp_if_include", networks);
  if (is_on_this_host(job)) return all;

  // The daemons of Open MPI 5 refuse loopback.
  if (!networks.empty() && (networks != "lo" || job.mpi.starts_with("4.")))
    all.emplace_back("oob_tcp_if_include", networks == "lo" ? networks : daemons_networks(job));
  const std::string runtime = job.mpi.starts_with("5.") ? "prte" : "orte";
  // Unless another host's name has a dot, mpirun cuts its own there, and would miss it in the hostfile.
  if (std::ranges::any_of(job.cluster.ranks, [](const Node& node) { return node.host.find('.') != std::string::npos; }))
    all.emplace_back(runtime + "_keep_fqdn_hostnames", "1");
  all.emplace_back("regx", "naive");  // The default hangs on a host name with "_" or ":".
  const std::string daemon = job.mpirun.ends_with(wheels_mpirun) ? wheels_daemon : runtime + 'd';
  // A shell that stayed the daemon's parent would die of a stop signal.
  all.emplace_back(runtime + "_launch_agent",
                   (by == Login::By::slurm ? "" : "exec ") + without_stop_signals() + daemon);
  // Open MPI gives up an idle connection after nine probes.
  all.emplace_back("oob_tcp_keepalive_intvl",
                   std::to_string(std::lround(std::clamp(job.config.timeout_s / 8, 20.0, 3e4))));
  if (by == Login::By::slurm) return all;
  all.emplace_back("plm_rsh_no_tree_spawn", "1");
  // mpirun ends the job if its ssh fails, as when the other host shuts down. The daemon itself needs no login to last.
  all.emplace_back("plm_rsh_agent", (by == Login::By::ssh ? "setsid --fork " : without_stop_signals()) +
                                        "psd_run @agent " + join(job.login.ssh, " "));
  if (by == Login::By::ssh) {
    all.emplace_back("plm_rsh_args", join(job.login.options(), " "));
  } else {
    // The hosts' names are made up, and a daemon must stay its task's child.
    all.insert(all.end(), {{"if_base_do_not_resolve", "1"}, {runtime + "_leave_session_attached", "1"}});
  }
  return all;
}

bool is_given(const MpirunOptions& options, std::string name) {
  if (options.given.contains(name)) return true;
  // Open MPI takes a list of interfaces to use or one to avoid, but not both.
  const std::size_t include = name.find("_include");
  return include != std::string::npos && options.given.contains(name.replace(include, name.size(), "_exclude"));
}

}  // namespace

Environment listening_variables(const JobSpec& job) {
  const Words& users = job.options.networks;
  const bool excludes = std::ranges::any_of(job.options.given, [](auto& name) { return name.ends_with("if_exclude"); });
  if (job.cluster.is_local()) {
    const bool calls_outer_address = excludes || std::ranges::count(users, "lo") < std::ssize(users) ||
                                     (!is_on_this_host(job) && !job.mpi.starts_with("4."));
    return {{networks_variable, calls_outer_address ? "" : "lo"}};
  }
  if (excludes) return {};
  Words networks = job.subnets;
  append(networks, users);
  return {{networks_variable, join(networks, ",")}};
}

MpirunCommand mpirun_command(const JobSpec& job) {
  MpirunCommand command{{}, listening_variables(job), {job.mpirun}};
  command.variables[agent_variable] =
      to_line(AgentSpec{job.login.ssh.size() + job.login.options().size(), job.own_program({"psd_run", "@daemon"}),
                        job.login.by == Login::By::ssh});
  // For the srun that starts a daemon on each host but this one.
  int gpus = 0;
  for (const std::string& host : job.cluster.rank_hosts())
    gpus += job.slurm_gpus.contains(host) ? job.slurm_gpus.at(host) : 0;
  if (gpus > 0) command.variables["SLURM_GPUS"] = std::to_string(gpus);
  for (const Node& node : job.cluster.ranks)
    command.hostfile += (node.host == this_host ? job.hostname : node.host) + '\n';

  // "seq" gives each line of the hostfile one rank, whatever the host's count of cores. Open MPI 5 stops at that count
  // all the same where several names in /etc/hosts stand for loopback.
  Words& argv = command.argv;
  append(argv, {"--allow-run-as-root", "-np", std::to_string(job.cluster.ranks.size()), "--hostfile", job.hostfile,
                "--map-by", job.mpi.starts_with("4.") ? "seq" : "seq:oversubscribe"});
  if (!job.options.given.contains("bind-to")) append(argv, {"--bind-to", "none"});
  for (const auto& [name, value] : parameters(job)) {
    if (!is_given(job.options, name)) append(argv, {"--mca", name, value});
  }
  append(argv, job.options.words);

  // Every rank starts as the same program, since "seq" cannot place several.
  append(argv, job.own_program({"psd_run", "@rank", job.launcher.address(), fmt::to_string(job.config.timeout_s),
                                std::to_string(job.recovery.grace_s)}));
  return command;
}

}  // namespace poseidon::launcher
