// Work beside the wire that tasks wait for, such as a GPU's. The transport's thread polls for it, and no call blocks.
#pragma once

#include <string_view>

namespace poseidon {

class CompletionQueue {
 public:
  virtual ~CompletionQueue() = default;

  /// Counts down the latches of what has finished, and returns whether there were any. Throws if it has had a fault.
  virtual bool poll() = 0;
  /// What tasks are waiting for, as in "NCCL", or nothing.
  [[nodiscard]] virtual std::string_view awaited() const = 0;

  /// Gives up everything for good. It is not polled again.
  virtual void cancel() = 0;
  /// After `cancel`: whether it has stopped using the tasks' memory.
  [[nodiscard]] virtual bool has_stopped() const = 0;
};

}  // namespace poseidon
