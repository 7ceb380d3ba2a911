// What is left of a job's saves while training goes on: one write, and the copies. The job does not end before them.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "core/base/quiet_thread.h"
#include "runtime/checkpoint/copies.h"

namespace poseidon {

class BackgroundSaves {
 public:
  /// It starts when the last has ended, and must not throw.
  void start(std::function<void()> write) {
    const std::lock_guard lock(mutex_);
    if (writer_.joinable()) writer_.join();
    writer_ = start_quiet_thread("psd-save", std::move(write));
  }

  void wait_for_write() {
    const std::lock_guard lock(mutex_);
    if (writer_.joinable()) writer_.join();
  }

  void add(std::shared_ptr<CheckpointCopies> copies) { copies_.push_back(std::move(copies)); }

  void finish() {
    wait_for_write();
    for (const std::shared_ptr<CheckpointCopies>& each : std::exchange(copies_, {})) each->finish();
  }

 private:
  std::mutex mutex_;
  std::thread writer_;
  std::vector<std::shared_ptr<CheckpointCopies>> copies_;
};

}  // namespace poseidon
