// One login to `psd_run @ship` on a host, through which any amount may pass. It lasts while the host keeps answering.
#pragma once

#include <poll.h>

#include <list>
#include <optional>

#include "core/base/clock.h"
#include "launcher/job/job_spec.h"
#include "launcher/net/remote_command.h"

namespace poseidon::launcher {

class Transfer : public RemoteCommand {
 public:
  /// The host gets `request`, and then the output of the command `pack`, if there is one.
  Transfer(const JobSpec& job, const std::string& host, const Environment& environment, std::string request,
           const Words& pack);

  /// Returns when all have ended. Throws if psd_run is stopped.
  static void run_all(std::list<Transfer>& transfers);

  std::vector<Json> entries;  ///< The list that the host has sent.
  Json result;                ///< The line that ends it.
  std::string problem;        ///< Why there is no result.
  bool is_silent = false;     ///< Whether that is because the host has not answered, or has stopped to.

 private:
  /// Adds what it waits for, unless it has ended.
  void tend(std::vector<pollfd>& awaited);
  void feed();
  void hear();
  [[nodiscard]] bool has_ended() const { return !result.is_null() || !problem.empty(); }

  std::optional<Child> pack_;
  std::string pack_errors_;
  double timeout_s_;
  bool has_answered_ = false;
  Clock::time_point heard_at_ = Clock::now();
};

}  // namespace poseidon::launcher
