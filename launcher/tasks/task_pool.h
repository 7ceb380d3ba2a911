// The tasks of a job, as its chief task sees them.
#pragma once

#include <future>

#include "launcher/members/pool.h"
#include "launcher/tasks/rendezvous_client.h"
#include "launcher/tasks/rendezvous_server.h"

namespace poseidon::launcher {

/// Thrown when this task has found a chief of a higher standing, who has let it in.
struct Superseded {
  std::shared_ptr<TlsConnection> chief;
};

class TaskPool final : public Pool {
 public:
  TaskPool(const JobSpec& job, RendezvousServer& server, const RendezvousClient& client, const Seat& seat,
           const RunLog& log)
      : job_(job), rendezvous_(*job.rendezvous), server_(server), client_(client), seat_(seat), log_(log) {}

  std::vector<Candidate> look() override;
  std::string obstacle_to_start(bool are_enough, History& history) override;
  JobSpec job_on(const Words& hosts, const History& history) override;
  void begin(const JobSpec& job) override;
  void follow(const Words& hosts, const History& history) override;
  void tell(const std::string& news) override { server_.tell_all({{"say", news}}); }
  bool miss(const std::string& /*host*/, const std::string& /*cause*/) override { return false; }
  void dismiss(const std::string& host) override;
  Words add(const Words& names) override;
  void check_may_drop(const std::string& host) const override;

  /// Lets the other tasks go on without this one. Returns false if none of them could lead the job.
  bool hand_over(const History& history);
  /// Gives every task the job's status, and the chief's last words.
  void end(int status);

 private:
  [[nodiscard]] Succession succession_now(const History& history) const;
  void look_for_chief();
  void announce();

  const JobSpec& job_;
  const Rendezvous& rendezvous_;
  RendezvousServer& server_;
  const RendezvousClient& client_;
  const Seat& seat_;
  const RunLog& log_;
  std::map<std::size_t, RendezvousServer::Task> tasks_;  ///< At the last look.
  Words members_;
  bool has_started_ = false;
  int term_ = 0;           ///< This task's own.
  RendezvousFile former_;  ///< The seat of the chief before, if that may still be alive.
  Json published_;
  Clock::time_point published_at_;
  Clock::time_point searched_at_;
  Clock::time_point announced_at_;
  std::future<void> announcement_;
};

}  // namespace poseidon::launcher
