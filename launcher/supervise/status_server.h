// psd_run's end of the job's ps_master. That lasts through a resize, so its address stays the same.
#pragma once

#include <optional>

#include "launcher/job/job_spec.h"
#include "launcher/master/http.h"
#include "launcher/master/node_table.h"
#include "launcher/net/remote_command.h"
#include "launcher/os/job_folder.h"
#include "launcher/os/logs.h"

namespace poseidon::launcher {

class StatusServer {
 public:
  StatusServer(HttpTokens tokens, const JobFolder& folder, const RunLog& log)
      : tokens_(std::move(tokens)), folder_(folder), log_(log) {}

  [[nodiscard]] bool is_open() const { return master_.has_value(); }
  /// Starts it where the job says, unless it runs there. Returns where it listens.
  Endpoint place(const JobSpec& job, const Environment& environment);
  /// The reports that follow are of that attempt.
  void show_attempt(const JobSpec& job);
  void show_report(const Json& report) { send({{"report", report}}); }
  /// Call it often. The signal that stops a job may end the master too, which is then worth no warning.
  void show_membership(const Membership& membership, bool is_stopping);
  void close();

 private:
  void send(const Json& message);
  void publish() const;

  HttpTokens tokens_;
  const JobFolder& folder_;
  const RunLog& log_;
  std::optional<RemoteCommand> master_;
  Endpoint address_;
  std::string started_in_;
  Json attempt_;
  Json membership_;
  Clock::time_point membership_sent_;
};

}  // namespace poseidon::launcher
