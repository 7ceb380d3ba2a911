// How many bytes a long link holds on their way, which the window needs beyond those that wait in a queue.
//
// That is the link's rate times its round trip, but a window that is too small hides the true rate. So the estimate is
// twice that product: while the window is the limit, it doubles in each round trip, and stops when the link is full.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>

#include "core/base/bytes.h"
#include "core/base/clock.h"

namespace poseidon {

class Flight {
 public:
  void set_rate(double bytes_per_s) { bytes_per_s_ = bytes_per_s; }
  /// As the wire knows it: without any time in queues, but slow to rise.
  void set_round_trip(double seconds) { wires_round_trip_s_ = seconds; }
  /// A round trip on the idle link. A few long ones in a row show that the link has become longer. One that was not
  /// timed to its end cannot show the opposite.
  void time_trip(double seconds, bool is_whole = true) {
    if (is_whole || seconds > std::ranges::min(trips_s_)) trips_s_.at(timed_trips_++ % trips_s_.size()) = seconds;
  }

  [[nodiscard]] std::size_t bytes() const {
    constexpr double most_bytes = 256 * mebibyte;
    return static_cast<std::size_t>(std::min(2 * bytes_per_s_ * round_trip_s(), most_bytes));
  }

  /// The link has been idle, and now has bytes that await confirmation.
  void begin(Clock::time_point now) { sample_ = {now}; }

  /// `is_full` says whether more bytes have been waiting for the window.
  void confirm(Clock::time_point now, std::size_t size_bytes, bool is_full) {
    // Confirmations come in clumps, and a shaper lets a short burst through at any rate.
    constexpr double shortest_sample_s = 0.02;
    constexpr double half_life_s = 1;
    sample_.bytes += size_bytes;
    sample_.was_full |= is_full;
    const double seconds = seconds_between(sample_.start, now);
    if (seconds < std::max(round_trip_s(), shortest_sample_s)) return;
    // A sender that has had little to send has learnt nothing against the link.
    const double kept = sample_.was_full ? std::exp2(-seconds / half_life_s) : 1;
    bytes_per_s_ = std::max(static_cast<double>(sample_.bytes) / seconds, kept * bytes_per_s_);
    begin(now);
  }

 private:
  struct Sample {
    Clock::time_point start;
    std::size_t bytes = 0;
    bool was_full = false;
  };

  [[nodiscard]] double round_trip_s() const {
    // A timed trip also has the peer's nap in it, which the rest of the window covers.
    constexpr double nap_s = 0.008;
    return std::max(wires_round_trip_s_, std::ranges::min(trips_s_) - nap_s);
  }

  double bytes_per_s_ = 0;
  double wires_round_trip_s_ = 0;
  std::array<double, 4> trips_s_{};
  std::size_t timed_trips_ = 0;
  Sample sample_;
};

}  // namespace poseidon
