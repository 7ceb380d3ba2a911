// Starts a job, and starts it again after a failure.
#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>

#include "launcher/describe/slurm_gpus.h"
#include "launcher/describe/sources.h"
#include "launcher/job/mpirun_command.h"
#include "launcher/master/http.h"
#include "launcher/os/job_folder.h"
#include "launcher/os/stop_signal.h"
#include "launcher/os/token.h"
#include "launcher/os/variables.h"
#include "launcher/preflight/preflight.h"
#include "launcher/ship/ship.h"
#include "launcher/supervise/supervise.h"

namespace poseidon::launcher {
namespace {

/// Numbers the other ranks anew. The master, and the last server, move to a host that is left.
void drop_hosts(JobSpec& job, const Words& hosts) {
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
  if (!job.has_master_ip) job.master.host = JobSpec().master.host;  // The preflight finds one for other hosts.
}

/// For mpirun, and for the logins.
Environment environment_to_launch(const JobSpec& job, const Environment& inherited) {
  Environment environment = without_settings(inherited);
  environment.erase(hostfile_variable);
  environment[variable_of("pem_file")] = job.login.pem_file;
  if (!job.rendezvous) environment.erase(token_variable);
  if (job.login.by != Login::By::slurm) return environment;
  environment["SLURM_EXPORT_ENV"] = "ALL";  // After `sbatch --export`, srun would drop what the script has set.
  for (const auto& option : slurm_gpu_options(inherited)) environment.erase(option.first);
  // srun would send these in clear. The ranks that may have them get them from psd_run.
  std::erase_if(environment, [&](const auto& variable) {
    return job.withheld.contains(variable.first) ||
           (job.forwarded.contains(variable.first) && is_credential(variable.first, variable.second));
  });
  return environment;
}

/// Every attempt asks all hosts, so one that has come back takes part again. With `least` workers, silent ones may
/// drop.
JobSpec checked_job(JobSpec candidate, std::optional<int> least, const Environment& environment, const RunLog& log,
                    Shipper& shipper) {
  while (true) {
    try {
      if (candidate.config.ship) shipper.ship(candidate, environment, log);
      return preflight(candidate, environment, log);
    } catch (const SilentHosts& silent) {
      if (!least) throw;
      drop_hosts(candidate, silent.hosts);
      const int workers = candidate.cluster.count(Role::worker);
      if (workers < *least) {
        throw Error(fmt::format("{}\n  That leaves {}, and --min_workers is {}", silent.what(),
                                count_of(workers, "worker"), *least));
      }
      log.say(fmt::format("warning: going on without {}, from which no answer comes", join(silent.hosts, ", ")));
    }
  }
}

/// Returns the master's port, once it listens.
int set_up_master(RemoteCommand& master, const JobSpec& job, const HttpTokens& tokens) {
  master.send({{"tokens", tokens},
               {"address", job.master},
               {"launcher", job.launcher},
               {"logs", job.workload.logs},
               {"workers", job.cluster.count(Role::worker)},
               {"servers", job.cluster.count(Role::server)},
               {"timeout_s", job.config.timeout_s}});
  RemoteCommand::await_answers(std::array{&master});
  if (!master.answer().empty()) return master.answer().at("port");
  throw Error(fmt::format("the master did not start on {}: {}", job.cluster.master, master.explain_silence()));
}

/// The newest checkpoint that an attempt has told of.
struct Saved {
  std::int64_t step = 0;
  std::string host;
};

int attempt(JobSpec job, bool is_restart, const Environment& inherited, const RunLog& log, Saved& saved,
            Shipper& shipper) {
  // The keepers prove that they have the *key*. The tasks of a rendezvous share their token already. Elsewhere, a
  // token that the user knows may have been sent in clear, so it can only read.
  const std::string given = value_of(inherited, token_variable);
  const std::string token = job_token(given);
  const std::string key = given.empty() || job.rendezvous ? token : job_token("");
  HttpTokens readers{{read_token_of(token)}, token};
  if (token != key) readers.from_anywhere.push_back(token);

  Environment environment = environment_to_launch(job, inherited);
  const JobFolder folder;
  job.workload.logs = make_new_log_folder(job.out);
  try {
    job = checked_job(job, is_restart ? job.recovery.min_workers : std::nullopt, environment, log, shipper);
  } catch (const Error&) {
    rmdir(job.workload.logs.c_str());
    throw;
  }
  EventReceiver events(job, key);
  job.launcher.port = events.port();
  RemoteCommand master(job.login, job.cluster.master, job.own_program({"ps_master"}), environment);
  job.master.port = set_up_master(master, job, readers);
  environment[token_variable] = key;
  if (job.cluster.chiefs_host() != saved.host) job.step_saved_elsewhere = saved.step;

  job.hostfile = folder.write("hostfile", mpirun_command(job).hostfile);
  folder.publish({job.master.address(), job.workload.folder, read_token_of(token)});
  log.say(fmt::format(
      "{} and {} on {}; the master is at {}, and the logs are in {}",
      count_of(job.cluster.count(Role::worker), "worker"), count_of(job.cluster.count(Role::server), "server"),
      count_of(job.cluster.rank_hosts().size(), "host"), job.master.address(), shell_quote(job.workload.logs)));
  const Ending ending = supervise(job, environment, master, events, log);
  if (ending.saved_step > 0) saved = {ending.saved_step, job.cluster.chiefs_host()};
  return ending.status;
}

}  // namespace

int run_attempts(const JobSpec& job, const Environment& environment, const RunLog& log,
                 const std::function<void(JobSpec&)>& gather) {
  constexpr double longest_pause_s = 30;
  int status = not_started;
  double pause_s = 0;
  Saved saved;
  Shipper shipper;
  for (int restarts = 0;; ++restarts) {
    try {
      JobSpec gathered = job;
      gathered.restarts = restarts;
      if (gather) gather(gathered);
      status = attempt(std::move(gathered), restarts > 0, environment, log, saved, shipper);
      pause_s = 0;
    } catch (const std::exception& error) {
      end_descendants(0);
      log.say(fmt::format("error: {}", error.what()));
      if (restarts == 0) return not_started;
      pause_s = std::clamp(2 * pause_s, 1.0, longest_pause_s);  // A host may be on its way back.
    }
    const int limit = job.recovery.max_restarts;
    if (status == EXIT_SUCCESS || restarts == limit || wait_readable(stop_descriptor(), pause_s)) return status;
    log.say(fmt::format("restart {} of at most {}{}", restarts + 1, limit,
                        saved.step > 0 ? "" : "; Poseidon has seen no checkpoint of this job"));
  }
}

}  // namespace poseidon::launcher
