// The chief's side of the rendezvous. A caller's first message says what the caller is:
//   task    With the rendezvous's `summary`, its `hostname`, and perhaps its `rank` and its `workers`. It gets
//   `refused`, or `say` messages while
//           it waits, the names of its `logs` before each attempt, and at last `end` with the job's status. It may send
//           a `signal`, and then `urgent`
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

namespace poseidon::launcher {

/// It serves on a thread of its own, while the job is launched.
class RendezvousServer {
 public:
  RendezvousServer(const JobSpec& job, RendezvousToken token, const RunLog& log);
  RendezvousServer(const RendezvousServer&) = delete;
  RendezvousServer& operator=(const RendezvousServer&) = delete;
  ~RendezvousServer();

  /// Before each attempt. Waits for all tasks, and tells the job how to reach them. Throws with those that are missing
  /// at the deadline.
  void gather(JobSpec& job);
  /// Gives every task the job's status, and the chief's last words.
  void end(int status);

 private:
  struct Caller {
    TlsConnection connection;
    std::string ip;
    std::uint64_t id;
    Clock::time_point since = Clock::now();
    std::optional<std::size_t> rank = {};  ///< Of a task.
    std::string hostname = {};
    int workers = 0;            ///< If the task is a whole node.
    std::uint64_t task_id = 0;  ///< Of the task that a login goes to. Ids start at 1.
  };

  /// In the place of the addresses at which it has listened so far.
  void listen_at(const std::set<std::string>& ips);
  void serve();
  void hear(Caller& caller, const Json& message);
  void admit_task(Caller& caller, const Json& hello);
  void admit_login(Caller& caller, const Json& hello);
  void part_from(const Caller& caller);
  Caller* with_id(std::uint64_t id);
  Caller* task_of(std::size_t rank);
  Words missing_tasks();
  void tell_tasks(const Json& message);

  const JobSpec& job_;
  const Rendezvous& rendezvous_;
  RendezvousToken token_;
  const RunLog& log_;
  /// Where a task that has not come yet may call.
  std::set<std::string> rendezvous_ips_;
  int port_;

  std::mutex mutex_;  ///< Guards this group.
  std::map<std::string, Listener> listeners_;
  std::list<Caller> callers_;
  std::uint64_t calls_ = 0;
  bool has_started_ = false;
  std::string lost_task_;
  std::set<std::string> strangers_;

  std::atomic<bool> is_over_ = false;
  std::thread thread_;
};

}  // namespace poseidon::launcher
