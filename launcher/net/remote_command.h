#pragma once

#include <span>
#include <string>

#include "launcher/job/login.h"
#include "launcher/os/json_line.h"
#include "launcher/os/process.h"

namespace poseidon::launcher {

/// With one of Poseidon's programs on some host, in lines of Fields.
class Dialogue {
 public:
  Dialogue(const Login& login, std::string host, const Words& argv, const Environment& environment);

  [[nodiscard]] const std::string& host() const { return host_; }
  Child& child() { return child_; }

  /// Never waits: what the other side has no room for is dropped.
  void tell(const Fields& fields) const;
  /// Returns when each has answered or ended, or after a time that ssh's own limit fits in. Throws if psd_run is
  /// stopped.
  static void await_answers(std::span<Dialogue* const> dialogues);
  /// Empty if none came.
  [[nodiscard]] const Fields& answer() const { return answer_; }
  /// Why none came, and the remedy.
  std::string explain_silence();

 private:
  bool listen();

  const Login& login_;
  std::string host_;
  Child child_;
  std::string complaints_;
  Fields answer_;
};

}  // namespace poseidon::launcher
