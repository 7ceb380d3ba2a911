// One of Poseidon's programs on some host, with which psd_run exchanges messages over the login's standard streams.
#pragma once

#include <span>
#include <string>

#include "launcher/job/login.h"
#include "launcher/os/json_line.h"
#include "launcher/os/process.h"

namespace poseidon::launcher {

/// For a host's first answer. ssh's own limit fits in it.
constexpr double login_patience_s = 11;

class RemoteCommand {
 public:
  RemoteCommand(const Login& login, std::string host, const Words& argv, const Environment& environment);

  [[nodiscard]] const std::string& listed_name() const { return host_; }
  /// Empty while it runs.
  std::optional<Exit> exit() { return child_.exit(); }
  /// Ends its input, and gives it a second to end.
  void close();

  /// Never waits. A program that has a MiB of messages yet to read misses this one.
  void send(const Json& message);
  /// Returns when each has answered or ended, or after `login_patience_s`. Throws if psd_run is stopped.
  static void await_answers(std::span<RemoteCommand* const> commands);
  /// Never waits. Returns whether it has answered, or never will.
  bool listen();
  /// Empty if none came.
  [[nodiscard]] const Json& answer() const { return answer_; }
  /// Why none came, and the remedy.
  std::string explain_silence();

 protected:
  /// Writes as much of `unsent_` as the login takes without waiting.
  void flush();

  Child child_;
  std::string complaints_;
  std::string unsent_;

 private:
  Login login_;
  std::string host_;
  Json answer_;
};

}  // namespace poseidon::launcher
