// psd_run's hold on its ps_master. The master gets its setup, with the tokens, and then the keepers' reports, over its
// standard input. It ends when that is closed, or when psd_run has been silent and out of reach for twice the
// `timeout`.
#pragma once

#include <optional>

#include "launcher/job/job_spec.h"
#include "launcher/master/http.h"
#include "launcher/net/remote_command.h"

namespace poseidon::launcher {

class MasterProcess {
 public:
  /// Returns once the master listens.
  MasterProcess(const JobSpec& job, const HttpTokens& tokens, const Environment& environment);

  [[nodiscard]] int port() const { return command_.answer().value("port", 0); }
  /// Takes a NodeReport. Never waits.
  void report(const Json& report) { command_.send(report); }
  /// Empty while it runs.
  std::optional<Exit> exit() { return command_.child().exit(); }
  void stop();

 private:
  RemoteCommand command_;
};

}  // namespace poseidon::launcher
