// The window of a long link, against a model of that link.
#include "core/transport/flight.h"

#include <gtest/gtest.h>

#include <deque>

namespace poseidon::test {
namespace {

class LongLink {
 public:
  static constexpr std::size_t queue_bytes = 256 * kibibyte;
  static constexpr std::size_t burst_bytes = 64 * kibibyte;

  /// Sends as fast as the window allows, or else one burst at a time. Returns the share of the rate that it has got.
  double send_for(double seconds, double bytes_per_s, double round_trip_s, bool is_sparing = false) {
    flight.set_round_trip(round_trip_s);
    double bytes = 0;
    for (const double end_s = now_s_ + seconds; now_s_ < end_s; bytes += burst_bytes) {
      if (confirmations_s_.empty()) flight.begin(now());
      while (confirmations_s_.size() * burst_bytes < (is_sparing ? 1 : queue_bytes + flight.bytes())) {
        free_s_ = std::max(free_s_, now_s_) + burst_bytes / bytes_per_s;
        confirmations_s_.push_back(free_s_ + round_trip_s);
      }
      now_s_ = std::max(now_s_, confirmations_s_.front());
      confirmations_s_.pop_front();
      flight.confirm(now(), burst_bytes, !is_sparing);
    }
    return bytes / seconds / bytes_per_s;
  }

  Flight flight;

 private:
  [[nodiscard]] Clock::time_point now() const {
    return Clock::time_point(std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(now_s_)));
  }

  double now_s_ = 0;
  double free_s_ = 0;
  std::deque<double> confirmations_s_;
};

TEST(Flight, FillsALinkAndFollowsItAsItChanges) {
  LongLink link;
  for (const double round_trip_s : {0.02, 0.08, 0.002, 0.3}) {
    for (const double bytes_per_s : {125e6, 12.5e6, 250e6}) {
      SCOPED_TRACE(testing::Message() << round_trip_s << " s, " << bytes_per_s << " B/s");
      link.send_for(12, bytes_per_s, round_trip_s);
      EXPECT_GT(link.send_for(2, bytes_per_s, round_trip_s), 0.97);
      EXPECT_LT(static_cast<double>(link.flight.bytes()), 2.2 * bytes_per_s * round_trip_s);
    }
  }
}

TEST(Flight, FindsTheRateInAFewRoundTripsAndKeepsItThroughLightTraffic) {
  LongLink link;
  link.send_for(14 * 0.08, 125e6, 0.08);
  EXPECT_GT(link.send_for(0.5, 125e6, 0.08), 0.95);
  link.send_for(60, 125e6, 0.08, /*is_sparing=*/true);
  EXPECT_GT(static_cast<double>(link.flight.bytes()), 1.8 * 125e6 * 0.08);
}

TEST(Flight, FollowsARoundTripThatHasGrownButNotOneLateAnswer) {
  Flight flight;
  flight.set_rate(1e8);
  flight.set_round_trip(0.001);
  for (int trip = 0; trip < 3; ++trip) flight.time_trip(0.088);
  EXPECT_EQ(flight.bytes(), 200'000);
  flight.time_trip(0.5);
  flight.time_trip(0.002, /*is_whole=*/false);
  EXPECT_NEAR(static_cast<double>(flight.bytes()), 16e6, 1);
  flight.time_trip(0.002);
  EXPECT_EQ(flight.bytes(), 200'000);
}

}  // namespace
}  // namespace poseidon::test
