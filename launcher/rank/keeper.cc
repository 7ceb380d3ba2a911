// A rank's *keeper* runs the rank's command, keeps its log, tells psd_run how it is doing, and at last ends all that it
// has started. Slurm's slurmstepd does as much for a task.
#include <fmt/core.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>

#include "core/base/clock.h"
#include "launcher/master/node_table.h"
#include "launcher/os/process.h"
#include "launcher/os/stop_signal.h"
#include "launcher/os/token.h"
#include "launcher/os/variables.h"
#include "launcher/rank/held_descriptors.h"
#include "launcher/rank/hold.h"
#include "launcher/rank/rank.h"
#include "launcher/rank/rank_ending.h"
#include "launcher/rank/rank_input.h"
#include "launcher/rank/rank_output.h"
#include "launcher/rank/rank_spec.h"

namespace poseidon::launcher {
namespace {

/// From SIGTERM to SIGKILL, for what is left when the rank's time is over.
constexpr double last_chance_s = 0.8;
constexpr double look_s = 0.25;
constexpr double look_at_input_s = 0.002;
/// For a `tee` that a script has put behind its own output.
constexpr double straggling_output_s = 1;

const char* state_name(SessionState state, Role role) {
  if (state == SessionState::none) return "starting";
  if (state == SessionState::opening) return "joining";
  if (state == SessionState::open) return role == Role::worker ? "training" : "serving";
  return state == SessionState::failed ? "failed" : "finished";
}

Child start_command(const RankSpec& spec, const std::string& interface, int page_file, Hold& hold) {
  Environment environment = rank_environment(spec, process_environment(), usable_cores(), interface);
  keep_own_subnets(environment, spec.subnets, own_addresses());
  environment[status_page_variable] = fmt::format("/proc/{}/fd/{}", getpid(), page_file);
  if (spec.node.role == Role::worker && chdir(spec.workload.folder.c_str()) != 0)
    throw_errno("cannot enter the launcher's folder");
  Words argv = spec.workload.argv_of(spec.node, environment.at(variable_of("master_address")));
  if (spec.is_held) hold.apply(spec.workload, argv, environment);
  return {argv, environment, SIGKILL};
}

ResizeObstacle obstacle_on(const StatusPage& page) {
  if (std::string stated = page.resize_obstacle(); !stated.empty()) return {std::move(stated), true};
  if (page.has_failed_to_save) return {"its last save has failed", true};
  if (!page.resumes) return {"it keeps no checkpoints that Poseidon knows of", false};
  return {page.heeds_stop ? "" : "it has not looked at `should_stop`", false};
}

class Keeper {
 public:
  Keeper(RankSpec spec, double grace_s, int stop, StatusPage& page, int page_file, EventSender& events)
      : spec_(std::move(spec)),
        stop_(stop),
        page_(page),
        page_file_(page_file),
        events_(events),
        ending_(command_, page, page_file, grace_s) {}

  int run() {
    if (!spec_.node.is_chief()) input_.give("");
    const std::optional<Exit> exit = watch();
    const SessionState state = page_.state;
    const bool parted = state == SessionState::none || state == SessionState::closed ||
                        (state != SessionState::failed && spec_.ranks == 1);
    tell_news();
    if (!hold_.is_on()) input_.tend();
    drain(0);
    if (exit) {
      events_.send("ended", {{"status", exit->status},
                             {"signal", exit->signal},
                             {"step", page_.step()},
                             {"obeyed", page_.has_seen_stop.load()},
                             {"signalled", ending_.was_signalled()}});
      drain(straggling_output_s);
    } else {
      events_.send("stopped");
    }
    output_.end_lines();
    events_.send("tail", {{"tail", output_.last_lines()}});
    page_.signals_pass = true;
    end_descendants(last_chance_s);
    tell_of_checkpoint();
    drain(0);
    report("exited");
    constexpr double week_s = 7 * 24 * 3600;
    events_.finish(week_s);

    // Servers wait in vain for a rank that has opened no session.
    if (exit && exit->ok() && parted && (state != SessionState::none || spec_.servers == 0)) {
      return EXIT_SUCCESS;
    }
    while (!events_.is_dismissed() && !events_.is_cut_off())
      wait_readable(std::array{stop_, events_.lifeline()}, week_s);
    return exit && !exit->ok() ? exit->code() : EXIT_FAILURE;
  }

 private:
  /// Empty if the rank still runs.
  std::optional<Exit> watch() {
    while (!ending_.has_ended()) {
      if (events_.is_dismissed() || !ending_.tend()) return std::nullopt;
      const double patience_s = !hold_.is_on() && input_.tend() ? look_at_input_s : look_s;
      wait_readable(std::array{command_.descriptor(), command_.output.descriptor(), command_.errors.descriptor(), stop_,
                               has_told_of_signal_ ? -1 : stop_descriptor(), events_.orders(), events_.lifeline(),
                               connections_.descriptor(), hold_.descriptor()},
                    patience_s);
      tell_news();
      pass_on();
      reap_orphans();
      if (hold_.take_readiness()) events_.send("ready");
      connections_.take();
      for (const Json& order : events_.take_orders()) obey(order);
      if (events_.is_cut_off()) ending_.fail("psd_run's host is out of reach of " + own_hostname());
    }
    return command_.exit();
  }

  void obey(const Json& order) {
    const std::string kind = order.at("order");
    if (kind == "stop") {
      page_.stop_can_wait = order.value("can_wait", false) && !page_.stop_is_requested;
      page_.stop_is_requested = true;
      events_.send("asked");
    } else if (kind == "go") {
      page_.saved_earlier = order.at("saved");
      hold_.release();
    } else if (kind == "heir") {
      page_.name_heir(order.at("worker"));
    } else if (kind == "input") {
      input_.give(order.at("piece"));
    } else if (kind == "fail") {
      ending_.fail(order.at("cause"));
    } else if (kind == "signal" && spec_.node.role == Role::worker) {
      ending_.pass_signal(order.at("signal"));
    }
  }

  void tell_news() {
    // A psd_run that does not read must not hold the rank up for a mere report.
    const char* const state = state_name(page_.state, spec_.node.role);
    if (state != last_report_.state || (seconds_since(reported_at_) >= 1 && events_.has_room())) report(state);
    if (const std::optional<RankError> error = page_.take_error()) {
      events_.send("cause", {{"text", error->text.substr(0, error->text.find('\n'))}, {"culprit", error->culprit}});
    }
    tell_of_checkpoint();
    if (ResizeObstacle found = obstacle_on(page_); spec_.node.is_chief() && found != told_obstacle_)
      events_.send("obstacle", {{"obstacle", told_obstacle_.emplace(std::move(found))}});
    if (const int signal = ending_.signal(); signal != 0 && !std::exchange(has_told_of_signal_, true)) {
      page_.stop_can_wait = false;
      page_.stop_is_requested = true;
      events_.send("signal", {{"signal", signal}});
    }
  }

  void report(const char* state) {
    const auto in_ms = [](auto time) { return std::chrono::floor<std::chrono::milliseconds>(time).count(); };
    reported_at_ = Clock::now();
    last_report_.state = state;
    last_report_.step = static_cast<std::int64_t>(page_.step());
    last_report_.waited_ms = in_ms(page_.waited());
    last_report_.compression = page_.compression.load().describe();
    last_report_.has_slow_link = page_.has_slow_link;
    last_report_.clock_ms = in_ms(reported_at_.time_since_epoch());
    events_.send("status", {{"report", last_report_}});
  }

  void tell_of_checkpoint() {
    if (const LastSaved saved = page_.last_saved(); std::exchange(told_saved_, saved) != saved) {
      const bool is_stopping = page_.stop_is_requested || page_.has_seen_stop;
      events_.send("saved", {{"saved", saved}, {"stopping", is_stopping}});
    }
  }

  bool pass_on() {
    std::string output = command_.output.take();
    output += piped_.take(program_of(page_file_), page_.stop_is_requested || page_.signals_pass);
    const std::string errors = command_.errors.take();
    output_.write(RankOutput::Stream::output, output);
    output_.write(RankOutput::Stream::errors, errors);
    return !output.empty() || !errors.empty();
  }

  /// What the pipes hold, and what comes in that time. A child of the command may go on writing for ever.
  void drain(double patience_s) {
    for (const auto start = Clock::now(); seconds_since(start) < patience_s && !events_.is_dismissed();) {
      if (command_.output.ended() && command_.errors.ended()) return;
      wait_readable(std::array{command_.output.descriptor(), command_.errors.descriptor()}, look_s);
      pass_on();
    }
    for (int chunks = 0; chunks < 16 && pass_on(); ++chunks) {
    }
  }

  RankSpec spec_;
  int stop_;
  StatusPage& page_;
  int page_file_;
  EventSender& events_;
  Address address_ = address_on(own_addresses(), spec_.subnets).value_or(Address{"lo", "127.0.0.1"});
  HeldConnections connections_{page_};
  HeldOutput piped_;
  RankOutput output_{spec_, events_};
  Hold hold_;
  Child command_ = start_command(spec_, address_.interface, page_file_, hold_);
  RankInput input_{std::move(command_.input), events_};
  RankEnding ending_;
  NodeReport last_report_{spec_.node.role, spec_.node.index, own_hostname(), address_.ip};
  Clock::time_point reported_at_;
  LastSaved told_saved_;
  std::optional<ResizeObstacle> told_obstacle_;
  bool has_told_of_signal_ = false;
};

}  // namespace

int keep_rank(const KeeperArguments& arguments, int stop) {
  // The page goes by a path, since a descriptor would not get through the scripts that may start the real program.
  const Descriptor file(memfd_create("poseidon-status", MFD_CLOEXEC), "cannot make the status page");
  StatusPage* const page = ftruncate(file.get(), sizeof(StatusPage)) == 0 ? map_status_page(file.get()) : nullptr;
  if (page == nullptr) throw_errno("cannot map the status page");
  page->has_keeper = true;
  EventSender events(arguments.launcher, value_of(process_environment(), token_variable), arguments.rank,
                     arguments.timeout_s, *page, stop);
  RankSpec spec = events.spec();
  spec.workload = own_task().value("workload", spec.workload);
  page->saved_earlier = spec.saved;
  page->has_other_hosts = spec.has_other_hosts;
  events.send("started", {{"hostname", own_hostname()}, {"logs", spec.workload.logs}});
  try {
    return Keeper(std::move(spec), arguments.grace_s, stop, *page, file.get(), events).run();
  } catch (const std::exception& error) {
    events.send("cause", {{"text", error.what()}});
    events.send("ended", {{"status", EXIT_FAILURE}});
    end_descendants(last_chance_s);
    return EXIT_FAILURE;
  }
}

}  // namespace poseidon::launcher
