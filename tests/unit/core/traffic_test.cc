// Who sends what to whom, and in which order, on a simulated network of several hosts.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <map>
#include <numeric>
#include <set>

#include "core/device/device.h"
#include "runtime/plan/schemes.h"
#include "tests/unit/simulated_network.h"
#include "tests/values.h"

namespace poseidon::test {
namespace {

using testing::DoubleNear;
using testing::ElementsAre;

/// A message from rank 0, whose receiver counts what has come.
struct Stream {
  Stream(int to, Channel channel, std::size_t size_bytes)
      : peer(to), id{first_model_channel + channel}, bytes(size_bytes) {}

  void send(SimulatedNetwork& network, Priority priority) { network[0].send({peer, id, bytes, priority}, sent); }
  void receive(SimulatedNetwork& network) {
    const auto count = [this](std::size_t /*offset*/, ConstBytes fragment) { arrived_bytes += fragment.size(); };
    network[peer].receive({0, id, bytes.size(), nullptr, count}, received);
  }
  [[nodiscard]] bool complete() const { return arrived_bytes == bytes.size(); }

  int peer;
  MessageId id;
  ByteString bytes;
  std::size_t arrived_bytes = 0;
  Latch sent;
  Latch received;
};

TEST(Transport, AnUrgentMessageWaitsForOneWindowAtMost) {
  for (const int urgent_peer : {1, 2}) {
    SimulatedNetwork network(3, 1);
    Stream bulk(1, 0, 32 * mebibyte);
    Stream urgent(urgent_peer, 1, 8 * mebibyte);
    bulk.receive(network);
    urgent.receive(network);
    bulk.send(network, 5);
    ASSERT_TRUE(network.run_until([&] { return bulk.arrived_bytes > 4 * mebibyte; }));
    urgent.send(network, 1);
    ASSERT_TRUE(network.run_until([&] { return urgent.complete(); }));
    EXPECT_LT(bulk.arrived_bytes, 8 * mebibyte);
    EXPECT_TRUE(network.run_until([&] { return bulk.complete(); }));
  }
}

TEST(Transport, AReceiverThatIsNotReadyHoldsUpNobody) {
  SimulatedNetwork network(2, 1);
  Stream unwanted(1, 0, 8 * mebibyte);
  Stream wanted(1, 1, 8 * mebibyte);
  unwanted.send(network, 0);
  wanted.send(network, 1);
  wanted.receive(network);
  ASSERT_TRUE(network.run_until([&] { return wanted.complete(); }));
  std::size_t sent_bytes = 0;
  for (const auto& fragment : network.fragments) sent_bytes += fragment.size_bytes;
  EXPECT_EQ(sent_bytes, wanted.bytes.size());
}

TEST(Transport, FillsALongLinkAndEndsAMessageWithoutWaitingForItsConfirmation) {
  for (const double round_trip_s : {0.0, 0.02}) {
    SimulatedNetwork network(2, 1);
    network.round_trip_s = round_trip_s;
    network[0].set_link_rate(125e6);
    Stream stream(1, 0, 6'000'000);
    stream.receive(network);
    network[1].poll();
    stream.send(network, 0);
    for (int poll = 0; poll < 100; ++poll) network[0].poll();
    std::size_t sent_bytes = 0;
    for (const auto& fragment : network.fragments) sent_bytes += fragment.size_bytes;
    EXPECT_NEAR(static_cast<double>(sent_bytes), round_trip_s > 0 ? 6e6 : 2.1e6, 2e5);
    EXPECT_EQ(network[0].busy_peers(stream.id.channel).empty(), round_trip_s > 0);
    EXPECT_TRUE(network.run_until([&] { return stream.complete() && network[0].drained(); }));
  }
}

TEST(Transport, SleepsThroughTrafficOnlyOnceTheLinkIsMeasured) {
  SimulatedNetwork network(2, 1);
  Stream stream(1, 0, 8 * mebibyte);
  stream.receive(network);
  EXPECT_EQ(network[1].link_reserve().count(), 0);
  network[1].set_link_rate(125e6);
  EXPECT_EQ(network[1].link_reserve(), std::chrono::milliseconds(2));
}

TEST(Transport, SizesThatDifferAreAnError) {
  SimulatedNetwork network(2, 1);
  Stream shorter(1, 0, 100);
  Stream longer(1, 0, 200);
  shorter.receive(network);
  longer.send(network, 0);
  EXPECT_THROW(network.run_until([] { return false; }, 1000), Error);
}

/// The first `workers` ranks work, and the others serve.
class SimulatedJob {
 public:
  SimulatedJob(const std::vector<int>& hosts, int workers, unsigned seed, Config config = {})
      : network(static_cast<int>(hosts.size()), seed), hosts_(hosts), config_(std::move(config)) {
    std::vector<int> ranks(hosts.size());
    std::iota(ranks.begin(), ranks.end(), 0);
    for (const int rank : ranks) {
      workers_.emplace_back(network[rank], std::vector(ranks.begin(), ranks.begin() + workers), hosts);
      servers_.emplace_back(network[rank], std::vector(ranks.begin() + workers, ranks.end()), hosts);
      for (const int peer : ranks) {
        if (hosts[peer] == hosts[rank]) network[rank].set_local(peer);
      }
      if (rank >= workers) find_scheme("ps")->serve(workers_.back(), config_);
    }
  }

  /// Averages random values, and returns what the chief has then.
  std::vector<double> average(std::string_view kind, DType dtype, std::int64_t count) {
    const int workers = workers_.front().size();
    const Round round{{next_channel_++}, 0, std::vector<double>(workers, 1), static_cast<double>(workers)};
    std::mt19937_64 generator(count);
    Reference reference(count);
    std::deque<Values> values;
    std::vector<std::unique_ptr<Scheme>> schemes;
    for (int rank = 0; rank < workers; ++rank) {
      reference.add_dense(values.emplace_back(Values::random(dtype, {count}, generator)), 1.0 / workers);
      schemes.push_back(find_scheme(kind)->make({workers_[rank], servers_[rank], config_, host_device()}));
      schemes.back()->stage({values.back().view()});
      network[rank].executor().spawn(schemes.back()->exchange(round));
    }
    EXPECT_TRUE(network.run_tasks());
    EXPECT_LE(reference.error_of(values.front()), 1);
    for (const Values& replica : values) EXPECT_TRUE(replica.doubles() == values.front().doubles());
    return values.front().doubles();
  }

  /// What each host has sent to the others, in units of `unit_bytes`.
  [[nodiscard]] std::vector<double> link_loads(double unit_bytes) const {
    std::vector<double> loads(*std::ranges::max_element(hosts_) + 1);
    for (const auto& [from, to, tag, size_bytes] : network.fragments) {
      if (hosts_[from] != hosts_[to]) loads[hosts_[from]] += static_cast<double>(size_bytes) / unit_bytes;
    }
    return loads;
  }

  SimulatedNetwork network;

 private:
  std::vector<int> hosts_;
  Config config_;
  std::deque<Communicator> workers_;
  std::deque<Communicator> servers_;
  Channel next_channel_ = first_model_channel;
};

TEST(Traffic, TheOrderOfArrivalNeverChangesABit) {
  for (const std::string_view kind : {"ps", "allreduce"}) {
    for (const DType dtype : {DType::float32, DType::float16}) {
      std::set<std::vector<double>> results;
      for (unsigned seed = 0; seed < 4; ++seed) {
        results.insert(SimulatedJob({0, 1, 0, 2, 1, 3}, 4, seed).average(kind, dtype, 200'003));
      }
      EXPECT_EQ(results.size(), 1);
    }
  }
}

TEST(Traffic, TheRingLeavesEachHostOnce) {
  SimulatedJob job({0, 1, 0, 1}, 4, 1);
  job.average("allreduce", DType::float32, 100'000);
  EXPECT_THAT(job.link_loads(400'000), ElementsAre(DoubleNear(1.5, 1e-3), DoubleNear(1.5, 1e-3)));
}

TEST(Traffic, AHostsWorkersSendTheServersOneSumAndTakeTurnsAtIt) {
  Config config;
  config.block_size = 10'000;
  SimulatedJob job({0, 1, 0, 0, 1, 2, 3}, 6, 1, config);
  job.average("ps", DType::float32, 150'000);
  EXPECT_THAT(job.link_loads(1), ElementsAre(600'000, 600'000, 600'000, 3 * 600'000));
  std::map<int, std::size_t> relayed_bytes;
  for (const auto& [from, to, tag, size_bytes] : job.network.fragments) relayed_bytes[from] += to == 6 ? size_bytes : 0;
  for (const int worker : {0, 2, 3}) EXPECT_EQ(relayed_bytes[worker], 200'000);
}

TEST(Traffic, ServersShareOneLargeTensorAndManySmallOnesEvenly) {
  SimulatedJob job({0, 1, 2, 3, 4, 5}, 2, 1);
  job.average("ps", DType::float32, 16'000'000);
  for (int small = 0; small < 50; ++small) job.average("ps", DType::float32, 100 + 50 * small);
  const std::vector<double> loads = job.link_loads(1);
  const double mean = std::accumulate(loads.begin() + 2, loads.end(), 0.0) / 4;
  EXPECT_GT(mean, 2 * 16e6);
  EXPECT_THAT(std::vector(loads.begin() + 2, loads.end()), testing::Each(DoubleNear(mean, 0.001 * mean)));
}

TEST(Traffic, ServersWithHostsOfTheirOwnRelieveTheWorkersLinks) {
  // Allreduce would put 1.5 tensors on each worker's link, and equal shares 1.33.
  SimulatedJob job({0, 1, 2, 3, 0, 1, 2, 3, 4, 5}, 4, 1);
  job.average("ps", DType::float32, 100'000);
  EXPECT_THAT(job.link_loads(400'000), testing::Each(DoubleNear(1.2, 1e-3)));
}

TEST(Traffic, AServerKeepsToItsBlockSizeAndItsLimits) {
  for (const auto& [push, pull] : {std::pair(1, 8), std::pair(3, 8), std::pair(4, 2)}) {
    Config config;
    config.block_size = 1000;
    config.num_push_threads = push;
    config.num_pull_threads = pull;
    SimulatedJob job({0, 1, 2}, 2, 1, config);
    job.average("ps", DType::float32, 10'001);
    // The server grants each block in flight a tag, and reuses the tags of those that have come.
    std::set<int> tags;
    for (const auto& fragment : job.network.fragments) {
      EXPECT_LE(fragment.size_bytes, config.block_size);
      if (fragment.from == 0) tags.insert(fragment.tag);
    }
    EXPECT_EQ(tags.size(), std::min(push, pull));
  }
}

}  // namespace
}  // namespace poseidon::test
