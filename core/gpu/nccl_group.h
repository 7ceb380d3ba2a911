// The workers' traffic over NCCL.
//
// NCCL needs its calls in one order on every worker, but workers push in any order, and the earliest layer should have
// the link first. So an exchange is cut into *slices*, and the chief gives each its *turn*: it tells the others, down
// the tree, which goes next, whenever fewer than a window's bytes are under way. An exchange comes here only after a
// roll call, so every worker can take any turn without its program's help, and no kernel waits on the GPU for a peer's
// backward.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <set>
#include <vector>

#include "core/gpu/memory.h"
#include "core/gpu/thread.h"
#include "core/scheme/scheme.h"
#include "core/transport/communicator.h"

namespace poseidon {

/// For the transport's thread. Every worker starts each task, and makes its group before the chief starts any.
class NcclGroup {
 public:
  NcclGroup(const Communicator& workers, Driver& driver, GpuThread& thread);

  /// With the id that the chief's driver has made.
  Task connect(ByteString id);
  /// Sizes the window and the slices, while nothing travels. Until then, slices are as large as they can be.
  void fit_link(double bytes_per_s, std::size_t call_bytes);

  /// The round's weighted mean of floating-point values, in place. Adds what it sends to `bytes_sent`.
  Task allreduce(const Round& round, Tensor values, std::uint64_t& bytes_sent);
  /// Worker k's `parts[k]` goes to all the others, and crosses each host's link once.
  Task broadcast_each(MessageId id, Priority priority, std::vector<Bytes> parts);

 private:
  struct Slice {
    std::size_t size_bytes = 0;
    std::function<void()> launch;
    Latch* done = nullptr;
  };

  Task take_turn(MessageId id, Priority priority, Slice slice);
  void advance();

  // On the GPU's thread.
  void weigh(const Tensor& values, const Tensor& weighted, double weight);
  void average(const Tensor& values, double weight, double divisor);
  void average_halves(const Tensor& values, double weight, double divisor);

  const Communicator& workers_;
  Driver& driver_;
  GpuThread& thread_;
  std::size_t slice_bytes_;
  double link_bytes_per_s_ = 0;

  std::map<MessageId, Slice> slices_;  ///< Those that have not been launched.
  std::deque<MessageId> turns_;
  std::set<std::pair<Priority, MessageId>> without_turn_;  ///< On the chief.
  std::size_t launched_bytes_ = 0;

  GpuMemory scratch_memory_{driver_, Queue::traffic, Queue::work};
  Buffer scratch_{scratch_memory_};
};

}  // namespace poseidon
