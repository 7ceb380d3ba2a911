#include "launcher/rank/keeper.h"

#include <fmt/core.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>

#include "core/base/clock.h"
#include "launcher/job/confinement.h"
#include "launcher/net/network.h"
#include "launcher/os/process.h"
#include "launcher/os/stop_signal.h"
#include "launcher/os/token.h"
#include "launcher/os/variables.h"
#include "launcher/rank/held_connections.h"
#include "launcher/rank/held_output.h"
#include "launcher/rank/rank_ending.h"
#include "launcher/rank/rank_environment.h"
#include "launcher/rank/rank_output.h"
#include "launcher/rank/reporter.h"

namespace poseidon::launcher {
namespace {

/// From SIGTERM to SIGKILL, for what is left when the rank's time is over.
constexpr double last_chance_s = 0.8;
constexpr double look_s = 0.25;
/// For a `tee` that a script has put behind its own output.
constexpr double straggling_output_s = 1;

class Keeper {
 public:
  Keeper(const Fields& order, int rank, int stop, StatusPage& page, int page_file, EventSender& events)
      : cluster_(decode_layout(order.text("layout"))),
        workload_(Workload::from(events.briefing())),
        rank_(rank),
        me_(cluster_.ranks.at(rank)),
        address_(address_on(own_addresses(), order.all("subnet")).value_or(Address{"lo", "127.0.0.1"})),
        grace_s_(static_cast<double>(order.number("grace"))),
        stop_(stop),
        page_(page),
        page_file_(page_file),
        events_(events),
        output_(workload_.logs, log_name(me_), me_.role == Role::worker && me_.index == 0, events) {}

  int run() {
    const Fields& briefing = events_.briefing();
    Environment given = environment_of(briefing.all("variable"));
    given.merge(process_environment());
    given.merge(environment_of(briefing.all("default")));
    Environment environment = rank_environment(given, cluster_, rank_, workload_, {usable_cores(), address_.interface});
    if (briefing.has("networks")) confine(environment, briefing.text("networks"));
    environment[status_page_variable] = fmt::format("/proc/{}/fd/{}", getpid(), page_file_);
    if (me_.role == Role::worker && chdir(workload_.folder.c_str()) != 0)
      throw_errno("cannot enter the launcher's folder");
    const std::string master = value_of(given, variable_of("master_address"));
    Child command(workload_.argv_of(me_, master), environment, SIGKILL);
    command.input = {};
    const Reporter reporter(Endpoint::parse(briefing.text("reports")), value_of(given, token_variable), me_,
                            address_.ip, page_);

    RankEnding ending(command, page_, page_file_, grace_s_);
    const std::optional<Exit> exit = watch(command, ending);
    const SessionState state = page_.state;
    const bool parted = state == SessionState::none || state == SessionState::closed ||
                        (state != SessionState::failed && cluster_.ranks.size() == 1);
    tell_news(ending);
    drain(command, 0);
    if (exit) {
      events_.send("ended", {{"status", std::to_string(exit->status)},
                             {"signal", std::to_string(exit->signal)},
                             {"step", std::to_string(page_.step())},
                             {"obeyed", page_.has_seen_stop ? "1" : "0"},
                             {"signalled", ending.was_signalled() ? "1" : "0"}});
      drain(command, straggling_output_s);
    } else {
      events_.send("stopped");
    }
    events_.send("tail", {{"tail", output_.last_lines()}});
    page_.signals_pass = true;
    end_descendants(last_chance_s);
    tell_of_checkpoint();
    drain(command, 0);
    constexpr double week_s = 7 * 24 * 3600;
    events_.finish(week_s);

    // Servers wait in vain for a rank that has opened no session.
    if (exit && exit->ok() && parted && (state != SessionState::none || cluster_.count(Role::server) == 0)) {
      return EXIT_SUCCESS;
    }
    while (!events_.is_dismissed() && !events_.is_cut_off())
      wait_readable(std::array{stop_, events_.lifeline()}, week_s);
    return exit && !exit->ok() ? exit->code() : EXIT_FAILURE;
  }

 private:
  /// Empty if the rank still runs.
  std::optional<Exit> watch(Child& command, RankEnding& ending) {
    while (!ending.has_ended()) {
      if (events_.is_dismissed() || !ending.tend()) return std::nullopt;
      wait_readable(std::array{command.descriptor(), command.output.descriptor(), command.errors.descriptor(), stop_,
                               has_told_of_signal_ ? -1 : stop_descriptor(), events_.orders(), events_.lifeline(),
                               connections_.descriptor()},
                    look_s);
      tell_news(ending);
      pass_on(command);
      command.reap_others();
      connections_.take();
      for (const Fields& order : events_.take_orders()) obey(order, ending);
      if (events_.is_cut_off()) ending.fail("psd_run's host is out of reach of " + own_hostname());
    }
    return command.exit();
  }

  void obey(const Fields& order, RankEnding& ending) {
    const std::string kind = order.text("order");
    if (kind == "stop") {
      page_.stop_is_requested = true;
      events_.send("asked");
    } else if (kind == "fail") {
      ending.fail(order.text("cause"));
    } else if (kind == "signal" && me_.role == Role::worker) {
      ending.pass_signal(static_cast<int>(order.number("signal")));
    }
  }

  void tell_news(const RankEnding& ending) {
    if (page_.state != SessionState::none && !std::exchange(has_told_of_opening_, true)) events_.send("opened");
    tell_of_checkpoint();
    if (const int signal = ending.signal(); signal != 0 && !std::exchange(has_told_of_signal_, true)) {
      page_.stop_is_requested = true;
      events_.send("signal", {{"signal", std::to_string(signal)}});
    }
  }

  void tell_of_checkpoint() {
    if (const std::int64_t step = page_.saved_step; std::exchange(told_step_, step) != step) {
      const bool is_stopping = page_.stop_is_requested || page_.has_seen_stop;
      events_.send("saved", {{"step", std::to_string(step)}, {"stopping", is_stopping ? "1" : "0"}});
    }
  }

  bool pass_on(Child& command) {
    std::string output = command.output.take();
    output += piped_.take(program_of(page_file_), page_.stop_is_requested || page_.signals_pass);
    const std::string errors = command.errors.take();
    output_.write(RankOutput::Stream::output, output);
    output_.write(RankOutput::Stream::errors, errors);
    return !output.empty() || !errors.empty();
  }

  /// What the pipes hold, and what comes in that time. A child of the command may go on writing for ever.
  void drain(Child& command, double patience_s) {
    for (const auto start = Clock::now(); seconds_since(start) < patience_s && !events_.is_dismissed();) {
      if (command.output.ended() && command.errors.ended()) return;
      wait_readable(std::array{command.output.descriptor(), command.errors.descriptor()}, look_s);
      pass_on(command);
    }
    for (int chunks = 0; chunks < 16 && pass_on(command); ++chunks) {
    }
  }

  Cluster cluster_;
  Workload workload_;
  int rank_;
  Node me_;
  Address address_;
  double grace_s_;
  int stop_;
  StatusPage& page_;
  int page_file_;
  HeldConnections connections_{page_};
  HeldOutput piped_;
  std::int64_t told_step_ = 0;
  bool has_told_of_opening_ = false;
  bool has_told_of_signal_ = false;
  EventSender& events_;
  RankOutput output_;
};

}  // namespace

int keep_rank(const Fields& order, int rank, int stop) {
  // The page goes by a path, since a descriptor would not get through the scripts that may start the real program.
  const Descriptor file(memfd_create("poseidon-status", MFD_CLOEXEC), "cannot make the status page");
  StatusPage* const page = ftruncate(file.get(), sizeof(StatusPage)) == 0 ? map_status_page(file.get()) : nullptr;
  if (page == nullptr) throw_errno("cannot map the status page");
  page->has_keeper = true;
  page->step_saved_elsewhere = order.number("saved");
  EventSender events(Endpoint::parse(order.text("launcher")), value_of(process_environment(), token_variable), rank,
                     static_cast<double>(order.number("timeout")), *page, stop);
  events.send("started", {{"hostname", own_hostname()}, {"logs", Workload::from(events.briefing()).logs}});
  try {
    return Keeper(order, rank, stop, *page, file.get(), events).run();
  } catch (const Error& error) {
    events.send("cause", {{"text", error.what()}});
    events.send("ended", {{"status", "1"}});
    end_descendants(last_chance_s);
    return EXIT_FAILURE;
  }
}

}  // namespace poseidon::launcher
