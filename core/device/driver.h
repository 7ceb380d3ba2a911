// All that Poseidon asks of CUDA, cuBLAS and NCCL. core/cuda implements it, in a module that is loaded when a GPU is
// first used. So nothing else needs those libraries, and a framework has loaded its own copies of them by then.
#pragma once

#include <poseidon/gpu.h>

#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "core/base/bytes.h"
#include "core/code/quantiser.h"
#include "core/device/driver_error.h"
#include "core/math/factors.h"
#include "core/math/split.h"

struct CUevent_st;  // NOLINT(readability-identifier-naming)

namespace poseidon {

/// Poseidon's own streams. None of them waits for another.
enum class Queue : std::uint8_t { work, traffic, download, upload };
constexpr std::size_t queue_count = 4;

/// An NCCL communicator, for one thread at a time. No call blocks, and each works in place on `Queue::traffic`.
/// After each, and at the start, `is_ready` must return true before anything else is put on that queue.
class Nccl {
 public:
  /// Aborts whatever is under way. This alone can block, and must come before the end of the driver.
  virtual ~Nccl() = default;

  /// Throws if NCCL has met an error, at any time.
  virtual bool is_ready() = 0;

  /// The sums take float32 and float64.
  virtual void allreduce(const Tensor& values) = 0;
  /// Here and in `allgather`, the values are cut into equal shares, one a worker.
  virtual void reduce_scatter(const Tensor& values) = 0;
  virtual void allgather(Bytes values) = 0;
  /// Worker k's `parts[k]` goes to all the others. Parts may differ in size, and be empty.
  virtual void broadcast_each(std::span<const Bytes> parts) = 0;
};

/// One GPU. Any thread may call, and has that GPU as its current device afterwards. Calls only queue their work, on
/// `Queue::work` unless they take another.
class Driver {
 public:
  using Event = CUevent_st*;

  virtual ~Driver() = default;

  virtual void make_current() = 0;
  /// NCCL tells a host's GPUs apart by this.
  [[nodiscard]] virtual std::string bus_id() = 0;
  /// cuBLAS gives the same bits on GPUs of one architecture and number of multiprocessors, in one version.
  [[nodiscard]] virtual std::string kind() = 0;
  /// Whether the address is in this GPU's memory.
  [[nodiscard]] virtual bool holds(const void* address) = 0;
  /// For a thread of Poseidon's own, whose calls must not spoil a CUDA graph that the program is capturing.
  virtual void adopt_thread() = 0;

  /// Other queues may use the memory once `queue` has come this far.
  [[nodiscard]] virtual std::byte* allocate(std::size_t size_bytes, Queue queue) = 0;
  /// Once `queue` has come this far. The other queues must have finished with it.
  virtual void release(std::byte* memory, Queue queue) noexcept = 0;
  /// Host memory that the GPU can read and write. It lasts as long as the driver. This call may wait for the GPU.
  [[nodiscard]] virtual std::byte* allocate_pinned(std::size_t size_bytes) = 0;

  /// Later work waits for what the caller's stream holds now.
  virtual void follow(Stream caller) = 0;
  /// The caller's stream waits for the work so far.
  virtual void lead(Stream caller) = 0;
  [[nodiscard]] virtual Event record_event(Queue queue) = 0;
  /// Whether the queue has come to the event, which is spent then. Throws if any work has gone wrong.
  [[nodiscard]] virtual bool has_passed(Event event) = 0;

  /// Either side may be pinned memory.
  virtual void copy(ConstBytes from, Bytes to, Queue queue) = 0;
  /// Within the GPU, and in far less time than a call for each.
  virtual void copy_each(std::span<const Copy> copies, Queue queue) = 0;
  virtual void zero(Bytes bytes, Queue queue) = 0;
  /// to = from · multiplier / divisor, between any floating-point types, or in place. Indices are only copied,
  /// from int32 or int64 to int64.
  virtual void scale(const ConstTensor& from, const Tensor& to, double multiplier, double divisor, Queue queue) = 0;
  /// Sets the pinned word to 1 if the bytes differ, and else leaves it.
  virtual void compare(ConstBytes a, ConstBytes b, std::uint64_t* differs) = 0;
  /// Writes one pinned word for each run of bytes.
  virtual void checksum(std::span<const ConstBytes> runs, std::uint64_t* checksums) = 0;
  /// As in core/math/factors.h. An index that is not in the table makes a later `has_passed` throw.
  virtual void rebuild(FactorKind kind, std::span<const ScaledFactors> pairs, const Tensor& gradient, bool add,
                       bool allow_tf32) = 0;

  // As in core/device/arithmetic.h, but the codes and the results are on the GPU too.

  virtual void apply(SplitAction action, std::span<const Split> splits, double* results, Queue queue) = 0;
  virtual void quantise(Fit fit, std::uint32_t salt, std::span<const RunToCode> runs, Queue queue) = 0;
  virtual void add_dequantised(float weight, std::span<const RunToDecode> runs, Queue queue) = 0;
  virtual void carry_error(ConstBytes own, std::span<const float> fresh, std::span<float> error, Queue queue) = 0;

  /// One worker makes an id, and all connect with it.
  [[nodiscard]] virtual ByteString new_nccl_id() = 0;
  [[nodiscard]] virtual std::unique_ptr<Nccl> connect(ConstBytes id, int worker, int workers) = 0;
};

/// Has a framework give back the GPU's memory that it keeps and does not use. Any thread may call it.
using EmptyCache = void (*)() noexcept;

/// What the module exports, under the name `poseidon_cuda`.
struct CudaModule {
  const char* version;
  /// At least 1. Throws if there is no driver or no GPU.
  int (*count_gpus)();
  std::unique_ptr<Driver> (*open)(int index);
  /// An allocation that fails is then tried once more.
  void (*when_out_of_memory)(EmptyCache empty_cache);
};

/// Loads the module. Throws if this build has none, or its libraries are missing.
const CudaModule& cuda_module();

}  // namespace poseidon
