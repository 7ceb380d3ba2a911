// The hosts that psd_run logs in to. It *knocks* at those that are absent, with a login that does nothing.
#pragma once

#include <map>
#include <memory>

#include "core/base/clock.h"
#include "launcher/members/pool.h"
#include "launcher/net/remote_command.h"

namespace poseidon::launcher {

class HostPool final : public Pool {
 public:
  /// The environment is the logins'.
  HostPool(JobSpec job, Environment environment);

  std::vector<Candidate> look() override;
  JobSpec job_on(const Words& hosts, const History& history) override;
  bool miss(const std::string& host, const std::string& cause) override;
  void dismiss(const std::string& host) override;
  Words add(const Words& names) override;

 private:
  struct Host {
    Candidate candidate;
    bool is_dismissed = false;
    std::unique_ptr<RemoteCommand> knock = {};
    Clock::time_point since = Clock::now();  ///< The knock's start, or the last one's end.
    double pause_s = 0;
  };

  Host& enter(const std::string& name, Presence presence);
  void tend_knock(Host& host, bool may_start);

  JobSpec job_;  ///< With all ranks that have ever been listed.
  Environment environment_;
  std::map<std::string, Host> hosts_;
  bool has_lost_master_ = false;
};

}  // namespace poseidon::launcher
