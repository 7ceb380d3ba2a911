// A worker's GPU, and all that Poseidon keeps on it. It must outlive every buffer of its memory.
#pragma once

#include <memory>
#include <optional>

#include "core/device/device.h"
#include "core/gpu/gpu_arithmetic.h"
#include "core/gpu/memory.h"
#include "core/gpu/nccl_group.h"
#include "core/gpu/thread.h"

namespace poseidon {

class GpuDevice final : public Device {
 public:
  /// The last two are `GpuThread`'s.
  GpuDevice(int index, std::function<void()> wake, double patience_s);
  ~GpuDevice() override { thread_.stop(); }

  [[nodiscard]] int index() const { return index_; }
  Driver& driver() { return *driver_; }
  GpuThread& thread() { return thread_; }
  /// From now on the workers' traffic goes over NCCL. For the transport's thread.
  NcclGroup& add_nccl_group(const Communicator& workers) { return nccl_group_.emplace(workers, *driver_, thread_); }

  [[nodiscard]] bool is_gpu() const override { return true; }
  std::string kind() override { return driver_->kind(); }
  NcclGroup* nccl_group() override { return nccl_group_ ? &*nccl_group_ : nullptr; }
  Memory& memory() override { return work_memory_; }
  Memory& pinned_memory() override { return pinned_memory_; }
  Arithmetic& arithmetic() override { return arithmetic_; }
  Arithmetic& task_arithmetic() override { return task_arithmetic_; }
  void check_holds(const ConstTensor& tensor, std::string_view what) override;

  void follow(Stream caller) override { driver_->follow(caller); }
  void lead(Stream caller) override { driver_->lead(caller); }

  void copy(ConstBytes from, Bytes to) override { driver_->copy(from, to, Queue::work); }
  void copy_each(std::span<const Copy> copies) override { driver_->copy_each(copies, Queue::work); }
  void zero(Bytes bytes) override { driver_->zero(bytes, Queue::work); }
  void convert(const ConstTensor& from, const Tensor& to, double scale) override {
    driver_->scale(from, to, scale, 1, Queue::work);
  }
  void compare(ConstBytes a, ConstBytes b, std::uint64_t* differs) override {
    *differs = 0;
    driver_->compare(a, b, differs);
  }
  void checksum(std::span<const ConstBytes> runs, std::uint64_t* checksums) override {
    driver_->checksum(runs, checksums);
  }
  void rebuild(FactorKind kind, std::span<const ScaledFactors> pairs, const Tensor& gradient, bool add,
               bool allow_tf32) override {
    driver_->rebuild(kind, pairs, gradient, add, allow_tf32);
  }

  Task caught_up() override { return thread_.pass(driver_->record_event(Queue::work)); }
  Task rebuild_aside(Executor& executor, FactorKind kind, std::vector<ScaledFactors> pairs, Tensor gradient,
                     bool allow_tf32) override;
  Task copy_each_aside(std::vector<Copy> copies) override;
  Task reserve(Buffer& buffer, std::size_t size_bytes) override;
  Task on_host(Bytes bytes, Access access, std::function<Task(Bytes)> use) override;

 private:
  int index_;
  std::unique_ptr<Driver> driver_;
  GpuMemory work_memory_{*driver_, Queue::work, Queue::work};
  /// For the tasks, which must not wait until the work queue has seen the end of backward.
  GpuMemory task_memory_{*driver_, Queue::upload, Queue::work};
  PinnedMemory pinned_memory_{*driver_};
  GpuThread thread_;
  GpuArithmetic arithmetic_{*driver_, thread_, pinned_memory_, Queue::work};
  GpuArithmetic task_arithmetic_{*driver_, thread_, pinned_memory_, Queue::upload};
  std::optional<NcclGroup> nccl_group_;
};

}  // namespace poseidon
