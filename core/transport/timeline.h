// What a rank has done when, for the setting `trace`. While that is unset, a call here costs one load.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "core/base/clock.h"
#include "core/transport/message.h"

namespace poseidon {

/// Stands for a parameter's name, and is the same on every worker.
using LayerId = std::int32_t;
constexpr LayerId no_layer = -1;

struct Span {
  /// Those up to `rebuild` hold up the program, which computes between them.
  enum class Kind : std::uint8_t { push_input, push, allgather, wait, rebuild, roll_call, queued, traffic, nccl };

  Kind kind = Kind::push;
  Channel channel = 0;
  std::uint64_t step = 0;  ///< From 1. 0 if it belongs to none.
  Clock::time_point begin;
  Clock::time_point end = Clock::now();
  LayerId layer = no_layer;
  int peer = -1;                 ///< Of a wait: the rank that came last.
  std::uint64_t sent_bytes = 0;  ///< Of an allgather: to each other worker.
  bool has_product = false;      ///< Of a push: the program has multiplied out the layer's factors itself.

  [[nodiscard]] bool holds_program() const { return kind <= Kind::rebuild; }
};

class Timeline {
 public:
  /// It ends by itself when it has that many spans.
  void start(std::size_t most_spans);
  [[nodiscard]] bool is_on() const { return is_on_.load(std::memory_order_relaxed); }

  /// For the beginning of a span. While the timeline is off, the clock is not read.
  [[nodiscard]] Clock::time_point now() const { return is_on() ? Clock::now() : Clock::time_point(); }

  /// Any thread may call these.
  void add(const Span& span);
  std::vector<Span> end();

  // For the transport. A channel's *busy period* lasts for as long as it has a message: it is queued until a byte has
  // moved.
  void open_message(const MessageId& id);
  void move_fragment(const MessageId& id, std::size_t sent_bytes);
  void close_message(const MessageId& id);

 private:
  struct BusyPeriod {
    std::uint64_t round = 0;
    Clock::time_point opened = Clock::now();
    std::optional<Clock::time_point> moved = {};
    std::size_t messages = 0;
    std::uint64_t sent_bytes = 0;
  };

  std::atomic<bool> is_on_ = false;
  std::map<Channel, BusyPeriod> busy_periods_;
  std::mutex mutex_;  ///< Guards this group.
  std::size_t most_spans_ = 0;
  std::vector<Span> spans_;
};

}  // namespace poseidon
