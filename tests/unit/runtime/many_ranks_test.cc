// The tree of roll calls and heartbeats, on a simulated network. Time is made up.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "runtime/progress/liveness.h"
#include "tests/unit/simulated_workers.h"

namespace poseidon::test {
namespace {

using testing::StartsWith;

std::vector<int> hosts_of(int size, int per_host) {
  std::vector<int> hosts = one_each(size);
  for (int& host : hosts) host /= per_host;
  return hosts;
}

class WatchedWorkers : public SimulatedWorkers {
 public:
  explicit WatchedWorkers(const std::vector<int>& hosts) : SimulatedWorkers(hosts, {}, 1) {
    std::vector<std::string> names;
    for (std::size_t rank = 0; rank < hosts.size(); ++rank) names.push_back("w" + std::to_string(rank));
    for (const Communicator& each : communicators) {
      Liveness& own = liveness.emplace_back(
          each.transport(), [] { return 0.0; }, [] { return ""; });
      own.set_ranks(names, hosts);
      own.set_timeout(3);
    }
    now_ = Clock::now();
  }

  /// Returns the first rank that has a fault now, if any. Its notice has not left yet.
  std::optional<int> pass_second() {
    now_ += std::chrono::seconds(1);
    for (int rank = 0; rank < std::ssize(liveness); ++rank) {
      if (network.frozen.contains(rank)) continue;
      liveness[rank].tick(now_);
      if (liveness[rank].phase() != Liveness::Phase::running) return rank;
    }
    for (int trip = 0; trip < 2; ++trip) network.take_trip();
    return std::nullopt;
  }

  std::string await_first_cause() {
    for (int second = 0; second < 10; ++second) {
      const std::optional<int> rank = pass_second();
      if (!rank) continue;
      liveness[*rank].tick(Clock::now() + std::chrono::hours(1));
      return liveness[*rank].cause();
    }
    return "no fault";
  }

  std::deque<Liveness> liveness;

 private:
  Clock::time_point now_;
};

TEST(Tree, ReachesEveryMemberThroughItsLeadersWithFewChildrenEach) {
  for (unsigned seed = 0; seed < 30; ++seed) {
    std::mt19937 generator(seed);
    const int size = most_members_without_tree + 1 + static_cast<int>(generator() % 50);
    std::vector<int> hosts;
    std::vector<int> sites;
    for (int member = 0; member < size; ++member) hosts.push_back(static_cast<int>(generator() % (1 + seed)));
    for (const int host : hosts) sites.push_back(host % static_cast<int>(1 + seed % 3));
    std::vector<int> reached = branch_of(0, hosts, sites).upper;
    reached.push_back(0);
    EXPECT_EQ(reached.size(), group_by(sites).size());
    for (std::size_t next = 0; next < reached.size(); ++next) {
      const int parent = reached[next];
      const std::vector<int> children = branch_of(parent, hosts, sites).children;
      EXPECT_LE(children.size(), most_children);
      for (const int child : children) {
        EXPECT_THAT(branch_of(child, hosts, sites).upper, testing::ElementsAre(parent));
        EXPECT_EQ(sites[child], sites[parent]);
        EXPECT_EQ(hosts[child] != hosts[parent], std::ranges::find(hosts, hosts[child]) == hosts.begin() + child);
        reached.push_back(child);
      }
    }
    EXPECT_THAT(reached, testing::UnorderedElementsAreArray(one_each(size)));
  }
}

TEST(ManyRanks, AThousandGetTheExactMeanWithFewMessagesAndASilentLeaderIsNamed) {
  constexpr int size = 1024;
  WatchedWorkers workers(hosts_of(size, 8));
  // A step of five buckets, with the roll call at its end and a heartbeat. The divisor is 1,025.
  std::deque<std::vector<Values>> buckets;
  for (const std::int64_t count : {1, 100, 700, 1500, 3000}) {
    std::vector<Values>& values = buckets.emplace_back();
    for (int rank = 0; rank < size; ++rank) values.push_back(Values::filled(DType::float32, {count}, rank + 1));
    workers.start_all(values, weights_of(size, false));
  }
  std::vector<std::vector<ByteString>> answers(size);
  for (int rank = 0; rank < size; ++rank) {
    workers.network[rank].executor().spawn(
        workers.communicators[rank].allgather({collective_channel}, {}, answers[rank]));
  }
  EXPECT_LE(workers.network.count_trips(), 4 * 10);
  workers.finish();
  ASSERT_FALSE(workers.pass_second());
  for (const std::vector<Values>& values : buckets) {
    const Values mean = Values::filled(DType::float32, values.front().view().shape, size / 2.0);
    EXPECT_TRUE(std::ranges::all_of(values, [&](const Values& each) { return has_same_bits(each, mean); }));
  }
  std::uint64_t most_messages = 0;
  for (int rank = 0; rank < size; ++rank) {
    most_messages = std::max(most_messages, workers.network[rank].control_messages_sent());
  }
  RecordProperty("most_control_messages", static_cast<int>(most_messages));
  EXPECT_LE(most_messages, 40);

  workers.network.frozen = {16};
  EXPECT_THAT(workers.await_first_cause(), StartsWith("w16 has been silent for 3 s"));
}

TEST(ManyRanks, AnySilentRankIsNamedAndAHostThatIsCutOffBlamesItself) {
  constexpr int size = 21;
  for (int silent = 0; silent < size; ++silent) {
    WatchedWorkers workers(hosts_of(size, 3));
    workers.network.frozen = {silent};
    EXPECT_THAT(workers.await_first_cause(), StartsWith("w" + std::to_string(silent) + " has been silent"));
  }
  WatchedWorkers workers(hosts_of(size, 3));
  for (int rank = 0; rank < size - 3; ++rank) workers.network.frozen.insert(rank);
  EXPECT_THAT(workers.await_first_cause(), StartsWith("w18 has heard from no other host"));
}

TEST(ManyRanks, AHostWhoseNeighboursHaveAllDiedDoesNotBlameItself) {
  WatchedWorkers workers(one_each(12));
  workers.network.frozen = {0, 5, 6, 7, 8};
  EXPECT_THAT(workers.await_first_cause(), StartsWith("w0 has been silent"));
  EXPECT_THAT(workers.liveness[1].cause(), testing::EndsWith("cut off from w1"));
}

TEST(ManyRanks, OneThatDiesWhileAllAreLeavingIsNoticedByThoseThatAreNotItsNeighbours) {
  WatchedWorkers workers(hosts_of(12, 12));
  workers.network.frozen = {11};
  for (int rank = 0; rank < 11; ++rank) workers.liveness[rank].leave();
  EXPECT_THAT(workers.await_first_cause(), testing::MatchesRegex("w11 has been silent .* from w0"));
}

TEST(ManyRanks, OneThatHasFinishedSaysWhichRollCallsItStillPassesOn) {
  WatchedWorkers workers(hosts_of(12, 12));
  std::vector<ByteString> answers;
  workers.network[1].executor().spawn(workers.communicators[1].allgather({collective_channel}, {}, answers));
  workers.network.take_trip();
  for (const int rank : {1, 2}) workers.liveness[rank].finish();
  workers.pass_second();
  for (const int neighbour : {0, 5})
    EXPECT_TRUE(workers.network[neighbour].roll_calls().is_present(1, collective_channel));
  EXPECT_FALSE(workers.network[0].roll_calls().is_present(2, collective_channel));
}

TEST(ManyRanks, EveryRankKnowsWhoIsLateAndAfterwardsWhoCameLast) {
  constexpr int size = 21;
  for (int late = 0; late < size; ++late) {
    SCOPED_TRACE(late);
    SimulatedWorkers workers(hosts_of(size, 3), late % 2 == 0 ? std::vector<int>() : hosts_of(size, 9), 1);
    std::vector<std::vector<ByteString>> answers(size);
    std::vector<int> last(size, -1);
    const auto answer = [&](int rank) {
      Transport& transport = workers.network[rank];
      transport.roll_calls().watch([&last, rank](int last_rank, Channel /*channel*/) { last[rank] = last_rank; });
      const ByteString mine(rank % 4);
      transport.executor().spawn(workers.communicators[rank].allgather({collective_channel}, mine, answers[rank]));
    };
    for (int rank = 0; rank < size; ++rank) {
      if (rank != late) answer(rank);
    }
    for (int tick = 0; tick < 20; ++tick) {
      workers.network.take_trip();
      const Clock::time_point now = Clock::now() + std::chrono::seconds(tick);
      for (int rank = 0; rank < size; ++rank) workers.network[rank].roll_calls().tell_of_absentees(now, 1);
    }
    for (int rank = 0; rank < size; ++rank) {
      std::vector<int> named = workers.network[rank].expected_peers(collective_channel);
      for (int& peer : named) peer = workers.network[rank].roll_calls().absentee_behind(peer, collective_channel);
      EXPECT_EQ(named, std::vector(rank == late ? 0 : 1, late));
    }
    answer(late);
    ASSERT_TRUE(workers.network.run_tasks());
    for (int rank = 0; rank < size; ++rank) {
      EXPECT_EQ(last[rank], rank == late ? -1 : late);
      for (int other = 0; other < size; ++other) EXPECT_EQ(answers[rank][other].size(), other % 4);
    }
  }
}

}  // namespace
}  // namespace poseidon::test
