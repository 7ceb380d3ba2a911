#include "launcher/supervise/attempts.h"

#include <fmt/core.h>

#include <algorithm>

#include "launcher/members/requests.h"
#include "launcher/os/stop_signal.h"
#include "launcher/preflight/preflight.h"
#include "launcher/supervise/resizer.h"

namespace poseidon::launcher {
namespace {

constexpr double tick_s = 0.25;
/// For what has no descriptor to wait on.
constexpr double short_tick_s = 0.02;
constexpr double orphans_grace_s = 1;

class Attempts {
 public:
  Attempts(const JobSpec& job, const Environment& environment, Pool& pool, const RunLog& log)
      : job_(job), pool_(pool), log_(log), history_(job.history), starter_(job, environment, log) {}

  JobsEnd run() {
    const int status = run_all();
    starter_.master().close();
    return {status, history_, !resizer_.is_hopeless()};
  }

 private:
  int run_all() {
    constexpr double longest_pause_s = 30;
    int status = not_started;
    for (double pause_s = 0;;) {
      try {
        start();
        pause_s = 0;
        const Ending ending = follow();
        status = ending.status;
        if (ending.is_pause || (status != EXIT_SUCCESS && leave_out_culprits())) continue;
      } catch (const std::exception& error) {
        clean_up();
        if (stop_signal() != 0 && history_.saved.step > 0) {
          log_.say(fmt::format("{}; run it again to resume from step {}", stopped_by_signal(), history_.saved.step));
          return 128 + stop_signal();
        }
        log_.say(fmt::format("error: {}", error.what()));
        if (history_.workers == 0) return not_started;
        pause_s = std::clamp(2 * pause_s, 1.0, longest_pause_s);  // A host may be on its way back.
      }
      const int limit = job_.recovery.max_restarts;
      if (status == EXIT_SUCCESS || history_.restarts >= limit || wait_readable(stop_descriptor(), pause_s))
        return status;
      log_.say(fmt::format("restart {} of at most {}{}", ++history_.restarts, limit,
                           history_.saved.step > 0 ? "" : "; Poseidon has seen no checkpoint of this job"));
    }
  }

  /// Keeps the roster, the requests and the status up to date.
  void look() {
    requests_.take([this] { return current_ ? current_->outcome().aliases() : HostRequests::Aliases(); });
    roster_.see(pool_.look(), seconds_since(start_));
    if (const Words gone = roster_.take_leavers(); !gone.empty()) {
      for (const std::string& host : gone) pool_.dismiss(host);
      roster_.see(pool_.look(), seconds_since(start_));
    }
    const std::string& obstacle = resizer_.obstacle();
    requests_.answer(obstacle);
    const std::vector<Outsider> outsiders = roster_.outsiders(obstacle);
    const bool is_stopping = stop_signal() != 0 || (current_ && current_->outcome().ranks_signal().number != 0);
    starter_.master().show_membership({outsiders, history_.resizes, history_.restarts}, is_stopping);
    Words waiting;
    for (const Outsider& each : outsiders) {
      if (each.is_there && !obstacle.empty()) waiting.push_back(each.name);
    }
    if (std::exchange(told_waiting_, waiting) != waiting && !waiting.empty())
      tell(some_of(waiting) + " must wait: " + obstacle);
  }

  void tell(const std::string& news) {
    log_.say(news);
    pool_.tell(news);
  }

  /// Waits until enough hosts are there.
  Words gather(Clock::time_point start) {
    Reminder reminder;
    for (;; wait_readable(stop_descriptor(), short_tick_s)) {
      if (stop_signal() != 0) throw Error(stopped_by_signal());
      look();
      end_attempt(/*has_handed_on=*/false);
      Words hosts = roster_.wanted();
      // Without the chief that has saved last, any host may be the only one that has the checkpoint.
      if (!saving_chief_.empty() && !is_among(hosts, saving_chief_)) hosts = roster_.wanted(/*needs_all=*/has_failed_);
      const bool are_enough =
          roster_.are_enough(hosts) && (hosts.size() == roster_.entries().size() || roster_.has_settled());
      const std::string obstacle = pool_.obstacle_to_start(are_enough, history_);
      if (are_enough && obstacle.empty()) return hosts;
      if (seconds_since(start) > job_.config.stall_timeout_s) {
        throw Error(fmt::format("{} did not come in {:g} s ('stall_timeout'){}", missing_from(hosts),
                                job_.config.stall_timeout_s, describe_lack(hosts, obstacle)));
      }
      const std::string text = "waiting for " + missing_from(hosts) + describe_lack(hosts, obstacle);
      if (!reminder.is_due(text)) continue;
      tell(text);
      if (job_.recovery.is_elastic() && !starter_.master().is_open()) starter_.open_master_here(job_);
    }
  }

  [[nodiscard]] std::string missing_from(const Words& hosts) const {
    Words missing;
    for (const Roster::Entry& entry : roster_.entries()) {
      if (!is_among(hosts, entry.candidate.host)) missing.push_back(entry.candidate.host);
    }
    return missing.empty() ? "more hosts" : roster_.names_of(missing);
  }

  [[nodiscard]] std::string describe_lack(const Words& hosts, const std::string& obstacle) const {
    if (!job_.recovery.is_elastic()) return "";
    if (roster_.are_enough(hosts)) return obstacle.empty() ? ", for a moment" : ". " + obstacle;
    std::string text;
    for (const Roster::Entry& entry : roster_.entries()) {
      const std::string& cause = entry.candidate.absence.empty() ? entry.fault : entry.candidate.absence;
      if (!entry.is_member && !cause.empty()) text += fmt::format("\n  {}: {}", entry.candidate.name, cause);
    }
    return fmt::format("{}That leaves {}, and --min_workers is {}", text.empty() ? ". " : text + "\n  ",
                       count_of(roster_.workers_on(hosts), "worker"), job_.recovery.min_workers);
  }

  void start() {
    Words hosts;
    current_ = resizer_.take_next(hosts, history_);
    for (const auto since = Clock::now(); !current_;) {
      hosts = gather(since);
      try {
        JobSpec job = pool_.job_on(hosts, history_);
        job.has_other_hosts = history_.saved.step > 0 && hosts != saving_hosts_;
        current_ = starter_.start(starter_.check(std::move(job)));
        warn_of_absent_hosts();
      } catch (const UnfitHosts& unfit) {
        if (!leave_out(unfit.problems, hosts) || seconds_since(since) > job_.config.stall_timeout_s) throw;
      }
    }
    begin(hosts);
  }

  /// Returns whether the job may start without some of them. At its first start, its user is told of a mistake at once.
  bool leave_out(const std::vector<HostProblem>& problems, const Words& hosts) {
    const bool is_first = history_.workers == 0;
    std::set<std::string> left_out;
    for (const auto& [host, text, is_silence] : problems) {
      const bool is_missed = is_silence && pool_.miss(host, text);
      const bool is_optional = is_among(hosts, host) && !roster_.find(host)->candidate.is_needed;
      if (!(is_missed || (is_optional && (is_silence || !is_first))) || !left_out.insert(host).second) continue;
      if (is_optional) roster_.set_back(host, text);
      if (!is_missed) log_.say(fmt::format("{} waits: {}", roster_.names_of({host}), text));
    }
    Words others;
    for (const Roster::Entry& entry : roster_.entries()) {
      if (!left_out.contains(entry.candidate.host)) others.push_back(entry.candidate.host);
    }
    return !left_out.empty() && (!is_first || job_.rendezvous || roster_.are_enough(others));
  }

  void warn_of_absent_hosts() const {
    for (const Roster::Entry& entry : roster_.entries()) {
      const Candidate& host = entry.candidate;
      if (host.presence == Presence::absent && !host.absence.empty() && (hosts_.empty() || is_among(hosts_, host.host)))
        log_.say(fmt::format("warning: going on without {}: {}", host.name, host.absence));
    }
  }

  void begin(const Words& hosts) {
    const JobSpec& job = current_->job();
    const int workers = job.cluster.count(Role::worker);
    const int before = std::exchange(history_.workers, workers);
    if (before > 0 && hosts != hosts_) {
      log_.say(fmt::format("resize {}: from {} to {}{}", ++history_.resizes, before, count_of(workers, "worker"),
                           before == workers ? "" : ", which changes the combined batch"));
    }
    newcomers_ = hosts_.empty() ? Words() : hosts;
    std::erase_if(newcomers_, [&](const std::string& host) { return is_among(hosts_, host); });
    hosts_ = hosts;
    roster_.take_in(hosts);
    pool_.begin(job);
    current_->show();
    log_.say(fmt::format("{} and {} on {}; the master is at {}, and the logs are in {}", count_of(workers, "worker"),
                         count_of(job.cluster.count(Role::server), "server"),
                         count_of(job.cluster.rank_hosts().size(), "host"), job.master.address(),
                         shell_quote(job.workload.logs)));
  }

  Ending follow() {
    for (auto looked_at = Clock::time_point(); !current_->is_over();) {
      std::vector<int> descriptors{stop_signal() == 0 ? stop_descriptor() : -1};
      current_->add_descriptors(descriptors);
      resizer_.add_descriptors(descriptors);
      wait_readable(descriptors, resizer_.is_checking() ? short_tick_s : tick_s);
      current_->tend();
      // A job of many ranks has events all the time.
      if (seconds_since(looked_at) >= short_tick_s) {
        looked_at = Clock::now();
        note_saved();
        look();
        pool_.follow(hosts_, history_);
      }
      resizer_.tend(*current_, history_);
    }
    const Ending ending = current_->finish();
    note_saved();
    roster_.see(pool_.look(), seconds_since(start_));
    end_attempt(/*has_handed_on=*/ending.is_pause);
    has_failed_ = !ending.is_pause;
    ending.is_pause ? reap_orphans() : clean_up();
    return ending;
  }

  /// Only a pause hands the checkpoint on to a host that stays. Without one, a dropped host may alone have it.
  void end_attempt(bool has_handed_on) {
    for (const std::string& host : has_handed_on || history_.saved.step == 0 ? Words() : roster_.members()) {
      const Roster::Entry& entry = *roster_.find(host);
      if (entry.is_dropped && entry.candidate.presence == Presence::present)
        roster_.pardon(host, "the job needs its checkpoint to restart; ask again when the job trains");
    }
    roster_.end_attempt();
  }

  void note_saved() {
    history_.saved = current_->outcome().saved();
    if (!current_->outcome().has_checkpoint()) return;
    saving_hosts_ = hosts_;
    saving_chief_ = std::ranges::find_if(current_->job().cluster.ranks, &Node::is_chief)->listed_host();
  }

  void clean_up() {
    resizer_.cancel();
    starter_.master().close();
    end_descendants(orphans_grace_s);
  }

  /// After a failure. Returns whether newcomers have brought it about, before any step, and the job goes on as it was.
  bool leave_out_culprits() {
    if (stop_signal() != 0) return false;
    for (const std::string& host : current_->outcome().lost_hosts()) pool_.miss(host, "no answer comes from it");
    const std::optional<Failure> failure = current_->failure();
    if (newcomers_.empty() || current_->outcome().has_stepped() || !failure) return false;
    const int rank = failure->failed_rank;
    const std::string culprit = rank >= 0 ? current_->job().cluster.ranks.at(rank).listed_host() : "";
    const Words blamed = is_among(newcomers_, culprit) ? Words{culprit} : newcomers_;
    Words left = roster_.members();
    std::erase_if(left, [&](const std::string& host) { return is_among(blamed, host); });
    if (!roster_.are_enough(left)) return false;
    for (const std::string& host : blamed)
      roster_.set_back(host, "the job has failed to start with it: " + failure->cause);
    log_.say("going on without " + roster_.names_of(blamed) + ", with which the job has failed to start");
    return true;
  }

  const JobSpec& job_;
  Pool& pool_;
  const RunLog& log_;
  Clock::time_point start_ = Clock::now();
  History history_;
  Starter starter_;
  Roster roster_{job_.recovery.min_workers};
  HostRequests requests_{starter_.folder(), pool_, roster_, log_};
  Resizer resizer_{job_.recovery, starter_, pool_, roster_, log_};
  std::unique_ptr<Attempt> current_;  ///< Or the last.
  Words hosts_;                       ///< Its hosts, and those of them that the one before it lacked.
  Words newcomers_;
  Words saving_hosts_;  ///< Of the last one that had a checkpoint.
  std::string saving_chief_;
  bool has_failed_ = false;
  Words told_waiting_;
};

}  // namespace

JobsEnd run_attempts(const JobSpec& job, const Environment& environment, Pool& pool, const RunLog& log) {
  return Attempts(job, environment, pool, log).run();
}

}  // namespace poseidon::launcher
