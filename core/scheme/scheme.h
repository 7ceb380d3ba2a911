// What the runtime asks of a way to average a gradient.
//
// A step of one tensor goes: `stage_input` (optional), `stage`, a *roll call* in which the workers tell each other
// what they have, `exchange`, and `finish`. The tasks run on the progress thread, once the device has caught up with
// the calls before them, and only move and add bytes; whatever is heavy happens in the plain calls, on the caller's.
#pragma once

#include <poseidon/gradient.h>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <vector>

#include "core/base/task.h"
#include "core/math/combine.h"
#include "core/math/factors.h"
#include "core/transport/message.h"

namespace poseidon {

/// The most of its values that a worker may send in a roll call, to all the others together.
constexpr std::size_t roll_call_bytes = 32 * kibibyte;

/// One exchange, as all workers see it after the roll call: the result is Σ weight · gradient / divisor.
struct Round {
  /// The scheme may use any part from this one on.
  MessageId id;
  Priority priority = 0;
  /// One a worker. 0 for a worker that has nothing, and whose buffer must not be read.
  std::vector<double> weights;
  double divisor = 1;
  /// What each worker's `Scheme::metadata` returned.
  std::vector<ConstBytes> metadata = {};
  Operation operation = Operation::sum;

  [[nodiscard]] bool anyone_contributes() const {
    return std::ranges::any_of(weights, [](double weight) { return weight != 0; });
  }
};

/// Serves one tensor for as long as its model lives. When `finish` returns, every worker holds the same bits.
class Scheme {
 public:
  virtual ~Scheme() = default;

  /// Offers an input factor ahead of the gradient. If the scheme can use it, it returns the task that sends it, which
  /// must have ended before `finish`. `id` is the one that the step's round will have.
  virtual std::optional<Task> stage_input(const ConstTensor& /*input*/, const MessageId& /*id*/,
                                          Priority /*priority*/) {
    return std::nullopt;
  }

  /// Takes this worker's part, which may be any number of factor pairs, a dense part, both, or nothing.
  virtual void stage(const Gradient& gradient) = 0;
  /// What the other workers must know of that part. Asked once, when the device has caught up.
  virtual ByteString metadata() { return {}; }

  /// Runs in every step, even if nobody contributes. The buffer is then left as it is.
  virtual Task exchange(const Round& round) = 0;

  virtual void finish(const Round& /*round*/) {}
  /// The mean of a sparse gradient, which has no buffer. It lasts from `finish` until the next `stage`.
  [[nodiscard]] virtual std::span<const ScaledFactors> rows() const { return {}; }

  /// The values' bytes that this worker has sent in all finished steps.
  [[nodiscard]] virtual std::uint64_t bytes_sent() const { return bytes_sent_; }

 protected:
  std::uint64_t bytes_sent_ = 0;
};

}  // namespace poseidon
