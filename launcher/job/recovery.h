#pragma once

#include <optional>

namespace poseidon::launcher {

/// What psd_run does when it is told to stop, or the job fails.
struct Recovery {
  int grace_s = 60;
  int max_restarts = 0;
  /// Empty: a restart needs every host.
  std::optional<int> min_workers;
};

}  // namespace poseidon::launcher
