// The chief's side of the rendezvous. A caller's first message says what the caller is:
//   task    With the rendezvous's `summary`, its `seat`, the `succession` that it knows, and perhaps its `rank`, its
//           `workers` and its `standing`. It gets `refused`; or a `succession` if it must look elsewhere; or else
//           `say`. Then come more of those two, the names of its `logs` before each attempt, and at last `end` with a
//           status, or `moved` with a later succession. It may send a `signal`, and then `urgent`
//   chief   The same, but it only `announces` that it leads the job
//   login   With a `host` and a `run` line for the shell. It stands in for ssh: see launcher/tasks/login_relay.cc
// The messages of a login carry its `id` between the chief and the task.
#pragma once

#include <atomic>
#include <list>
#include <map>
#include <mutex>
#include <set>
#include <thread>

#include "core/base/clock.h"
#include "launcher/job/job_spec.h"
#include "launcher/net/network.h"
#include "launcher/net/tls_connection.h"
#include "launcher/os/logs.h"
#include "launcher/tasks/succession.h"

namespace poseidon::launcher {

/// Where this task would listen as the chief. Its *home* is the meeting's address, if the task is the one that has it.
Seat own_seat(const JobSpec& job, const RendezvousToken& token, bool is_home);

/// It serves on a thread of its own, while the job is launched.
class RendezvousServer {
 public:
  struct Task {
    Seat seat;
    int workers = 0;  ///< If it is a whole node.
    bool is_leaving = false;
  };

  RendezvousServer(const JobSpec& job, RendezvousToken token, Seat seat, Succession known, const RunLog& log);
  RendezvousServer(const RendezvousServer&) = delete;
  RendezvousServer& operator=(const RendezvousServer&) = delete;
  ~RendezvousServer();

  [[nodiscard]] int port() const { return seat_.address.port; }
  /// By rank, without this one.
  std::map<std::size_t, Task> tasks();
  void tell(std::size_t rank, const Json& message);
  void tell_all(const Json& message);
  /// The task ends with that status.
  void dismiss(std::size_t rank, int status, const std::string& why);
  /// The last that has gone since this was asked before, as in "task 1 on node3".
  std::string take_lost_task();
  /// Wherever a task that has not come yet may call, or else only at the addresses that the tasks have called.
  void listen(bool for_more);

  Succession succession();
  Standing standing();
  void learn(const Succession& other);
  /// Whether this task's term has begun, and it has heard of no later one.
  bool leads();
  /// Tells all tasks. If it `begins` a term, this task leads from now on. Otherwise it does nothing unless it leads.
  void publish(const Succession& succession, bool begins);
  /// Hangs up on all tasks. From now on, it only tells callers where to look.
  void step_down();

 private:
  struct Caller {
    TlsConnection connection;
    std::string ip;
    std::uint64_t id;
    Clock::time_point since = Clock::now();
    std::optional<Task> task = {};
    std::uint64_t task_id = 0;  ///< Of the task that a login goes to. Ids start at 1.
  };

  /// In the place of the addresses at which it has listened so far.
  void listen_at(const std::set<std::string>& ips);
  void serve();
  void hear(Caller& caller, const Json& message);
  void hear_task(Task& task, const Json& message) const;
  void adopt(const Succession& other);
  [[nodiscard]] Standing own_standing() const;
  void admit_task(Caller& caller, const Json& hello);
  void admit_login(Caller& caller, const Json& hello);
  void part_from(Caller& caller);
  Caller* with_id(std::uint64_t id);
  Caller* task_of(std::size_t rank);
  Words missing_tasks();

  const JobSpec& job_;
  const Rendezvous& rendezvous_;
  RendezvousToken token_;
  Seat seat_;
  const RunLog& log_;
  /// Where a task that has not come yet may call.
  std::set<std::string> rendezvous_ips_;

  std::mutex mutex_;  ///< Guards this group.
  std::map<std::string, Listener> listeners_;
  std::list<Caller> callers_;
  std::uint64_t calls_ = 0;
  std::string lost_task_;
  std::set<std::string> strangers_;
  Succession succession_;
  bool leads_ = false;
  bool has_led_ = false;
  bool has_stepped_down_ = false;

  std::atomic<bool> is_over_ = false;
  std::thread thread_;
};

}  // namespace poseidon::launcher
