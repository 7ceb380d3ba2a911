// What compression computes on a device's values. Codes and results lie in host memory, where they travel from.
//
// The host does each call's work at once. A GPU only notes it, and does all that it has noted at `finish`. So a caller
// reads a code or a result only after that. What a call reads in host memory may go as soon as it returns.
#pragma once

#include <span>

#include "core/base/task.h"
#include "core/code/quantiser.h"
#include "core/math/split.h"

namespace poseidon {

/// For one thread at a time. No two runs of a call overlap.
class Arithmetic {
 public:
  virtual ~Arithmetic() = default;

  /// So many values stay in a CPU's cache between two calls, or keep a GPU busy. A multiple of `coded_run_values`.
  [[nodiscard]] virtual std::size_t batch_values() const = 0;
  /// Each call gives the same memory, unless it has to grow: then it calls a GPU's driver, and no work may be noted.
  [[nodiscard]] virtual std::span<float> scratch(std::size_t count) = 0;

  virtual void zero(Bytes bytes) = 0;
  /// to = scale · from
  virtual void convert(const ConstTensor& from, const Tensor& to, double scale) = 0;
  /// There is a result for each split, if the action has any.
  virtual void apply(SplitAction action, std::span<const Split> splits, std::span<double> results) = 0;

  // As in core/code/quantiser.h.

  virtual void quantise(Fit fit, std::uint32_t salt, std::span<const RunToCode> runs) = 0;
  virtual void add_dequantised(float weight, std::span<const RunToDecode> runs) = 0;
  virtual void carry_error(ConstBytes own, std::span<const float> fresh, std::span<float> error) = 0;

  /// For the calls so far, and no later one.
  virtual Task finish() = 0;
  /// The same on the caller's thread, when no task runs any more. It throws if that takes too long.
  virtual void finish_alone(double patience_s) = 0;
};

/// A caller that waits runs the tasks, so the two cannot share their scratch.
Arithmetic& host_arithmetic(bool is_for_tasks);

inline Tensor flat_tensor(std::span<float> values) { return {values.data(), {std::ssize(values)}}; }

}  // namespace poseidon
