// Makes progress: on a thread of its own while the caller computes, and on the caller's thread while that waits, which
// saves two wake-ups in every wait. MPI cannot sleep until a packet comes, so whoever waits polls and naps by turns.
#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "core/transport/transport.h"
#include "runtime/progress/liveness.h"

namespace poseidon {

/// What a wait is for, to tell the user if it does not end.
struct Awaited {
  Channel channel = 0;
  /// As in "'fc1.weight' in step 3".
  std::function<std::string()> describe;
  /// For a wait on the servers: the worker for which they wait in their turn.
  std::function<std::optional<int>()> culprit = {};
  LayerId layer = no_layer;
  std::uint64_t step = 0;
};

/// How a wait went.
struct Waited {
  Clock::time_point begin = Clock::now();
  /// Until then, a roll call was open, and the last to answer it was `last_peer`.
  Clock::time_point answered = begin;
  int last_peer = -1;
  Clock::time_point end = {};
};

/// Any thread may call.
class Engine {
 public:
  explicit Engine(std::unique_ptr<Wire> wire);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine();

  /// For tasks and for `locked` only, but for its rank and size.
  Transport& transport() { return transport_; }
  /// Calls `action` while nobody polls.
  void locked(const std::function<void()>& action);
  /// The same, once the tasks that have been started have sent their first control messages.
  void after_started(const std::function<void()>& action);

  /// Call it once every rank has been heard, and the timeouts are set.
  void set_ranks(std::vector<std::string> names, std::vector<int> hosts);
  [[nodiscard]] const std::string& name(int rank) const { return liveness_.name(rank); }
  void set_timeouts(double timeout_s, double stall_timeout_s);
  /// A caller that waits runs it now and then, with no lock held. True fails the job. Set it before any wait.
  void set_interrupt_check(std::function<bool()> is_interrupted) { is_interrupted_ = std::move(is_interrupted); }

  /// `close_job` runs if the program finalises MPI while the wire is open. If the job has failed, the process ends
  /// there.
  void before_mpi_ends(std::function<void()> close_job);

  /// For `locked`. The listener hears of each wait that was not over at once, on the thread that has waited.
  void listen_to_waits(std::function<void(const Awaited&, const Waited&)> listener) {
    on_waited_ = std::move(listener);
  }

  /// For listeners: the servers hold back their answer for that rank, so the next wait on them is its doing.
  void blame(int rank) { blamed_ = rank; }
  /// For listeners: the others are still training, so the waits so far are no stall.
  void excuse_waits() { last_excuse_ = Clock::now(); }

  /// Whether the job has neither failed nor ended.
  [[nodiscard]] bool runs_tasks();
  void start(Task task);
  /// Ends the nap of whoever polls, since the completion queue has news.
  void notify();
  /// Returns when `done` holds. Throws if the job has failed; no task runs any more then, and no buffer is in use.
  void wait(const std::function<bool()>& done, const Awaited& awaited);
  void run(Task task, const Awaited& awaited);

  /// Fails the job on every rank, unless it has failed already, and returns when that has settled.
  /// Returns false if the job has ended well before, so that nobody will print this fault.
  bool fail(Liveness::Fault fault, const std::string& what);

  /// Waits for all ranks to finish, for as long as it takes if `patient`, and closes the wire. Throws if the job
  /// failed. If not, the control messages that `send_last` sends reach their ranks before this call returns there.
  void close(bool patient, const std::function<void()>& send_last);
  /// A rank that goes on working after this one has finished is then no stall.
  void allow_late_finish() { allows_late_finish_ = true; }

 private:
  class PollLock;
  struct Stall;

  struct Wait {
    const Awaited& awaited;
    Waited waited = {};
  };

  Transport::Activity step();
  std::chrono::nanoseconds nap_after(Transport::Activity activity, bool may_spin) const;
  void poll_until(PollLock& poll_lock, const std::function<bool()>& done);
  void wait_as(PollLock& poll_lock, const std::function<bool()>& done, const Awaited& awaited);
  void record_answer(int peer, Channel channel);
  void check_stall(Stall& stall, const Awaited& awaited);
  [[nodiscard]] bool may_leave() const;
  void progress_loop();
  void stop_thread();

  std::unique_ptr<Wire> wire_;
  std::function<bool()> is_interrupted_;

  std::mutex poll_mutex_;  ///< Guards this group.
  Transport transport_;
  Liveness liveness_;
  double timeout_s_;
  double stall_timeout_s_;
  std::atomic<bool> allows_late_finish_ = false;
  Clock::time_point last_activity_ = Clock::now();
  Clock::time_point last_excuse_;
  std::vector<Wait*> waits_;
  std::function<void(const Awaited&, const Waited&)> on_waited_;
  int blamed_ = -1;
  bool closed_ = false;

  std::mutex queue_mutex_;  ///< Guards this group. It is never held for long, so `start` does not wait for a poll.
  std::condition_variable wake_;      ///< For the thread.
  std::condition_variable notified_;  ///< For callers.
  std::vector<Task> queued_;
  bool poll_now_ = false;
  bool is_notified_ = false;
  bool stopping_ = false;

  std::atomic<int> pollers_ = 0;  ///< While callers poll, the thread stands back.
  std::thread thread_;
};

}  // namespace poseidon
