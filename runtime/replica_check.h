// Hosts with different CPUs can round a GEMM differently, and a program can update its replicas differently by mistake.
// So now and then the workers compare checksums of their weights, and those who differ take the chief's.
#pragma once

#include <poseidon/model.h>

#include <atomic>
#include <vector>

#include "runtime/job.h"

namespace poseidon {

/// Both calls fall between a step's last push and its first update, when every replica stands at the same point.
class ReplicaCheck {
 public:
  ReplicaCheck(Job& job, const std::vector<Parameter>& parameters);

  /// Starts a check if one is due in this step, counted from 0.
  void start(std::uint64_t step);
  /// Waits for a check that has started, and mends this replica.
  void finish();
  [[nodiscard]] bool pending() const { return pending_; }

 private:
  Task compare(Note mine);
  Task fetch();
  [[nodiscard]] std::vector<std::size_t> drifted(int worker) const;
  void warn(int worker, const std::vector<std::size_t>& drifted);

  Job& job_;
  const std::vector<Parameter>& parameters_;
  MessageId id_;
  bool pending_ = false;
  std::atomic<bool> compared_ = false;
  std::vector<Note> checksums_;
  std::uint64_t mends_ = 0;
};

}  // namespace poseidon
