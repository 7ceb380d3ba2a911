// Where a model's tensors lie: in host memory, or on a GPU. The schemes are written against this.
//
// The plain calls are for the caller's thread. The host does their work at once, and a GPU queues it, in order.
// The tasks are for the progress thread, which never calls a GPU's driver: that may block, and heartbeats must go on.
#pragma once

#include <poseidon/gpu.h>

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/base/buffer.h"
#include "core/base/task.h"
#include "core/device/arithmetic.h"
#include "core/math/factors.h"
#include "core/transport/communicator.h"

namespace poseidon {

class NcclGroup;

enum class Access : std::uint8_t { read, write, update };

class Device {
 public:
  virtual ~Device() = default;

  [[nodiscard]] virtual bool is_gpu() const = 0;
  /// Names all that decides how `rebuild` rounds a linear layer's products, as far as that is known.
  [[nodiscard]] virtual std::string kind() = 0;
  /// NCCL among the workers, or null if their traffic goes through the host.
  [[nodiscard]] virtual NcclGroup* nccl_group() = 0;
  [[nodiscard]] virtual Memory& memory() = 0;
  /// Host memory that the device can write.
  [[nodiscard]] virtual Memory& pinned_memory() = 0;
  /// The first is for the caller's thread, and its work comes after that of the plain calls. The second is for the
  /// tasks.
  [[nodiscard]] virtual Arithmetic& arithmetic() = 0;
  [[nodiscard]] virtual Arithmetic& task_arithmetic() = 0;
  /// Throws, with `what` as the tensor's name, if it is known to lie elsewhere.
  virtual void check_holds(const ConstTensor& tensor, std::string_view what) = 0;

  /// Later work waits for what the caller's stream holds now.
  virtual void follow(Stream caller) = 0;
  /// The caller's stream waits for the work so far.
  virtual void lead(Stream caller) = 0;

  virtual void copy(ConstBytes from, Bytes to) = 0;
  virtual void copy_each(std::span<const Copy> copies) = 0;
  virtual void zero(Bytes bytes) = 0;
  /// to = scale · from, between floating-point types. Or copies int32 or int64 indices to int64, and ignores `scale`.
  virtual void convert(const ConstTensor& from, const Tensor& to, double scale) = 0;
  /// Sets the word, which is pinned, to whether the bytes differ.
  virtual void compare(ConstBytes a, ConstBytes b, std::uint64_t* differs) = 0;
  /// Writes one pinned word for each run. Devices of different kinds give different checksums.
  virtual void checksum(std::span<const ConstBytes> runs, std::uint64_t* checksums) = 0;
  /// As in core/math/factors.h.
  virtual void rebuild(FactorKind kind, std::span<const ScaledFactors> pairs, const Tensor& gradient, bool add,
                       bool allow_tf32) = 0;

  /// A plain call, whose task ends when the device has done the work so far. Only then may a task touch what that work
  /// reads or writes. What a task has written is there when the task ends.
  virtual Task caught_up() = 0;

  /// Overwrites the gradient as `rebuild` does, while the other tasks go on.
  virtual Task rebuild_aside(Executor& executor, FactorKind kind, std::vector<ScaledFactors> pairs, Tensor gradient,
                             bool allow_tf32) = 0;
  virtual Task copy_each_aside(std::vector<Copy> copies) = 0;
  /// Resizes a buffer of the device's memory.
  virtual Task reserve(Buffer& buffer, std::size_t size_bytes) = 0;
  /// Lends the bytes to `use` in host memory. With `Access::write`, they hold nothing at its start.
  virtual Task on_host(Bytes bytes, Access access, std::function<Task(Bytes)> use) = 0;
};

Device& host_device();

/// Folds a worker's own factors into its dense part, for the schemes that send no factors.
void make_dense(Device& device, FactorKind kind, const Gradient& gradient);

/// `Device::on_host` for any amount. A GPU's buffers are cut into pieces, of which a few are on the host at a time, so
/// that copies and traffic overlap. `use` gets each with a number for `MessageId::plus`, the same on every worker.
Task in_pieces(Executor& executor, Device& device, std::vector<Bytes> buffers, Access access,
               std::function<Task(std::uint64_t parts, Bytes piece)> use);

/// Where the piece with that number starts, if there is one buffer.
std::size_t piece_offset_bytes(std::uint64_t parts);

/// The device's, unless a slow link joins the workers' sites. NCCL would not know of that.
inline NcclGroup* nccl_group_among(const Communicator& workers, Device& device) {
  return workers.spans_sites() ? nullptr : device.nccl_group();
}

/// The owner's bytes, on the device, go to the same place on each other worker. They leave for each other site once.
Task share_through_host(const Communicator& workers, Device& device, int owner, MessageId id, Priority priority,
                        Bytes bytes);

/// The same for worker k's `parts[k]`. The parts may differ in size.
Task allgather_through_host(const Communicator& workers, Device& device, MessageId id, Priority priority,
                            std::vector<Bytes> parts);

}  // namespace poseidon
