// Notes a GPU's arithmetic, and has its thread queue a whole batch at once, between one upload and one download.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "core/device/arithmetic.h"
#include "core/gpu/memory.h"
#include "core/gpu/thread.h"

namespace poseidon {

class GpuArithmetic final : public Arithmetic {
 public:
  GpuArithmetic(Driver& driver, GpuThread& thread, Memory& pinned_memory, Queue queue)
      : driver_(driver), thread_(thread), pinned_memory_(pinned_memory), queue_(queue) {}

  [[nodiscard]] std::size_t batch_values() const override { return 64 * coded_run_values; }
  std::span<float> scratch(std::size_t count) override;

  void zero(Bytes bytes) override;
  void convert(const ConstTensor& from, const Tensor& to, double scale) override;
  void apply(SplitAction action, std::span<const Split> splits, std::span<double> results) override;
  void quantise(Fit fit, std::uint32_t salt, std::span<const RunToCode> runs) override;
  void add_dequantised(float weight, std::span<const RunToDecode> runs) override;
  void carry_error(ConstBytes own, std::span<const float> fresh, std::span<float> error) override;
  Task finish() override { return run(std::exchange(batch_, std::make_shared<Batch>())); }
  void finish_alone(double patience_s) override;

 private:
  /// Where a batch's host bytes are on the GPU, while it runs.
  struct Staging {
    Bytes inputs;
    Bytes outputs;
  };

  struct Batch {
    std::vector<std::function<void(const Staging&)>> calls;
    ByteString inputs;
    std::vector<std::pair<std::size_t, Bytes>> outputs;  ///< Each with its offset in the staging.
    std::size_t output_bytes = 0;
    Buffer pinned;

    void deliver() const;
  };

  /// These two return an offset in the staging.
  std::size_t add_input(ConstBytes bytes);
  std::size_t add_output(Bytes bytes);
  void queue_all(Batch& batch);
  Task run(std::shared_ptr<Batch> batch);

  Driver& driver_;
  GpuThread& thread_;
  Memory& pinned_memory_;
  Queue queue_;
  GpuMemory memory_{driver_, queue_, queue_};
  Buffer scratch_{memory_};
  std::shared_ptr<Batch> batch_ = std::make_shared<Batch>();
};

}  // namespace poseidon
