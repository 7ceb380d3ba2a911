#include "launcher/supervise/attempts.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>

#include "launcher/describe/host_sources.h"
#include "launcher/job/mpirun_command.h"
#include "launcher/os/credentials.h"
#include "launcher/os/job_folder.h"
#include "launcher/os/stop_signal.h"
#include "launcher/os/token.h"
#include "launcher/os/variables.h"
#include "launcher/preflight/preflight.h"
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

class Attempts {
 public:
  Attempts(const JobSpec& job, const std::string& out, const Environment& inherited, const RunLog& log,
           const std::function<void(JobSpec&)>& gather)
      : whole_job_(job),
        out_(out),
        inherited_(inherited),
        environment_(without_settings(inherited)),
        log_(log),
        gather_(gather) {
    environment_.erase(hostfile_variable);
    // After `sbatch --export`, srun would drop what the script has set.
    if (job.login.by == Login::By::slurm) environment_["SLURM_EXPORT_ENV"] = "ALL";
    // srun would send these in clear. The ranks that may have them get them from psd_run.
    if (!job.rendezvous) environment_.erase(token_variable);
    if (job.login.by == Login::By::slurm) {
      std::erase_if(environment_, [&](const auto& variable) {
        return job.withheld.contains(variable.first) ||
               (job.forwarded.contains(variable.first) && is_credential(variable.first, variable.second));
      });
    }
    environment_[variable_of("pem_file")] = job.login.pem_file;
  }

  int run() {
    constexpr double longest_pause_s = 30;
    int status = not_started;
    double pause_s = 0;
    for (int restarts = 0;; ++restarts) {
      try {
        status = attempt(restarts > 0);
        pause_s = 0;
      } catch (const std::exception& error) {
        end_descendants(0);
        log_.say(fmt::format("error: {}", error.what()));
        if (restarts == 0) return not_started;
        pause_s = std::clamp(2 * pause_s, 1.0, longest_pause_s);  // A host may be on its way back.
      }
      const int limit = whole_job_.recovery.max_restarts;
      if (status == EXIT_SUCCESS || restarts == limit || wait_readable(stop_descriptor(), pause_s)) return status;
      log_.say(fmt::format("restart {} of at most {}{}", restarts + 1, limit,
                           saved_step_ > 0 ? "" : "; Poseidon has seen no checkpoint of this job"));
    }
  }

 private:
  /// Every attempt asks all hosts, so one that has come back takes part again.
  JobSpec checked_job(JobSpec candidate, const std::string& logs, bool is_restart) const {
    while (true) {
      JobSpec job = candidate;
      job.workload.logs = logs;
      try {
        preflight(job, environment_, log_);
        return job;
      } catch (const SilentHosts& silent) {
        const std::optional<int> least = job.recovery.min_workers;
        if (!is_restart || !least) throw;
        drop_hosts(candidate, silent.hosts);
        const int workers = candidate.cluster.count(Role::worker);
        if (workers < *least) {
          throw Error(fmt::format("{}\n  That leaves {}, and --min_workers is {}", silent.what(),
                                  count_of(workers, "worker"), *least));
        }
        log_.say(fmt::format("warning: going on without {}, from which no answer comes", join(silent.hosts, ", ")));
      }
    }
  }

  int attempt(bool is_restart) {
    // The keepers prove that they have the *key*. The tasks of a rendezvous share their token already. Elsewhere, a
    // token that the user knows may have been sent in clear, so it can only read.
    const std::string given = value_of(inherited_, token_variable);
    const std::string token = job_token(given);
    const std::string key = given.empty() || whole_job_.rendezvous ? token : job_token("");
    HttpTokens readers{{read_token_of(token)}, token};
    if (token != key) readers.from_anywhere.push_back(token);

    JobSpec job = whole_job_;
    if (gather_) gather_(job);
    const JobFolder folder;
    const std::string logs = make_new_log_folder(expand_home(out_, std::getenv("HOME")));
    try {
      job = checked_job(job, logs, is_restart);
    } catch (const Error&) {
      rmdir(logs.c_str());
      throw;
    }
    EventReceiver events(job, key);
    job.launcher.port = events.port();
    MasterProcess master(job, readers, environment_);
    job.master.port = master.port();
    Environment environment = environment_;
    environment[token_variable] = key;
    if (job.cluster.chiefs_host() != saving_host_) job.step_saved_elsewhere = saved_step_;

    job.hostfile = folder.write("hostfile", mpirun_command(job).hostfile);
    folder.publish({job.master.address(), job.workload.folder, read_token_of(token)});
    log_.say(fmt::format(
        "{} and {} on {}; the master is at {}, and the logs are in {}",
        count_of(job.cluster.count(Role::worker), "worker"), count_of(job.cluster.count(Role::server), "server"),
        count_of(job.cluster.rank_hosts().size(), "host"), job.master.address(), shell_quote(job.workload.logs)));
    const Ending ending = supervise(job, environment, master, events, log_);
    if (ending.saved_step > 0) {
      saved_step_ = ending.saved_step;
      saving_host_ = job.cluster.chiefs_host();
    }
    return ending.status;
  }

  const JobSpec& whole_job_;
  const std::string& out_;
  const Environment& inherited_;
  Environment environment_;
  const RunLog& log_;
  const std::function<void(JobSpec&)>& gather_;
  std::int64_t saved_step_ = 0;
  std::string saving_host_;
};

}  // namespace

int run_attempts(const JobSpec& job, const std::string& out, const Environment& environment, const RunLog& log,
                 const std::function<void(JobSpec&)>& gather) {
  return Attempts(job, out, environment, log, gather).run();
}

}  // namespace poseidon::launcher
