#pragma once

#include <future>
#include <string>
#include <thread>

#include "core/keeper/status_page.h"
#include "launcher/job/cluster.h"

namespace poseidon::launcher {

/// Sends a rank's page to the master each second, and once more at the end. It has a thread of its own, and ignores
/// failures, so that nothing depends on the master.
class Reporter {
 public:
  Reporter(const Endpoint& master, std::string token, const Node& node, std::string ip, const StatusPage& page);
  Reporter(const Reporter&) = delete;
  Reporter& operator=(const Reporter&) = delete;
  ~Reporter() { over_.set_value(); }

 private:
  std::promise<void> over_;
  std::jthread thread_;
};

}  // namespace poseidon::launcher
