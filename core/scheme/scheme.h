// What the runtime asks of a way to average a gradient.
//
// A step of one tensor goes: `stage_input` (optional), `stage`, a *roll call* in which the workers tell each other
// what they have, `exchange`, and `finish`. The tasks run on the progress thread, once the device has caught up with
// the calls before them, and only move and add bytes; whatever is heavy happens in the plain calls, on the caller's.
#pragma once

#include <poseidon/gradient.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "core/base/task.h"
#include "core/math/factors.h"
#include "core/scheme/round.h"

namespace poseidon {

/// The most of its values that a worker may send in a roll call, to all the others together.
constexpr std::size_t roll_call_bytes = 32 * kibibyte;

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

  /// Whether `exchange` may start beside the roll call, on a worker that contributes. Until that has ended, it only
  /// sends eager messages. If the round is void after all, it has been called off, and so have those.
  [[nodiscard]] virtual bool starts_ahead() const { return false; }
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
