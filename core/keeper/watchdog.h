// A timer that ends the process unless destroyed in time, for calls that may never return and cannot be interrupted.
#pragma once

#include <chrono>
#include <cstdlib>
#include <future>
#include <string>
#include <thread>

#include "core/keeper/status_page.h"

namespace poseidon {

class Watchdog {
 public:
  Watchdog(double patience_s, std::string complaint)
      : thread_([patience_s, complaint = std::move(complaint), over = over_.get_future()] {
          if (over.wait_for(std::chrono::duration<double>(patience_s)) == std::future_status::ready) return;
          log_error(complaint);
          std::_Exit(EXIT_FAILURE);
        }) {}
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog() { over_.set_value(); }

 private:
  std::promise<void> over_;
  std::jthread thread_;
};

}  // namespace poseidon
