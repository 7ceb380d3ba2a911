#include "launcher/supervise/attempts.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>

#include "launcher/describe/host_sources.h"
#include "launcher/os/credentials.h"
#include "launcher/os/job_folder.h"
#include "launcher/os/stop_signal.h"
#include "launcher/os/token.h"
#include "launcher/os/variables.h"
#include "launcher/preflight/preflight.h"
#include "launcher/supervise/supervise.h"

namespace poseidon::launcher {
namespace {

class Attempts {
 public:
  Attempts(const Job& job, const std::string& out, const Environment& inherited, const RunLog& log,
           const std::function<void(Job&)>& gather)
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
    if (!job.meeting) environment_.erase(token_variable);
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
  Job checked_job(Job candidate, const std::string& logs, bool is_restart) const {
    while (true) {
      Job job = candidate;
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
    const JobTokens tokens = JobTokens::make(value_of(inherited_, token_variable), whole_job_.meeting.has_value());
    Job job = whole_job_;
    if (gather_) gather_(job);
    const JobFolder folder;
    const std::string logs = make_new_log_folder(expand_home(out_, std::getenv("HOME")));
    try {
      job = checked_job(job, logs, is_restart);
    } catch (const Error&) {
      rmdir(logs.c_str());
      throw;
    }
    MasterProcess master(job, tokens, environment_);
    job.master.port = master.port();
    job.reports_port = master.reports_port();
    Environment environment = environment_;
    environment[token_variable] = tokens.key;
    EventReceiver events(job.launcher.host, tokens.key, job.config.timeout_s,
                         [&](std::size_t rank) { return briefing_of(job, rank); });
    job.launcher.port = events.port();
    if (job.cluster.chiefs_host() != saving_host_) job.step_saved_elsewhere = saved_step_;

    job.hostfile = folder.write("hostfile", translate(job).hostfile);
    folder.publish({job.master.address(), job.workload.folder, read_token_of(tokens.token)});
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

  const Job& whole_job_;
  const std::string& out_;
  const Environment& inherited_;
  Environment environment_;
  const RunLog& log_;
  const std::function<void(Job&)>& gather_;
  std::int64_t saved_step_ = 0;
  std::string saving_host_;
};

}  // namespace

int run_attempts(const Job& job, const std::string& out, const Environment& environment, const RunLog& log,
                 const std::function<void(Job&)>& gather) {
  return Attempts(job, out, environment, log, gather).run();
}

}  // namespace poseidon::launcher
