// The blocking calls among the workers. Each opens with a roll call in which the workers compare what they were asked
// to do, so a mismatch is an error on all of them, and never a hang or a wrong result.
#pragma once

#include <poseidon/tensor.h>

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "core/device/device.h"
#include "runtime/job/job.h"

namespace poseidon {

class Collectives {
 public:
  explicit Collectives(Job& job) : job_(job) {}

  void allreduce(const Tensor& values, Reduction reduction);
  void broadcast(const Tensor& values, int root);
  void allgather(const ConstTensor& mine, const Tensor& all);
  void barrier();

  /// Runs a call's own checks. If they throw, this worker still answers the roll call, so that the others get an error
  /// too, and do not take its next call for this one.
  void check(const std::function<void()>& checks);
  /// Returns every worker's bytes, of whatever sizes. `call` names what is being done, and must be the same on all.
  std::vector<ByteString> allgather_bytes(const std::string& call, ConstBytes mine);
  /// Copies the root's bytes to all, along the ring. The caller has seen to it that the sizes agree.
  void copy_from(int root, Device& device, std::span<const Bytes> buffers, const std::string& call);
  /// Returns every other worker's bytes, of whatever sizes, on the chief. Elsewhere, it returns none.
  std::vector<Buffer> gather_bytes(ConstBytes mine, const std::string& call);
  /// Sends to the next worker of the ring while receiving from the one before. The sizes must agree.
  void shift(ConstBytes out, Bytes in, const std::string& call);

  /// For a task that every worker runs at this point.
  MessageId next_id() { return {collective_channel, rounds_++}; }
  void run(Task task, const std::string& call);

 private:
  Job& job_;
  std::uint64_t rounds_ = 0;
};

}  // namespace poseidon
