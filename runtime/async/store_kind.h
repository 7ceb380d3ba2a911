// The two kinds of `Store`. Both take what an optimizer has done, and hand back new weights.
#pragma once

#include <poseidon/model.h>

#include <span>

#include "runtime/job/job.h"

namespace poseidon {

/// As `Store`, which has checked the calls and their order.
class StoreKind {
 public:
  StoreKind() = default;
  StoreKind(const StoreKind&) = delete;
  StoreKind& operator=(const StoreKind&) = delete;
  virtual ~StoreKind() = default;

  /// These two surround a step's pushes.
  virtual void begin_step() {}
  virtual void end_step() = 0;
  virtual void push(std::size_t index, const ConstTensor& weights) = 0;
  virtual void pull(std::size_t index, const Tensor& weights) = 0;
  virtual void peek(std::size_t index, const Tensor& weights) { pull(index, weights); }
  virtual std::optional<std::int64_t> claim_step(std::int64_t last) = 0;
  virtual std::int64_t finish() = 0;
  virtual std::uint64_t bytes_sent(std::size_t index) = 0;
};

// Collectives, which copy the chief's weights to all workers.
std::unique_ptr<StoreKind> make_server_store(std::shared_ptr<Job> job, const std::vector<Parameter>& parameters,
                                             std::span<const Layer> layers, std::int64_t first_step);
std::unique_ptr<StoreKind> make_coded_store(std::shared_ptr<Job> job, const std::vector<Parameter>& parameters,
                                            std::int64_t first_step);

}  // namespace poseidon
