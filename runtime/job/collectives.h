// The blocking calls among the workers. Each has a roll call in which the workers compare what they were asked to do,
// before any of them takes another's values. So a mismatch is an error on all, and never a hang or a wrong result.
#pragma once

#include <poseidon/tensor.h>

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/base/serialize.h"
#include "core/device/device.h"

namespace poseidon {

class Job;

class Collectives {
 public:
  explicit Collectives(Job& job) : job_(job) {}

  void allreduce(const Tensor& values, Reduction reduction);
  void broadcast(const Tensor& values, int root);
  void allgather(const ConstTensor& mine, const Tensor& all);
  void barrier() { allgather_bytes("barrier()"); }

  /// Runs a call's own checks. If they throw, this worker still answers the roll call, so that the others get an error
  /// too, and do not take its next call for this one.
  void check(const std::function<void()>& checks);
  /// Returns every worker's bytes, of whatever sizes. `call` names what is being done, and must be the same on all.
  std::vector<ByteString> allgather_bytes(const std::string& call, ConstBytes mine = {});
  /// The same for any value that can be serialized.
  template <class T>
  std::vector<T> allgather_values(const std::string& call, const T& mine) {
    std::vector<T> all;
    for (const ByteString& each : allgather_bytes(call, serialize(mine))) all.push_back(deserialize<T>(each));
    return all;
  }
  /// Copies the root's bytes to all, along the ring. The caller has seen to it that the sizes agree.
  void copy_from(int root, Device& device, std::span<const Bytes> buffers, const std::string& call);
  /// The same for a task that all workers are known to be in. GPUs use NCCL if they can.
  Task broadcast_after_roll_call(MessageId id, int root, Device& device, Bytes bytes);
  /// Returns every other worker's bytes, of whatever sizes, on the chief. Elsewhere, it returns none.
  std::vector<Buffer> gather_bytes(ConstBytes mine, const std::string& call);

  /// For a task that every worker runs at this point.
  MessageId next_id() { return {collective_channel, rounds_++}; }
  void run(Task task, const std::string& call);

 private:
  ByteString answer(const std::string& call, ConstBytes payload);
  /// Returns how the calls differ, if they do. The payloads point into the answers.
  std::optional<std::string> read_answers(const std::vector<ByteString>& answers, std::vector<ConstBytes>& payloads);

  Job& job_;
  std::uint64_t rounds_ = 0;
};

}  // namespace poseidon
