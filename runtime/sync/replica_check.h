// A program can update its replicas differently by mistake, so now and then the workers compare checksums of their
// weights. A program may also change its weights for a moment on purpose, so they are overwritten only when it asks.
#pragma once

#include <poseidon/model.h>

#include <atomic>
#include <vector>

#include "core/device/device.h"
#include "runtime/job/job.h"

namespace poseidon {

class ReplicaCheck {
 public:
  ReplicaCheck(Job& job, Device& device, const std::vector<Parameter>& parameters);

  /// Starts a check if one is due in this step, counted from 0. It falls between the step's last push and its first
  /// update, when every replica stands at the same point.
  void start_if_due(std::uint64_t step);
  /// Any thread may ask.
  [[nodiscard]] bool travelling() const { return travelling_; }
  [[nodiscard]] Awaited awaited() const;
  /// A collective, while no check travels. Those who differ take the chief's weights.
  void mend(std::uint64_t step);

 private:
  /// Takes the checksums. The task returned shares them.
  Task compare(std::uint64_t step);
  Task share_checksums(Task summed);
  Task report(Task compared);
  Task copy_chiefs_weights(Task compared);
  Task move_weights(std::size_t index, int worker);
  [[nodiscard]] std::vector<std::size_t> drifted(int worker) const;
  void warn(int worker, const std::vector<std::size_t>& drifted);

  Job& job_;
  Device& device_;
  const std::vector<Parameter>& parameters_;
  MessageId id_;
  std::atomic<bool> travelling_ = false;
  Buffer own_checksums_{device_.pinned_memory()};
  std::vector<ByteString> checksums_;
  std::uint64_t step_ = 0;
  std::uint64_t findings_ = 0;
};

}  // namespace poseidon
