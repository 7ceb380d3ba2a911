// Checks a job's hosts, and starts an attempt on them. It lasts for all attempts.
#pragma once

#include <memory>

#include "launcher/ship/ship.h"
#include "launcher/supervise/attempt.h"

namespace poseidon::launcher {

/// For mpirun, and for the logins.
Environment environment_to_launch(const JobSpec& job, const Environment& inherited);

class Starter {
 public:
  Starter(const JobSpec& job, const Environment& inherited, const RunLog& log);

  [[nodiscard]] const JobFolder& folder() const { return folder_; }
  StatusServer& master() { return master_; }
  /// For a job that waits for its hosts.
  void open_master_here(JobSpec job);

  /// Ships and runs the preflight. Another thread may call it, one at a time.
  JobSpec check(JobSpec job);
  std::unique_ptr<Attempt> start(JobSpec checked);

 private:
  const RunLog& log_;
  std::string token_;
  /// The keepers prove that they have it. The tasks of a rendezvous share their token already. Elsewhere, a token that
  /// the user knows may have been sent in clear, so it can only read.
  std::string key_;
  Environment environment_;
  JobFolder folder_;
  StatusServer master_;
  Shipper shipper_;
};

}  // namespace poseidon::launcher
