#include "launcher/supervise/attempt.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <limits>

#include "core/base/quiet_thread.h"
#include "core/keeper/stop_signals.h"
#include "launcher/job/mpirun_command.h"
#include "launcher/os/stop_signal.h"
#include "launcher/os/token.h"
#include "launcher/os/variables.h"
#include "launcher/rank/rank_ending.h"

namespace poseidon::launcher {
namespace {

constexpr double never_s = std::numeric_limits<double>::infinity();
/// From the keepers' dismissal to SIGKILL. mpirun waits for ever for a host that is cut off.
constexpr double mpirun_grace_s = 3;
constexpr double shortest_start_s = 30;
constexpr double last_words_s = 1;
/// For the servers to follow their workers, and for mpirun to end by itself after a job that went well.
constexpr double servers_s = 1;
constexpr double exit_s = 10;

}  // namespace

Attempt::Attempt(JobSpec job, const Environment& environment, const JobFolder& folder, StatusServer& master,
                 const RunLog& log)
    : job_(std::move(job)),
      master_(master),
      log_(log),
      events_(job_, environment.at(token_variable)),
      mpirun_(start_mpirun(environment, folder)),
      start_by_s_(std::max(job_.config.timeout_s, shortest_start_s) +
                  static_cast<double>(job_.cluster.ranks.size()) / 10),
      end_at_s_(never_s),
      kill_at_s_(never_s) {
  mpirun_.input = {};
}

Child Attempt::start_mpirun(Environment environment, const JobFolder& folder) {
  job_.launcher.port = events_.port();
  job_.hostfile = folder.write("hostfile", mpirun_command(job_).hostfile);
  MpirunCommand command = mpirun_command(job_);
  log_.note("hosts: " + join(split(command.hostfile, '\n'), " "));
  log_.note("running " + shell_line(command.argv));
  command.variables.merge(environment);
  command.variables["PATH"] = own_folder() + ':' + command.variables["PATH"];  // For the agent.
  preload_bind_library(command.variables);
  const SignalsBlocked inherited_by_mpirun(stop_signals);
  return {command.argv, command.variables};
}

void Attempt::add_descriptors(std::vector<int>& descriptors) const {
  descriptors.insert(descriptors.end(), {mpirun_.descriptor(), mpirun_.output.descriptor(), mpirun_.errors.descriptor(),
                                         events_.descriptor(), input_.descriptor()});
}

void Attempt::tend() {
  relay();
  if (const std::optional<std::string> piece = input_.next())
    events_.order_one(reader_, {{"order", "input"}, {"piece", *piece}});
  if (terminal_.holds_any()) terminal_.release(culprit(), /*has_ended=*/false);
  if (kill_at_s_ == never_s) steer();
}

bool Attempt::is_sound() const { return kill_at_s_ == never_s && !has_told_of_failure_ && !own_failure_; }

bool Attempt::is_over() { return mpirun_.exit() || seconds_since(start_) >= kill_at_s_; }

Ending Attempt::finish() {
  mpirun_.signal(SIGKILL);
  const std::optional<Exit> exit = mpirun_.exit();
  // A keeper's last words can come after mpirun has heard of its end.
  while (relay() || wait_readable(events_.descriptor(), outcome_.all_closed() ? 0 : last_words_s)) {
    if (seconds_since(start_) > kill_at_s_ + last_words_s) break;
  }
  return report(exit);
}

void Attempt::show() {
  master_.show_attempt(job_);
  is_shown_ = true;
}

void Attempt::release(const LastSaved& saved) {
  if (!std::exchange(is_held_, false)) return;
  events_.order({{"order", "go"}, {"saved", saved}});
  outcome_.inherit(saved);
  released_at_ = Clock::now();
}

void Attempt::abandon() {
  if (kill_at_s_ == never_s) end_now();
}

void Attempt::name_heir(int worker) {
  if (std::exchange(heir_, worker) != worker) events_.order({{"order", "heir"}, {"worker", worker}});
}

void Attempt::ask_to_pause(bool can_wait) {
  if (is_pausing_ && (can_wait || !pause_can_wait_)) return;
  is_pausing_ = true;
  pause_can_wait_ = can_wait;
  events_.order({{"order", "stop"}, {"can_wait", can_wait}});
}

bool Attempt::has_paused() const {
  return is_pausing_ && stop_signal() == 0 && outcome_.all_ended() && outcome_.was_cut_short() && !failure();
}

bool Attempt::relay() {
  const std::vector<Json> events = events_.take();
  for (const Json& event : events) note(event);
  Words lines = mpirun_.output.take_lines();
  append(lines, mpirun_.errors.take_lines());
  for (const std::string& line : lines) hear_mpirun(line);
  return !events.empty() || !lines.empty();
}

void Attempt::note(const Json& event) {
  if (event.at("event") == "print")
    return terminal_.print(event.at("rank"), event.value("out", ""), event.value("err", ""));
  if (event.at("event") == "input") {
    reader_ = event.at("rank");
    return input_.ask();
  }
  if (event.contains("report") && is_shown_) master_.show_report(event.at("report"));
  outcome_.note(event);
  news_ = true;
  if (const std::string text = outcome_.describe(event); !text.empty()) log_.note(text);
}

/// Its words mostly tell of what followed from a failure. Whoever gave it options wants to see them.
void Attempt::hear_mpirun(const std::string& line) {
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
void Attempt::note_failed_login(const std::string& host) {
  log_.note(fmt::format("the login to {} has failed", host));
  if (outcome_.missing_hosts().empty() || outcome_.failure() || own_failure_ || stop_.signal() != 0) return;
  own_failure_ = {"mpirun could not start its daemon on " + host, mpirun_said()};
}

int Attempt::culprit() const {
  const std::optional<Failure> failure = outcome_.failure();
  return failure && stop_.signal() == 0 ? failure->failed_rank : Terminal::no_rank;
}

/// How much longer the job may go on. After a failure, the ranks are told, and have their time to save.
double Attempt::patience_s() {
  const std::optional<Failure> failure = outcome_.failure();
  if (failure && !std::exchange(has_told_of_failure_, true))
    events_.order({{"order", "fail"}, {"cause", failure->cause}});
  if (!failure && stop_.signal() == 0) return outcome_.all_ended() ? exit_s : never_s;
  if (outcome_.workers_have_ended()) return outcome_.ranks_have_ended() ? 0 : servers_s;
  return failure ? notice_failure_s + job_.recovery.grace_s + last_words_s : never_s;
}

void Attempt::steer() {
  const double now_s = seconds_since(start_);
  const bool is_forced = !is_held_ && stop_.pursue();
  if (std::exchange(news_, false) || stop_.signal() != 0) end_at_s_ = std::min(end_at_s_, now_s + patience_s());
  if (now_s > start_by_s_) {
    const Words missing = outcome_.missing_hosts();
    if (!missing.empty() && !outcome_.failure()) {
      own_failure_ = {fmt::format("mpirun has started no rank on {} in {:g} s", join(missing, ", "), start_by_s_),
                      mpirun_said()};
    }
    start_by_s_ = never_s;
  }
  if (now_s >= end_at_s_ || own_failure_ || is_forced) end_now();
}

void Attempt::end_now() {
  log_.note(is_held_ ? "ending the ranks that were held" : "ending the job");
  outcome_.close();
  events_.dismiss();
  kill_at_s_ = seconds_since(start_) + mpirun_grace_s;
}

std::string Attempt::mpirun_said() const {
  return mpirun_lines_.empty()
             ? ""
             : "mpirun said:\n  | " + join(Words(mpirun_lines_.begin(), mpirun_lines_.end()), "\n  | ");
}

Ending Attempt::report(const std::optional<Exit>& exit) {
  stop_.pursue();  // The ranks may have ended before psd_run has had a look at the signal.
  terminal_.release(culprit(), /*has_ended=*/true);
  const bool is_stopped = stop_.has_stopped_job() && !own_failure_;
  // A signal to a rank ends one that is only starting, which has nothing to save.
  if (has_paused() || (is_pausing_ && is_stopped && stop_signal() == 0 && !stop_.failure()))
    return {EXIT_FAILURE, /*is_pause=*/true};
  if (job_.replaces_ddp && !is_stopped && outcome_.workers_did_without_session()) {
    log_.say(
        "warning: --replace_ddp met no DistributedDataParallel that it could take, so Poseidon has stepped aside, as "
        "it does under FSDP or DeepSpeed. If the script uses neither, see whether each worker has trained alone");
    return {EXIT_SUCCESS};
  }
  std::optional<Failure> failure = is_stopped ? stop_.failure() : this->failure();
  if (!failure && !is_stopped && !outcome_.all_ended()) {
    failure = {fmt::format("mpirun {} before the ranks had run", exit ? exit->describe() : "was ended"), mpirun_said()};
  }
  if (failure && failure->concerns_mpirun) failure->last_lines = mpirun_said();
  if (failure && failure->failed_rank >= 0 && job_.shows(job_.cluster.ranks.at(failure->failed_rank)) &&
      first_traceback(failure->last_lines) != std::string::npos) {
    failure->last_lines = "the log is " + failure->log;  // The terminal has had the traceback.
  }
  if (failure && !failure->last_lines.empty()) log_.say(failure->last_lines);
  if (is_stopped) {
    log_.say(stop_.last_line());
    return {128 + stop_.signal()};
  }
  if (failure) {
    log_.say("error: " + failure->cause);
    return {failure->status};
  }
  if (job_.cluster.ranks.size() > 1 && !outcome_.any_opened()) {
    log_.say("warning: no worker opened a Poseidon session, so each ran on its own");
  }
  log_.note("the job has finished");
  return {EXIT_SUCCESS};
}

}  // namespace poseidon::launcher
