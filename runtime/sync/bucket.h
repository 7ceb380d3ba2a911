// The unit of exchange: one large parameter, or several small ones that are copied side by side.
#pragma once

#include <poseidon/model.h>

#include <atomic>
#include <memory>
#include <vector>

#include "core/device/device.h"
#include "core/scheme/scheme.h"
#include "runtime/job/job.h"
#include "runtime/plan/plan.h"

namespace poseidon {

/// Its calls come from one caller at a time. Between the last `push` of a step and `arrived`, its task owns it.
class Bucket : public std::enable_shared_from_this<Bucket> {
 public:
  /// The error is for a lossy code.
  Bucket(Job& job, Device& device, const Choice& choice, Priority priority,
         const std::vector<const Parameter*>& parameters, CarriedError error);

  /// For one that takes over in mid-training.
  void start_at(std::uint64_t finished_steps) { finished_steps_ = finished_steps; }

  void push_input(const ConstTensor& input);
  /// The push that completes the bucket starts its exchange.
  void push(std::size_t member, const Gradient& gradient, std::int64_t samples);

  /// Whether an exchange has started and is not finished.
  [[nodiscard]] bool travelling() const { return travelling_; }
  [[nodiscard]] Clock::time_point started() const { return started_; }
  /// Whether its traffic is over, so that `finish` may be called. Any thread may ask.
  [[nodiscard]] bool arrived() const { return arrived_.load(std::memory_order_acquire); }
  void finish();

  [[nodiscard]] bool sends_factors() const { return type_.sends_factors; }
  [[nodiscard]] Channel channel() const { return channel_; }
  [[nodiscard]] std::uint64_t finished_steps() const { return finished_steps_; }
  /// Whether any worker had a gradient for the member in the last finished step.
  [[nodiscard]] bool has_gradient(std::size_t member) const { return members_[member].anyone_has; }
  /// The mean of a sparse gradient in that step.
  [[nodiscard]] std::span<const ScaledFactors> rows() const { return scheme_->rows(); }
  /// Whether any worker had been asked to stop by then.
  [[nodiscard]] bool stops() const { return stops_; }
  /// In a shared bucket, the member's part by size.
  [[nodiscard]] std::uint64_t bytes_sent(std::size_t member) const;

 private:
  struct Member {
    FactorKind factors = FactorKind::none;
    Bytes slot;    ///< In `fused_`.
    Bytes buffer;  ///< The caller's.
    bool i_have = false;
    bool anyone_has = false;
  };

  /// The bucket's part of the round's ids is 0, and the scheme has the rest.
  [[nodiscard]] MessageId id(std::uint64_t part) const { return {channel_, finished_steps_, part}; }
  [[nodiscard]] bool is_fused() const { return members_.size() > 1; }
  void start(const Gradient& gradient, std::int64_t samples);
  void read_roll_call();
  void count_traffic();
  void record_span(Span::Kind kind, Clock::time_point begin);
  // The tasks keep the bucket alive, since an input that was sent ahead may outlast its model.
  static Task send_input(std::shared_ptr<Bucket> self, Task staged, Task task);
  static Task exchange(std::shared_ptr<Bucket> self, Task staged, ByteString mine, bool contributes);

  Job& job_;
  Device& device_;
  const SchemeType& type_;
  Channel channel_;
  Priority priority_;
  DType dtype_;
  std::size_t size_bytes_ = 0;  ///< Of all the members' weights.
  std::vector<Member> members_;
  Buffer fused_{device_.memory()};
  CarriedError error_;
  std::unique_ptr<Scheme> scheme_;

  std::size_t pushed_ = 0;
  bool travelling_ = false;
  Clock::time_point started_;
  std::chrono::nanoseconds waited_at_start_{};
  bool stops_ = false;
  std::atomic<bool> arrived_ = false;
  std::atomic<std::uint64_t> finished_steps_ = 0;
  std::uint64_t bytes_sent_ = 0;
  Latch input_sent_;
  std::vector<ByteString> roll_call_;
  Round round_;
};

}  // namespace poseidon
