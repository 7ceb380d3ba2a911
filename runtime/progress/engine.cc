#include "runtime/progress/engine.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstdlib>

#include "core/base/log.h"
#include "core/base/quiet_thread.h"
#include "core/keeper/status_page.h"
#include "core/keeper/stop_signals.h"
#include "core/settings/config.h"

namespace poseidon {
namespace {

using namespace std::chrono_literals;
using Phase = Liveness::Phase;

/// After something has happened, a waiting caller polls without a break, and then offers its core between polls.
constexpr auto tight_spin_time = 30us;
constexpr auto spin_time = 200us;
/// After that, a nap lasts for a fraction of the quiet so far, so a late answer is never noticed much later.
constexpr int quiet_per_nap = 16;
constexpr auto shortest_nap = 20us;
constexpr auto longest_nap = 2ms;
/// Only a much longer quiet allows more, so that a server which the plan does not use leaves its core to the worker.
constexpr int quiet_per_long_nap = 256;
/// With no task at all, only heartbeats and notices can come.
constexpr auto idle_nap = 25ms;

constexpr auto interrupt_interval = 50ms;
constexpr double warning_interval_s = 60;
/// Without psd_run: how long a program may go on after its job has failed, before and after it has learnt of that.
constexpr double notice_s = 5;
constexpr double save_s = 60;
/// Those that have closed their sessions wait a little longer, since the first exit makes the launcher kill all.
constexpr double leave_s = save_s + 1;

Task set_when_done(Task task, bool& done) {
  co_await task;
  done = true;
}

[[noreturn]] void throw_job_failed(const Liveness& liveness) {
  own_status_page().has_seen_failure = true;
  if (liveness.fault() == Liveness::Fault::finished) throw WorkerFinished(liveness.cause());
  throw JobFailed(liveness.cause());
}

/// A session that trains alone has never been open on the page, and leaves it as it is.
void advance_status(SessionState from, SessionState to) { own_status_page().state.compare_exchange_strong(from, to); }

}  // namespace

/// A caller's turn at polling.
class Engine::PollLock {
 public:
  explicit PollLock(Engine& engine) : engine_(engine) {
    ++engine_.pollers_;
    engine_.poll_mutex_.lock();
  }
  PollLock(const PollLock&) = delete;
  PollLock& operator=(const PollLock&) = delete;

  ~PollLock() {
    const bool work_left = !engine_.transport_.executor().idle() || !engine_.transport_.drained();
    engine_.poll_mutex_.unlock();
    --engine_.pollers_;
    const std::lock_guard lock(engine_.queue_mutex_);
    engine_.poll_now_ = work_left || !engine_.queued_.empty() || engine_.is_notified_;
    if (engine_.poll_now_) engine_.wake_.notify_one();
  }

  void nap(std::chrono::nanoseconds length) {
    engine_.poll_mutex_.unlock();
    if (length > 0ns) {
      std::unique_lock lock(engine_.queue_mutex_);
      engine_.notified_.wait_for(lock, length, [&] { return engine_.is_notified_; });
    } else {
      std::this_thread::yield();
    }
    engine_.poll_mutex_.lock();
  }

  /// The check may take long, as Python's waits for the GIL, so the thread polls meanwhile.
  bool is_interrupted() {
    engine_.poll_mutex_.unlock();
    --engine_.pollers_;
    const bool interrupted = engine_.is_interrupted_();
    ++engine_.pollers_;
    engine_.poll_mutex_.lock();
    return interrupted;
  }

 private:
  Engine& engine_;
};

struct Engine::Stall {
  Clock::time_point last_check = Clock::now();
  double stalled_s = 0;
  double next_warning_s = warning_interval_s;
};

Engine::Engine(std::unique_ptr<Wire> wire)
    : wire_(std::move(wire)),
      transport_(*wire_),
      liveness_(
          transport_, [this] { return wire_->recovery_s(); },
          [this]() -> std::string {
            if (waits_.empty()) return {};
            return fmt::format("{} was waiting for {}", name(transport_.rank()), waits_.front()->awaited.describe());
          }),
      timeout_s_(Config().timeout_s),
      stall_timeout_s_(Config().stall_timeout_s) {
  take_stop_signals();
  transport_.roll_calls().watch([this](int peer, Channel channel) { record_answer(peer, channel); });
  if (transport_.size() > 1) thread_ = start_quiet_thread("psd-progress", [this] { progress_loop(); });
}

Engine::~Engine() { stop_thread(); }

void Engine::locked(const std::function<void()>& action) {
  const PollLock poll_lock(*this);
  action();
}

void Engine::after_started(const std::function<void()>& action) {
  const PollLock poll_lock(*this);
  step();
  action();
}

void Engine::set_ranks(std::vector<std::string> names, std::vector<int> hosts) {
  locked([&] {
    liveness_.set_ranks(std::move(names), std::move(hosts));
    wire_->secure(timeout_s_);
  });
}

void Engine::set_timeouts(double timeout_s, double stall_timeout_s) {
  locked([&] {
    liveness_.set_timeout(timeout_s);
    timeout_s_ = timeout_s;
    stall_timeout_s_ = stall_timeout_s;
  });
}

void Engine::before_mpi_ends(std::function<void()> close_job) {
  wire_->before_mpi_ends([this, close_job = std::move(close_job)] {
    try {
      close_job();
      if (liveness_.phase() != Phase::failed) return;
    } catch (const Error& error) {
      if (liveness_.phase() != Phase::failed) log_error(error.what());
    }
    // MPI would wait for ranks that never come.
    static_cast<void>(std::fflush(nullptr));
    std::_Exit(EXIT_FAILURE);
  });
}

void Engine::start(Task task) {
  const std::lock_guard lock(queue_mutex_);
  queued_.push_back(std::move(task));
  poll_now_ = true;
  wake_.notify_one();
}

void Engine::notify() {
  const std::lock_guard lock(queue_mutex_);
  is_notified_ = poll_now_ = true;
  if (pollers_ > 0) return notified_.notify_all();
  wake_.notify_one();
}

Transport::Activity Engine::step() {
  auto activity = Transport::Activity::none;
  {
    const std::lock_guard lock(queue_mutex_);
    is_notified_ = false;
    if (closed_ || !liveness_.wire_usable()) return activity;
    for (Task& task : queued_) transport_.executor().spawn(std::move(task));
    queued_.clear();
  }
  try {
    activity = transport_.poll();
  } catch (const std::exception& error) {
    // The first fault may be a task's, and the wire still good enough to tell the others.
    if (liveness_.phase() != Phase::running) liveness_.give_up();
    liveness_.fail(Liveness::Fault::error, fmt::format("{}: {}", name(transport_.rank()), error.what()));
  }
  const auto now = Clock::now();
  liveness_.tick(now);
  if (liveness_.phase() == Phase::running) {
    transport_.roll_calls().tell_of_absentees(now, /*patience_s=*/std::min(stall_timeout_s_ / 8, 1.0));
  }
  if (activity != Transport::Activity::none) last_activity_ = now;
  return activity;
}

std::chrono::nanoseconds Engine::nap_after(Transport::Activity activity, bool may_spin) const {
  const auto quiet = Clock::now() - last_activity_;
  const auto reserve = transport_.link_reserve();
  if (activity == Transport::Activity::backlog || (may_spin && reserve < shortest_nap && quiet < spin_time)) return 0ns;
  const auto limit = std::clamp<std::chrono::nanoseconds>(quiet / quiet_per_long_nap, longest_nap, idle_nap);
  return std::clamp<std::chrono::nanoseconds>(std::max(quiet / quiet_per_nap, reserve), shortest_nap, limit);
}

void Engine::poll_until(PollLock& poll_lock, const std::function<bool()>& done) {
  for (auto next_check = Clock::now() + interrupt_interval; !done();) {
    const Transport::Activity activity = step();
    if (done()) return;
    if (is_interrupted_ && liveness_.phase() == Phase::running && Clock::now() > next_check) {
      if (poll_lock.is_interrupted())
        liveness_.fail(Liveness::Fault::error, name(transport_.rank()) + " was interrupted");
      next_check = Clock::now() + interrupt_interval;
    }
    const auto nap = nap_after(activity, /*may_spin=*/true);
    // A mutex is not fair, so another caller gets its turn only if this one really sleeps.
    if (pollers_ > 1) {
      poll_lock.nap(std::max<std::chrono::nanoseconds>(nap, shortest_nap));
    } else if (nap > 0ns || Clock::now() - last_activity_ > tight_spin_time) {
      poll_lock.nap(nap);
    }
  }
}

void Engine::wait_as(PollLock& poll_lock, const std::function<bool()>& done, const Awaited& awaited) {
  Stall stall;
  Wait wait{awaited};
  bool has_waited = false;
  if (waits_.empty()) own_status_page().begin_wait();
  waits_.push_back(&wait);
  poll_until(poll_lock, [&] {
    if (closed_ || liveness_.phase() != Phase::running) return closed_ || liveness_.phase() == Phase::failed;
    if (done()) return true;
    has_waited = true;
    check_stall(stall, awaited);
    return false;
  });
  std::erase(waits_, &wait);
  if (waits_.empty()) own_status_page().end_wait();
  if (liveness_.phase() == Phase::failed) throw_job_failed(liveness_);
  if (closed_) throw Error("the session is closed");

  Waited& waited = wait.waited;
  waited.end = Clock::now();
  if (awaited.culprit) {
    waited.last_peer = std::exchange(blamed_, -1);
    waited.answered = waited.last_peer >= 0 ? waited.end : waited.begin;
  }
  if (has_waited && on_waited_) on_waited_(awaited, waited);
}

void Engine::record_answer(int peer, Channel channel) {
  for (Wait* wait : waits_) {
    if (wait->awaited.channel != channel) continue;
    wait->waited.answered = Clock::now();
    wait->waited.last_peer = peer;
  }
}

void Engine::wait(const std::function<bool()>& done, const Awaited& awaited) {
  PollLock poll_lock(*this);
  wait_as(poll_lock, done, awaited);
}

bool Engine::runs_tasks() {
  const PollLock poll_lock(*this);
  return !closed_ && liveness_.phase() == Phase::running;
}

void Engine::run(Task task, const Awaited& awaited) {
  bool done = false;
  PollLock poll_lock(*this);
  transport_.executor().spawn(set_when_done(std::move(task), done));
  wait_as(
      poll_lock, [&] { return done; }, awaited);
}

void Engine::check_stall(Stall& stall, const Awaited& awaited) {
  constexpr double check_interval_s = 0.05;
  const auto now = Clock::now();
  if (seconds_between(stall.last_check, now) < check_interval_s) return;

  const bool closing = awaited.channel == liveness_channel;
  std::vector<int> peers = closing ? liveness_.unfinished_peers() : transport_.expected_peers(awaited.channel);
  if (awaited.culprit) peers.clear();  // Servers count as finished from the start.
  // Once every peer has answered the roll call, a wait behind other traffic is no stall.
  if ((peers.empty() && last_activity_ > stall.last_check) || last_excuse_ > stall.last_check) stall = {};
  // As with silence, the time for which this process stood still does not count.
  stall.stalled_s += std::min(seconds_between(std::exchange(stall.last_check, now), now), 1.0);

  const std::string& me = name(transport_.rank());
  for (const int peer : peers) {
    if (!liveness_.has_finished(peer) || transport_.roll_calls().is_present(peer, awaited.channel)) continue;
    return liveness_.fail(Liveness::Fault::finished,
                          fmt::format("{} has finished, but {} still needs it for {}; every worker must take the same "
                                      "steps and make the same calls",
                                      name(peer), me, awaited.describe()),
                          peer);
  }
  if (stall.stalled_s < std::min(stall.next_warning_s, stall_timeout_s_)) return;

  for (int& peer : peers) peer = transport_.roll_calls().absentee_behind(peer, awaited.channel);
  if (awaited.culprit && awaited.culprit()) peers = {*awaited.culprit()};
  if (peers.empty()) peers = transport_.busy_peers(awaited.channel);
  std::string who = peers.empty() ? "another rank" : name(peers.front());
  const CompletionQueue* gpu = transport_.completion_queue();
  if (peers.empty() && gpu != nullptr && !gpu->awaited().empty()) who = gpu->awaited();
  if (peers.size() > 1) who += fmt::format(" (and {} more)", peers.size() - 1);
  const double waited_s = std::min(stall.next_warning_s, stall_timeout_s_);
  const std::string text =
      fmt::format("{} has kept {} waiting for {:g} s, for {}", who, me, waited_s, awaited.describe());
  if (stall.stalled_s >= stall_timeout_s_) {
    return liveness_.fail(Liveness::Fault::error, text + " ('stall_timeout')", peers.empty() ? -1 : peers.front());
  }
  log_line("warning: " + text);
  stall.next_warning_s += warning_interval_s;
}

bool Engine::fail(Liveness::Fault fault, const std::string& what) {
  PollLock poll_lock(*this);
  if (closed_) return liveness_.phase() == Phase::failed;
  own_status_page().has_seen_failure = true;
  liveness_.fail(fault, transport_.size() == 1 ? what : fmt::format("{}: {}", name(transport_.rank()), what));
  poll_until(poll_lock, [&] { return liveness_.phase() == Phase::failed; });
  return true;
}

void Engine::close(bool patient, const std::function<void()>& send_last) {
  stop_thread();
  PollLock poll_lock(*this);
  if (closed_) return;
  if (liveness_.phase() == Phase::running) {
    liveness_.finish();
    if (!patient) advance_status(SessionState::open, SessionState::closing);
  }
  Stall stall;
  const Awaited the_end{liveness_channel, [] { return "the end of the job"; }};
  poll_until(poll_lock, [&] {
    if (liveness_.phase() != Phase::running) return liveness_.phase() == Phase::failed;
    if (liveness_.unfinished_peers().empty()) return true;
    if (!patient && !allows_late_finish_) check_stall(stall, the_end);
    return false;
  });

  if (liveness_.phase() == Phase::running) send_last();
  liveness_.report();
  transport_.cancel();
  liveness_.leave();
  poll_until(poll_lock, [&] { return may_leave(); });
  closed_ = true;
  transport_.executor().clear();
  // A failed job abandons the wire, so that the launcher reports failure whatever status the program returns.
  if (liveness_.phase() == Phase::failed) throw_job_failed(liveness_);
  wire_->close();
  advance_status(patient ? SessionState::open : SessionState::closing, SessionState::closed);
}

bool Engine::may_leave() const {
  const bool parted = liveness_.all_left() && transport_.drained();
  if (liveness_.phase() != Phase::failed) return parted && liveness_.phase() == Phase::running;
  // A bare mpirun kills all ranks at the first exit, and with them a cause that has not been printed yet.
  const bool is_printed = !liveness_.wire_usable() && liveness_.is_reporter();
  return parted || is_printed || own_status_page().has_keeper || seconds_since(liveness_.failed_at()) > leave_s;
}

void Engine::progress_loop() {
  std::chrono::nanoseconds nap = idle_nap;
  while (true) {
    {
      std::unique_lock lock(queue_mutex_);
      if (nap > 0ns) wake_.wait_for(lock, nap, [&] { return stopping_ || poll_now_; });
      if (stopping_) return;
      poll_now_ = false;
    }
    nap = idle_nap;
    if (pollers_ > 0) continue;
    const std::lock_guard lock(poll_mutex_);
    const Transport::Activity activity = step();
    if (liveness_.phase() == Phase::failed) {
      const double failed_s = seconds_since(liveness_.failed_at());
      if (failed_s < notice_s) continue;
      liveness_.report();
      // The program is computing or asleep, and nobody else may be able to end it.
      const StatusPage& page = own_status_page();
      if (!page.has_keeper && (!page.has_seen_failure || failed_s > save_s)) std::_Exit(EXIT_FAILURE);
      continue;
    }
    if (!transport_.executor().idle() || !transport_.drained()) nap = nap_after(activity, /*may_spin=*/false);
  }
}

void Engine::stop_thread() {
  {
    const std::lock_guard lock(queue_mutex_);
    stopping_ = true;
    wake_.notify_one();
  }
  if (thread_.joinable()) thread_.join();
}

}  // namespace poseidon
