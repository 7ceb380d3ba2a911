#include "runtime/progress/liveness.h"

#include <gtest/gtest.h>

#include "tests/unit/simulated_network.h"

namespace poseidon {
namespace {

/// Rank 1 is frozen from the start, and rank 0 waits for it. Time is made up.
class Silence : public testing::Test {
 public:
  Silence() {
    chief.set_timeout(10);
    other.set_timeout(10);
  }

  void pass(int seconds, std::initializer_list<Liveness*> awake) {
    for (int second = 0; second < seconds; ++second) {
      now += std::chrono::seconds(1);
      for (Liveness* rank : awake) rank->tick(now);
      for (int poll = 0; poll < 200; ++poll) {
        for (Liveness* rank : awake) network[rank == &chief ? 0 : 2].poll();
      }
    }
  }

  test::SimulatedNetwork network{3, 1};
  double pause_s = 0;
  Liveness chief{network[0], [this] { return pause_s; }, [] { return "rank 0 was waiting"; }};
  Liveness other{network[2], [this] { return pause_s; }, [] { return ""; }};
  Clock::time_point now = Clock::now();
};

TEST_F(Silence, TheReportSaysWhatTheChiefAwaitedEvenIfItsNoticeIsLate) {
  pass(6, {&chief, &other});
  pass(8, {&other});
  EXPECT_TRUE(other.is_reporter());
  EXPECT_EQ(other.cause(),
            "rank 1 has been silent for 10 s ('timeout'): it has died, is stopped, or is cut off from rank 2; rank 0 "
            "was waiting");
}

TEST_F(Silence, TcpsNextTryIsAwaitedButNotTheOneAfterIt) {
  pause_s = 3;
  pass(10, {&chief, &other});
  pause_s = 6;
  pass(3, {&chief, &other});
  EXPECT_EQ(chief.phase(), Liveness::Phase::running);
  pass(1, {&chief, &other});
  EXPECT_NE(chief.phase(), Liveness::Phase::running);
}

TEST_F(Silence, TimeForWhichARankStoodStillIsNotItsPeersSilence) {
  pass(3, {&chief, &other});
  now += std::chrono::hours(1);
  pass(5, {&chief, &other});
  EXPECT_EQ(chief.phase(), Liveness::Phase::running);
  pass(1, {&chief, &other});
  EXPECT_NE(chief.phase(), Liveness::Phase::running);
}

TEST_F(Silence, ARankThatHearsNoOtherHostBlamesItself) {
  chief.set_ranks({"the chief", "b", "c"}, {0, 1, 2});
  pass(14, {&chief});
  EXPECT_EQ(chief.cause(),
            "the chief has heard from no other host for 10 s ('timeout'): it is cut off; rank 0 was waiting");
}

TEST(Heartbeats, KeepRanksThatSendNothingElseAlive) {
  test::SimulatedNetwork network(2, 1);
  Liveness chief(
      network[0], [] { return 0.0; }, [] { return ""; });
  Liveness other(
      network[1], [] { return 0.0; }, [] { return ""; });
  chief.set_timeout(10);
  const Clock::time_point start = Clock::now();
  for (int second = 1; second <= 100; ++second) {
    for (Liveness* rank : {&chief, &other}) rank->tick(start + std::chrono::seconds(second));
    network.run_until([] { return false; }, 100);
  }
  EXPECT_EQ(chief.phase(), Liveness::Phase::running);
}

}  // namespace
}  // namespace poseidon
