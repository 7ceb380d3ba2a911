#include "launcher/supervise/supervise.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <deque>
#include <limits>

#include "core/base/clock.h"
#include "core/base/quiet_thread.h"
#include "core/keeper/stop_signals.h"
#include "launcher/job/mpirun_command.h"
#include "launcher/os/stop_signal.h"
#include "launcher/os/variables.h"
#include "launcher/rank/rank_ending.h"
#include "launcher/supervise/outcome.h"
#include "launcher/supervise/standard_input.h"
#include "launcher/supervise/stop_request.h"
#include "launcher/supervise/terminal.h"

namespace poseidon::launcher {
namespace {

constexpr double never_s = std::numeric_limits<double>::infinity();
constexpr double tick_s = 0.25;
/// From the keepers' dismissal to SIGKILL. mpirun waits for ever for a host that is cut off.
constexpr double mpirun_grace_s = 3;
constexpr double shortest_start_s = 30;
constexpr double last_words_s = 1;
/// For the servers to follow their workers, and for mpirun to end by itself after a job that went well.
constexpr double servers_s = 1;
constexpr double exit_s = 10;

Child start_mpirun(const JobSpec& job, Environment environment, const RunLog& log) {
  MpirunCommand command = mpirun_command(job);
  log.note("hosts: " + join(split(command.hostfile, '\n'), " "));
  log.note("running " + shell_line(command.argv));
  command.variables.merge(environment);
  command.variables["PATH"] = own_folder() + ':' + command.variables["PATH"];  // For the agent.
  preload_bind_library(command.variables);
  const SignalsBlocked inherited_by_mpirun(stop_signals);
  return {command.argv, command.variables};
}

class Supervisor {
 public:
  Supervisor(const JobSpec& job, const Environment& environment, RemoteCommand& master, EventReceiver& events,
             const RunLog& log)
      : job_(job),
        master_(master),
        events_(events),
        log_(log),
        outcome_(job.cluster, job.workload.logs),
        mpirun_(start_mpirun(job, environment, log)) {
    mpirun_.input = {};
  }

  Ending run() {
    while (!mpirun_.exit() && seconds_since(start_) < kill_at_s_) {
      wait_readable(std::array{mpirun_.descriptor(), mpirun_.output.descriptor(), mpirun_.errors.descriptor(),
                               events_.descriptor(), input_.descriptor(), stop_signal() == 0 ? stop_descriptor() : -1},
                    tick_s);
      relay();
      if (const std::optional<std::string> piece = input_.next())
        events_.order_one(reader_, {{"order", "input"}, {"piece", *piece}});
      if (terminal_.holds_any()) terminal_.release(culprit(), /*has_ended=*/false);
      if (kill_at_s_ == never_s) steer();
    }
    mpirun_.signal(SIGKILL);
    const std::optional<Exit> exit = mpirun_.exit();
    // A keeper's last words can come after mpirun has heard of its end.
    while (relay() || wait_readable(events_.descriptor(), outcome_.all_closed() ? 0 : last_words_s)) {
      if (seconds_since(start_) > kill_at_s_ + last_words_s) break;
    }
    master_.close();
    end_descendants(last_words_s);
    return {report(exit), outcome_.saved_step()};
  }

 private:
  /// Returns whether there was anything.
  bool relay() {
    const std::vector<Json> events = events_.take();
    for (const Json& event : events) note(event);
    Words lines = mpirun_.output.take_lines();
    append(lines, mpirun_.errors.take_lines());
    for (const std::string& line : lines) hear_mpirun(line);
    return !events.empty() || !lines.empty();
  }

  void note(const Json& event) {
    if (event.at("event") == "print")
      return terminal_.print(event.at("rank"), event.value("out", ""), event.value("err", ""));
    if (event.at("event") == "input") {
      reader_ = event.at("rank");
      return input_.ask();
    }
    if (event.contains("report")) master_.send(event.at("report"));
    outcome_.note(event);
    news_ = true;
    if (const std::string text = outcome_.describe(event); !text.empty()) log_.note(text);
  }

  /// Its words mostly tell of what followed from a failure. Whoever gave it options wants to see them.
  void hear_mpirun(const std::string& line) {
    if (line.find_first_not_of("- ") == std::string::npos) return;
    const Json ours = from_line(line);
    if (ours.contains("voucher")) return events_.vouch(ours.at("voucher"));
    if (ours.contains("failed_login")) return note_failed_login(ours.at("failed_login"));
    log_.note("mpirun: " + line);
    if (!job_.options.words.empty()) terminal_.show(STDERR_FILENO, Terminal::no_rank, line + '\n');
    constexpr std::size_t kept_lines = 30;
    mpirun_lines_.push_back(line);
    if (mpirun_lines_.size() > kept_lines) mpirun_lines_.pop_front();
  }

  /// A daemon that has started needs its login no more.
  void note_failed_login(const std::string& host) {
    log_.note(fmt::format("the login to {} has failed", host));
    if (outcome_.missing_hosts().empty() || outcome_.failure() || own_failure_ || stop_.signal() != 0) return;
    own_failure_ = {"mpirun could not start its daemon on " + host, mpirun_said()};
  }

  [[nodiscard]] int culprit() const {
    const std::optional<Failure> failure = outcome_.failure();
    return failure && stop_.signal() == 0 ? failure->failed_rank : Terminal::no_rank;
  }

  /// How much longer the job may go on. After a failure, the ranks are told, and have their time to save.
  double patience_s() {
    const std::optional<Failure> failure = outcome_.failure();
    if (failure && !std::exchange(has_told_of_failure_, true))
      events_.order({{"order", "fail"}, {"cause", failure->cause}});
    if (!failure && stop_.signal() == 0) return outcome_.all_ended() ? exit_s : never_s;
    if (outcome_.workers_have_ended()) return outcome_.ranks_have_ended() ? 0 : servers_s;
    return failure ? notice_failure_s + job_.recovery.grace_s + last_words_s : never_s;
  }

  void steer() {
    const double now_s = seconds_since(start_);
    const bool is_forced = stop_.pursue();
    if (std::exchange(news_, false) || stop_.signal() != 0) end_at_s_ = std::min(end_at_s_, now_s + patience_s());
    if (now_s > start_by_s_) {
      const Words missing = outcome_.missing_hosts();
      if (!missing.empty() && !outcome_.failure()) {
        own_failure_ = {fmt::format("mpirun has started no rank on {} in {:g} s", join(missing, ", "), start_by_s_),
                        mpirun_said()};
      }
      start_by_s_ = never_s;
    }
    if (now_s >= end_at_s_ || own_failure_ || is_forced) {
      log_.note("ending the job");
      outcome_.close();
      events_.dismiss();
      kill_at_s_ = now_s + mpirun_grace_s;
    } else if (const std::optional<Exit> lost = master_.exit();
               lost && stop_.signal() == 0 && !std::exchange(has_lost_master_, true)) {
      log_.say(fmt::format("warning: ps_master {}. Training goes on, but --status gets no answer", lost->describe()));
    }
  }

  [[nodiscard]] std::string mpirun_said() const {
    return mpirun_lines_.empty()
               ? ""
               : "mpirun said:\n  | " + join(Words(mpirun_lines_.begin(), mpirun_lines_.end()), "\n  | ");
  }

  int report(const std::optional<Exit>& exit) {
    stop_.pursue();  // The ranks may have ended before psd_run has had a look at the signal.
    terminal_.release(culprit(), /*has_ended=*/true);
    const bool is_stopped = stop_.has_stopped_job() && !own_failure_;
    if (job_.replaces_ddp && !is_stopped && outcome_.workers_did_without_session()) {
      log_.say(
          "warning: --replace_ddp met no DistributedDataParallel that it could take, so Poseidon has stepped aside, as "
          "it does under FSDP or DeepSpeed. If the script uses neither, see whether each worker has trained alone");
      return EXIT_SUCCESS;
    }
    std::optional<Failure> failure = is_stopped ? stop_.failure() : own_failure_ ? own_failure_ : outcome_.failure();
    if (!failure && !is_stopped && !outcome_.all_ended()) {
      failure = {fmt::format("mpirun {} before the ranks had run", exit ? exit->describe() : "was ended"),
                 mpirun_said()};
    }
    if (failure && failure->concerns_mpirun) failure->last_lines = mpirun_said();
    if (failure && failure->failed_rank >= 0 && job_.shows(job_.cluster.ranks.at(failure->failed_rank)) &&
        first_traceback(failure->last_lines) != std::string::npos) {
      failure->last_lines = "the log is " + failure->log;  // The terminal has had the traceback.
    }
    if (failure && !failure->last_lines.empty()) log_.say(failure->last_lines);
    if (is_stopped) {
      log_.say(stop_.last_line());
      return 128 + stop_.signal();
    }
    if (failure) {
      log_.say("error: " + failure->cause);
      return failure->status;
    }
    if (job_.cluster.ranks.size() > 1 && !outcome_.any_opened()) {
      log_.say("warning: no worker opened a Poseidon session, so each ran on its own");
    }
    log_.note("the job has finished");
    return EXIT_SUCCESS;
  }

  const JobSpec& job_;
  RemoteCommand& master_;
  EventReceiver& events_;
  const RunLog& log_;
  Outcome outcome_;
  StopRequest stop_{job_.recovery.grace_s, events_, outcome_, log_};
  Terminal terminal_{job_};
  StandardInput input_;
  int reader_ = 0;  ///< The chief's rank.
  Child mpirun_;
  Clock::time_point start_ = Clock::now();
  // In seconds from the start.
  double start_by_s_ =
      std::max(job_.config.timeout_s, shortest_start_s) + static_cast<double>(job_.cluster.ranks.size()) / 10;
  double end_at_s_ = never_s;
  double kill_at_s_ = never_s;
  bool news_ = false;
  bool has_told_of_failure_ = false;
  bool has_lost_master_ = false;
  std::optional<Failure> own_failure_;  ///< Why psd_run ended a job in which no rank had failed.
  std::deque<std::string> mpirun_lines_;
};

}  // namespace

Ending supervise(const JobSpec& job, const Environment& environment, RemoteCommand& master, EventReceiver& events,
                 const RunLog& log) {
  return Supervisor(job, environment, master, events, log).run();
}

}  // namespace poseidon::launcher
