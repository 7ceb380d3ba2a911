// The leader's side of a meeting. A caller's first line says what it is:
//   task    With its `rank`, the meeting's `summary` and its `hostname`. It gets `refused`, or `say` lines while it
//           waits, and at last `end` with the job's status. It may send a `signal`, and then `urgent`
//   login   With a `host` and a `run` line for the shell. It stands in for ssh: see launcher/tasks/login_relay.h
// The lines of a login carry its `id` between the leader and the task.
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
class Leader {
 public:
  Leader(const Job& job, MeetingKey key, const RunLog& log);
  Leader(const Leader&) = delete;
  Leader& operator=(const Leader&) = delete;
  ~Leader();

  /// Before each attempt. Waits for all tasks, and tells the job how to reach them. Throws with those that are missing
  /// at the deadline.
  void gather(Job& job);
  /// Gives every task the job's status, and the leader's last words.
  void end(int status);

 private:
  struct Caller {
    TlsLine line;
    std::string ip;
    std::string id;
    Clock::time_point since = Clock::now();
    std::optional<std::size_t> rank = {};  ///< Of a task.
    std::string hostname = {};
    std::string task_id = {};  ///< Of the task that a login goes to.
  };

  /// In the place of the addresses at which it has listened so far.
  void listen_at(const std::set<std::string>& ips);
  void serve();
  void hear(Caller& caller, const Fields& fields);
  void admit_task(Caller& caller, const Fields& hello);
  void admit_login(Caller& caller, const Fields& hello);
  void part_from(const Caller& caller);
  Caller* with_id(const std::string& id);
  Caller* task_of(std::size_t rank);
  Words missing_tasks();
  void tell_tasks(const Fields& fields);

  const Job& job_;
  const Meeting& meeting_;
  MeetingKey key_;
  const RunLog& log_;
  /// Where a task that has not come yet may call.
  std::set<std::string> meeting_ips_;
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
