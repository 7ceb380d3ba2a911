// Whether the hosts would run the same thing. Nothing here touches a file or the network.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "launcher/preflight/host_report.h"

namespace poseidon::launcher {

/// It holds each host's report against those that came before.
class HostComparison {
 public:
  /// How the host's code differs, and the remedy. Empty if it does not.
  std::string compare_code(const std::string& host, const CodeFiles& code);
  /// For a host that runs the same command as the others, but lacks its script. Empty if it has it.
  [[nodiscard]] std::string find_missing_script(const CodeFiles& code) const;
  /// The names of the variables that this worker's host has otherwise than the first.
  Words compare_variables(const Environment& variables);

 private:
  struct Copy {
    std::string host;
    std::string digest;
  };

  std::map<std::string, Copy> files_;
  std::string script_;
  std::optional<Environment> variables_;
};

}  // namespace poseidon::launcher
