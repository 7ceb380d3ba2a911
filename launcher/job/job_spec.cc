#include "launcher/job/job_spec.h"

#include <algorithm>
#include <cmath>

#include "launcher/job/daemon.h"
#include "launcher/os/stop_signal.h"
#include "launcher/os/variables.h"

namespace poseidon::launcher {
namespace {

bool is_on_this_host(const Job& job) { return job.cluster.rank_hosts() == Words{this_host}; }

std::optional<std::string> networks_to_listen_on(const Job& job) {
  const Words& users = job.options.networks;
  const bool excludes = std::ranges::any_of(job.options.given, [](auto& name) { return name.ends_with("if_exclude"); });
  if (job.cluster.is_local()) {
    const bool calls_outer_address = excludes || std::ranges::count(users, "lo") < std::ssize(users) ||
                                     (!is_on_this_host(job) && !job.mpi.starts_with("4."));
    return calls_outer_address ? "" : "lo";
  }
  if (excludes) return std::nullopt;
  Words networks = job.subnets;
  append(networks, users);
  return join(networks, ",");
}

Fields agents_order(const Job& job, const std::optional<std::string>& networks) {
  Words daemon = program_lookup(job.program_folder, job.workload, job.forwarded);
  append(daemon, {"psd_run", "@daemon"});
  if (networks) append(daemon, Fields{{"networks", *networks}}.words());
  const std::size_t login_words = job.login.ssh.size() + job.login.options().size();
  Fields order{{"login_words", std::to_string(login_words)}};
  if (job.login.by == Login::By::ssh) order.add("is_detached", "yes");
  return order.add_each("daemon", daemon);
}

/// The MCA parameters whose defaults do not suit, in names that Open MPI 4 and 5 both take.
std::vector<std::pair<std::string, std::string>> parameters(const Job& job) {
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
    all.emplace_back("oob_tcp_if_include", networks);
  const std::string runtime = job.mpi.starts_with("5.") ? "prte" : "orte";
  // Unless another host's name has a dot, mpirun cuts its own there, and would miss it in the hostfile.
  if (std::ranges::any_of(job.cluster.ranks, [](const Node& node) { return node.host.find('.') != std::string::npos; }))
    all.emplace_back(runtime + "_keep_fqdn_hostnames", "1");
  all.emplace_back("regx", "naive");  // The default hangs on a host name with "_" or ":".
  // A shell that stayed the daemon's parent would die of a stop signal.
  all.emplace_back(runtime + "_launch_agent", (by == Login::By::slurm ? "" : "exec ") + shield() + runtime + 'd');
  // Open MPI gives up an idle connection after nine probes.
  all.emplace_back("oob_tcp_keepalive_intvl",
                   std::to_string(std::lround(std::clamp(job.config.timeout_s / 8, 20.0, 3e4))));
  if (by == Login::By::slurm) return all;
  all.emplace_back("plm_rsh_no_tree_spawn", "1");
  // mpirun ends the job if its ssh fails, as when the other host shuts down. The daemon itself needs no login to last.
  all.emplace_back("plm_rsh_agent",
                   (by == Login::By::ssh ? "setsid --fork " : shield()) + "psd_run @agent " + join(job.login.ssh, " "));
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

void drop_hosts(Job& job, const Words& hosts) {
  const auto is_lost = [&](const std::string& host) { return std::ranges::count(hosts, host) > 0; };
  Cluster& cluster = job.cluster;
  const bool had_servers = cluster.count(Role::server) > 0;
  std::erase_if(cluster.ranks, [&](const Node& node) { return is_lost(node.host); });
  if (cluster.count(Role::worker) == 0) return;
  if (had_servers && cluster.count(Role::server) == 0)
    cluster.ranks.push_back({Role::server, 0, cluster.chiefs_host()});
  std::map<Role, Words> lists;
  for (Node& node : cluster.ranks) {
    node.index = static_cast<int>(lists[node.role].size());
    lists[node.role].push_back(node.host);
  }
  job.config.given["worker_nodes"] = join(lists[Role::worker], ",");
  job.config.given["server_nodes"] = join(lists[Role::server], ",");
  job.config.given["servers"] = std::to_string(lists[Role::server].size());
  if (is_lost(cluster.master)) {
    cluster.master = this_host;
    job.has_master_ip = false;
  }
  if (!job.has_master_ip) job.master.host = Job().master.host;  // The preflight finds one for other hosts.
}

Environment setting_variables(const Job& job) {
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
  Environment variables{{"MASTER_ADDR", job.rendezvous.host}, {"MASTER_PORT", std::to_string(job.rendezvous.port)}};
  std::erase_if(variables, [&](const auto& variable) { return job.forwarded.contains(variable.first); });
  for (const auto& [key, value] : settings) {
    if (!value.empty()) variables[variable_of(key)] = value;
  }
  return variables;
}

Fields briefing_of(const Job& job, std::size_t rank) {
  Environment variables = setting_variables(job);
  variables.insert(job.forwarded.begin(), job.forwarded.end());
  if (job.cluster.ranks.at(rank).host == this_host) variables.insert(job.withheld.begin(), job.withheld.end());
  Fields briefing = job.workload.fields();
  briefing.add_each("variable", assignments_of(variables)).add_each("default", assignments_of(job.defaults));
  if (const std::optional<std::string> networks = networks_to_listen_on(job)) briefing.add("networks", *networks);
  return briefing.add("reports", Endpoint{job.master.host, job.reports_port}.address());
}

MpirunCommand translate(const Job& job) {
  MpirunCommand command{{}, {}, networks_to_listen_on(job), {job.mpirun}};
  command.variables[agent_variable] = agents_order(job, command.networks).line();
  for (const Node& node : job.cluster.ranks)
    command.hostfile += (node.host == this_host ? job.hostname : node.host) + '\n';

  // "seq" gives each line of the hostfile one rank, whatever the host's count of cores.
  Words& argv = command.argv;
  append(argv, {"--allow-run-as-root", "-np", std::to_string(job.cluster.ranks.size()), "--hostfile", job.hostfile,
                "--map-by", "seq"});
  if (!job.options.given.contains("bind-to")) append(argv, {"--bind-to", "none"});
  for (const auto& [name, value] : parameters(job)) {
    if (!is_given(job.options, name)) append(argv, {"--mca", name, value});
  }
  append(argv, job.options.words);

  // Every rank starts as the same program, since "seq" cannot place several.
  append(argv, program_lookup(job.program_folder, job.workload, job.forwarded));
  append(argv, {"psd_run", "@rank"});
  Fields order{{"layout", encode_layout(job.cluster)},
               {"launcher", job.launcher.address()},
               {"timeout", std::to_string(std::lround(job.config.timeout_s))},
               {"grace", std::to_string(job.recovery.grace_s)}};
  if (job.step_saved_elsewhere > 0) order.add("saved", std::to_string(job.step_saved_elsewhere));
  append(argv, order.add_each("subnet", job.cluster.is_local() ? Words() : job.subnets).words());
  return command;
}

}  // namespace poseidon::launcher
