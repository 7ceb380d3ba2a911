// Runs the replica check for a Model that was given its weights, beside the gradients' traffic. A Model does not see
// the updates, so it only warns, and overwrites weights when the program asks.
#pragma once

#include <poseidon/model.h>

#include <atomic>
#include <vector>

#include "core/device/device.h"
#include "runtime/job/job.h"
#include "runtime/sync/replica_check.h"

namespace poseidon {

class BackgroundCheck {
 public:
  BackgroundCheck(Job& job, Device& device, const std::vector<Parameter>& parameters);

  /// For a step's last push: until the first update, every replica stands at the same point.
  void start_if_due();
  /// Any thread may ask.
  [[nodiscard]] bool travelling() const { return travelling_; }
  [[nodiscard]] Awaited awaited() const;
  /// A collective, while no check travels. All take the chief's values of the weights that differ.
  void mend();

 private:
  Task take_checksums();
  Task compare(Task summed);

  Job& job_;
  Device& device_;
  std::vector<const Parameter*> parameters_;  ///< Those with weights.
  ReplicaCheck check_;
  MessageId id_;
  std::atomic<bool> travelling_ = false;
  Buffer memory_{device_.pinned_memory()};
  std::span<std::uint64_t> sums_;
  std::vector<ByteString> descriptions_;
};

}  // namespace poseidon
