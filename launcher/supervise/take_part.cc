#include "launcher/supervise/take_part.h"

#include <fmt/core.h>

#include "launcher/os/process.h"
#include "launcher/os/stop_signal.h"
#include "launcher/os/token.h"
#include "launcher/os/variables.h"
#include "launcher/supervise/attempts.h"
#include "launcher/tasks/task_pool.h"

namespace poseidon::launcher {
namespace {

class OwnTask {
 public:
  OwnTask(const JobSpec& job, Environment environment, const RunLog& log)
      : job_(job),
        token_(RendezvousToken::of(*job.rendezvous, environment)),
        environment_(std::move(environment)),
        log_(log) {
    environment_[token_variable] = token_.secret;
    environment_["PATH"] = own_folder() + ':' + job.workload.path;
  }

  int run() {
    for (bool leads = begin();;) {
      if (leads) {
        if (const std::optional<int> status = lead()) return *status;
      }
      if (!chief_) chief_ = client_.join(known_);
      if ((leads = !chief_)) {
        stand();
        continue;
      }
      const std::optional<int> status =
          serve_chief(job_, *std::exchange(chief_, std::nullopt), without_settings(environment_), known_, log_);
      if (status) return *status;
      if (stop_signal() != 0) return 128 + stop_signal();
    }
  }

 private:
  /// Returns whether this task is the job's first chief.
  bool begin() {
    const Rendezvous& rendezvous = *job_.rendezvous;
    const bool is_first = rendezvous.takes_any_index ? is_on_meetings_host() : rendezvous.me == rendezvous.chief();
    is_home_ = is_first && rendezvous.address;
    seat_ = own_seat(job_, token_, is_home_);
    if (!is_first) return false;
    // The file in a folder may be an earlier job's, a twin's, or that of the task that has taken over.
    if (std::string obstacle; !rendezvous.address) chief_ = client_.try_to_join(known_, std::nullopt, obstacle);
    if (chief_) return false;
    try {
      stand();
    } catch (const Error& error) {
      if (!rendezvous.takes_any_index) throw;
      log_.note(fmt::format("another task is the chief: {}", error.what()));
      is_home_ = false;
      seat_ = own_seat(job_, token_, is_home_);
    }
    return server_.has_value();
  }

  /// Among tasks without indices, the chief is the first that comes there.
  [[nodiscard]] bool is_on_meetings_host() const {
    const std::string& host = job_.rendezvous->address->host;
    Reminder reminder;
    // A scheduler may publish the name only after it has started the task.
    for (const auto start = Clock::now(); ipv4_addresses_of(host).empty() && host != own_hostname();) {
      if (wait_readable(stop_descriptor(), 1) || seconds_since(start) > job_.config.stall_timeout_s) return false;
      if (const std::string text = "waiting for the name " + host + " to resolve"; reminder.is_due(text))
        log_.say(text);
    }
    return !own_names_among({host}, /*lookup_s=*/5).empty();
  }

  void stand() {
    server_.reset();
    led_ = job_;
    if (known_.term > 0) {
      const ChiefsWill& will = known_.will;
      led_.rendezvous->successor = led_.rendezvous->me;
      led_.config = load_config(will.settings, {});
      std::tie(led_.recovery, led_.forwarded, led_.defaults, led_.replaces_ddp) =
          std::tie(will.recovery, will.forwarded, will.defaults, will.replaces_ddp);
    }
    server_.emplace(led_, token_, seat_, known_, log_);
  }

  /// Returns nothing if another task has turned out to lead.
  std::optional<int> lead() {
    try {
      TaskPool pool(led_, *server_, client_, seat_, log_);
      const auto [status, history, can_resume] = run_attempts(led_, environment_, pool, log_);
      const bool leaves = led_.is_handed_over_on(stop_signal()) && can_resume && status != EXIT_SUCCESS;
      if (!leaves || !pool.hand_over(history)) pool.end(status);
      return status;
    } catch (const Superseded& superseded) {
      chief_ = std::move(*superseded.chief);
    }
    known_ = server_->succession();
    server_->step_down();
    if (!is_home_) server_.reset();
    end_descendants(/*grace_s=*/2);
    return std::nullopt;
  }

  const JobSpec& job_;
  RendezvousToken token_;
  Environment environment_;
  const RunLog& log_;
  bool is_home_ = false;
  Seat seat_;
  Succession known_;
  RendezvousClient client_{job_, token_, seat_, log_};
  JobSpec led_;  ///< The job as this task leads it.
  std::optional<RendezvousServer> server_;
  std::optional<TlsConnection> chief_;
};

}  // namespace

int take_part(const JobSpec& job, Environment environment, const RunLog& log) try {
  return OwnTask(job, std::move(environment), log).run();
} catch (const std::exception& error) {
  end_descendants(0);
  log.say(fmt::format("error: {}", error.what()));
  return not_started;
}

}  // namespace poseidon::launcher
