#pragma once

#include <optional>

#include "core/base/clock.h"
#include "launcher/job/job_spec.h"
#include "launcher/net/remote_command.h"
#include "launcher/os/token.h"

namespace poseidon::launcher {

/// psd_run's hold on its ps_master. The master's order, with the tokens, goes over its standard input. The master ends
/// when that is closed, or when it has heard from nobody for twice the job's `timeout`.
class MasterProcess {
 public:
  /// Returns once the master listens.
  MasterProcess(const Job& job, const JobTokens& tokens, const Environment& environment);

  [[nodiscard]] int port() const { return static_cast<int>(dialogue_.answer().number("port")); }
  [[nodiscard]] int reports_port() const { return static_cast<int>(dialogue_.answer().number("reports_port")); }

  /// Keeps the master alive. If it has ended, says how, once.
  std::optional<Exit> tend();
  void stop();

 private:
  Dialogue dialogue_;
  Clock::time_point last_word_ = Clock::now();
  bool lost_ = false;
};

}  // namespace poseidon::launcher
