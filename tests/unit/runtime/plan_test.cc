#include "runtime/plan/plan.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <numeric>
#include <random>
#include <sstream>

#include "runtime/plan/plan_cache.h"

namespace poseidon {
namespace {

using testing::DoubleNear;
using testing::ElementsAre;
using testing::HasSubstr;

Rates rates_at(double gigabits_per_s) { return {100e-6, gigabits_per_s * 125e6, 200e9, 20e9}; }

std::vector<int> hosts_from(int first, int count) {
  std::vector<int> hosts(count);
  std::iota(hosts.begin(), hosts.end(), first);
  return hosts;
}

Layer layer(Shape shape, FactorKind factors = FactorKind::none, std::int64_t rows = 0, int workers = 2) {
  return {"layer", {nullptr, DType::float32, std::move(shape)}, factors, rows, rows * workers};
}

Choice choose(const Layer& only, const Placement& placement, double gigabits_per_s, const Config& config = {}) {
  return choose_schemes({&only, 1}, CostModel(placement, rates_at(gigabits_per_s)), config).front();
}

const Placement two_hosts{{0, 1}, {0, 1}};

TEST(Cost, BytesFollowTheSchemesFormulas) {
  const CostModel costs({hosts_from(0, 4), hosts_from(0, 4)}, rates_at(1));
  const Layer wide = layer({1000, 500}, FactorKind::linear, 32, 4);
  EXPECT_EQ(find_scheme("ps")->estimate(wide, costs).bytes_sent, 4 * 1000 * 500);
  EXPECT_EQ(find_scheme("allreduce")->estimate(wide, costs).bytes_sent, 4 * 2 * 1000 * 500 * 3 / 4);
  EXPECT_EQ(find_scheme("sfb")->estimate(wide, costs).bytes_sent, 4 * 32 * (1000 + 500) * 3);
  EXPECT_THAT(find_scheme("ps")->estimate(wide, costs).worker_link_s, DoubleNear(1.5 * 2e6 / 125e6, 1e-9));
}

TEST(Plan, FactorsWinOnSlowLinksWithFewRowsAndFewWorkers) {
  const auto scheme = [](std::int64_t rows, int workers, double gigabits_per_s) {
    const Layer wide = layer({4096, 4096}, FactorKind::linear, rows, workers);
    return choose(wide, {hosts_from(0, workers), {}}, gigabits_per_s).scheme->name;
  };
  EXPECT_EQ(scheme(64, 2, 1), "sfb");
  EXPECT_EQ(scheme(4096, 2, 1), "allreduce");
  EXPECT_EQ(scheme(64, 1024, 1), "allreduce");
  // Factors are a quarter of the bytes in both, so only a choice by time tells these apart.
  EXPECT_EQ(scheme(512, 2, 1), "sfb");
  EXPECT_EQ(scheme(512, 2, 10), "allreduce");
}

TEST(Plan, AutoNeverTakesFactorsThatAreLargerThanDense) {
  // Here latency is all that counts, and factors need the fewest trips.
  const CostModel costs({hosts_from(0, 8), {}}, {1, 1e12, 1e15, 1e15});
  const auto choice = [&](std::int64_t rows, const Config& config = {}) {
    const Layer square = layer({1024, 1024}, FactorKind::linear, rows, 8);
    return choose_schemes({&square, 1}, costs, config).front();
  };
  EXPECT_EQ(choice(128).most_factor_bytes, 128 * 2048 * 4);
  EXPECT_THAT(choice(129).why, HasSubstr("factors larger than dense"));
  Config forced;
  forced.scheme = "sfb";
  EXPECT_EQ(choice(129, forced).most_factor_bytes, std::nullopt);
}

TEST(Plan, FollowsTheGpusOwnRates) {
  const Layer wide = layer({4096, 4096}, FactorKind::linear, 512);
  const auto on_gpus = [&](const Placement& placement, double gigabits_per_s, double copy_bytes_per_s) {
    const GpuRates gpu{{20e-6, gigabits_per_s * 125e6, 20e12, 1e12}, copy_bytes_per_s, true};
    return CostModel(placement, rates_at(10), gpu);
  };
  const auto scheme = [&](const CostModel& costs) {
    return choose_schemes({&wide, 1}, costs, {}).front().scheme->name;
  };
  // CPUs send this layer dense at 10 Gbit/s.
  EXPECT_EQ(scheme(on_gpus(two_hosts, 10, 20e9)), "sfb");
  EXPECT_EQ(scheme(on_gpus({{0, 0}, {0}}, 2000, 20e9)), "allreduce");
  // The servers are behind MPI and the copies, however fast NCCL is.
  const auto server_s = [&](double copy) { return find_scheme("ps")->estimate(wide, on_gpus(two_hosts, 100, copy)); };
  EXPECT_THAT(server_s(20e9).worker_link_s, DoubleNear(4.0 * 4096 * 4096 / 1.25e9, 1e-9));
  EXPECT_THAT(server_s(1e8).worker_link_s, DoubleNear(4.0 * 4096 * 4096 / 1e8, 1e-9));
}

TEST(Plan, PricesFactorsByTheirOwnTypeAndTheCoresThatMultiplyThem) {
  const CostModel costs(two_hosts, rates_at(10), GpuRates{{20e-6, 12.5e9, 20e12, 1e12}, 20e9, true, 400e12, 200e12});
  Layer wide = layer({4096, 4096}, FactorKind::linear, 1500);
  const auto scheme = [&] { return choose_schemes({&wide, 1}, costs, {}).front().scheme->name; };
  EXPECT_EQ(scheme(), "allreduce");
  wide.allow_tf32 = true;
  EXPECT_THAT(costs.rebuild_s(wide, 100), DoubleNear(2.0 * 100 * 4096 * 4096 / 200e12, 1e-12));
  wide.expected_factor_type = DType::bfloat16;
  EXPECT_THAT(costs.rebuild_s(wide, 100), DoubleNear(2.0 * 100 * 4096 * 4096 / 400e12, 1e-12));
  EXPECT_EQ(find_scheme("sfb")->estimate(wide, costs).bytes_sent, 2 * 1500 * (4096 + 4096));
  EXPECT_EQ(scheme(), "sfb");
}

TEST(Plan, SizesTheGpusCallsByTheLinkUnlessACheckpointHasTheirSize) {
  for (const auto& [gigabits_per_s, mebibytes] :
       {std::pair{0.1, 1}, {1, 1}, {10, 4}, {25, 16}, {100, 64}, {2000, 64}}) {
    for (const double share : {0.75, 1.0}) {
      EXPECT_EQ(gpu_call_bytes_for(share * gigabits_per_s * 125e6), mebibytes * mebibyte) << gigabits_per_s;
    }
  }
  PlanCache saved;
  PlanCache resumed;
  EXPECT_EQ(saved.gpu_call_bytes(1.25e9), 4 * mebibyte);
  resumed.adopt(saved.encode(two_hosts, {}), two_hosts, {});
  EXPECT_EQ(resumed.gpu_call_bytes(1e11), 4 * mebibyte);
}

TEST(Plan, LargeBucketsGrowFromTheFirstLayerOn) {
  std::mt19937 generator(3);
  std::vector<Layer> layers;
  while (layers.size() < 400) layers.push_back(layer({std::int64_t{1} << generator() % 21}));
  const auto buckets = form_buckets(layers, std::vector<Choice>(layers.size()), 16 * mebibyte);
  const auto add_size = [](std::size_t sum, const Layer& each) { return sum + each.weights.size_bytes(); };
  std::vector<std::size_t> members;
  for (const std::vector<std::size_t>& bucket : buckets) {
    std::size_t size_bytes = 0;
    for (const std::size_t index : bucket) size_bytes = add_size(size_bytes, layers[members.emplace_back(index)]);
    const std::size_t before = std::accumulate(layers.data(), &layers[bucket.front()], std::size_t{0}, add_size);
    EXPECT_TRUE(bucket.size() == 1 || size_bytes <= std::clamp(before, host_bucket_bytes, 16 * mebibyte));
  }
  std::ranges::sort(members);
  EXPECT_EQ(members.size(), layers.size());
  EXPECT_EQ(std::ranges::adjacent_find(members), members.end());
  EXPECT_LT(3 * buckets.size(), form_buckets(layers, std::vector<Choice>(layers.size())).size());
}

TEST(Plan, SaysWhyFactorsWereNotConsidered) {
  Layer wide = layer({4096, 4096}, FactorKind::linear, 64);
  Config no_sfb;
  no_sfb.use_sfb = false;
  EXPECT_THAT(choose(wide, two_hosts, 1, no_sfb).why, HasSubstr("'use_sfb' is off"));
  EXPECT_NE(choose(wide, two_hosts, 1, no_sfb).scheme->name, "sfb");
  EXPECT_THAT(choose(layer({4096, 4096}), two_hosts, 1).why, HasSubstr("no factors"));
  EXPECT_THAT(choose(layer({4096, 4096}, FactorKind::linear), two_hosts, 1).why, HasSubstr("no factor rows expected"));
  EXPECT_THAT(choose(layer({4096, 4096}, FactorKind::linear, 1800), two_hosts, 0.01).why, HasSubstr("too large"));
  wide.weights.dtype = DType::float64;
  EXPECT_THAT(choose(wide, two_hosts, 1).why, HasSubstr("float64"));
}

TEST(Plan, AForcedSfbAppliesToLayersWithFactors) {
  Config config;
  config.scheme = "sfb";
  EXPECT_EQ(choose(layer({4, 4}, FactorKind::linear, 4096), two_hosts, 1, config).scheme->name, "sfb");
  EXPECT_EQ(choose(layer({4096, 4096}), two_hosts, 1, config).scheme->name, "allreduce");
}

TEST(Plan, GivesServersWithHostsOfTheirOwnAsMuchAsTheirLinksTake) {
  const std::vector layers(20, layer({1024, 1024}));
  const auto through_servers = [&](int servers) {
    const CostModel costs({hosts_from(0, 4), hosts_from(4, servers)}, rates_at(1));
    return std::ranges::count(choose_schemes(layers, costs, {}), find_scheme("ps"), &Choice::scheme);
  };
  EXPECT_EQ(through_servers(4), 20);
  // With k layers on one server, its link carries 4k and a worker's k + 1.5(20 - k). They meet at k = 6.7.
  EXPECT_THAT(through_servers(1), testing::AnyOf(6, 7));
}

TEST(Plan, FusesSmallNeighboursOfOneTypeAndScheme) {
  std::vector layers{layer({10}), layer({1024, 1024}), layer({10}), layer({10}), layer({10}), layer({10})};
  layers[3].weights.dtype = DType::float16;
  std::vector<Choice> choices(layers.size());
  choices[4].scheme = find_scheme("sfb");
  EXPECT_THAT(form_buckets(layers, choices),
              ElementsAre(ElementsAre(0, 2, 5), ElementsAre(1), ElementsAre(3), ElementsAre(4)));
  EXPECT_EQ(form_buckets(std::vector(2000, layer({1024})), std::vector<Choice>(2000)).size(), 16);
}

TEST(Plan, PrintsAsATable) {
  const std::vector layers{layer({4096, 4096}, FactorKind::linear, 64), layer({4096})};
  const CostModel costs({{0, 1}, {}}, rates_at(1));
  EXPECT_EQ(format_plan(layers, choose_schemes(layers, costs, {}), costs),
            "Plan for 2 workers and 0 servers (link 1.00 Gbit/s, latency 0.100 ms, GEMM 200 GFLOP/s)\n"
            "  layer  shape         scheme       bytes  why\n"
            "  layer  [4096, 4096]  sfb         2.1 MB  sfb 38.5 ms, allreduce 549 ms\n"
            "  layer  [4096]        allreduce  16.4 kB  allreduce 0.138 ms; no factors\n");
}

TEST(Plan, PrintsRepeatedLayersInOneRow) {
  std::vector<Layer> layers;
  for (int block = 0; block < 1000; ++block) {
    layers.emplace_back(layer({8, 8})).name = "blocks." + std::to_string(block) + ".weight";
    layers.emplace_back(layer({8})).name = "blocks." + std::to_string(block) + ".bias";
  }
  layers.emplace_back(layer({4096, 4096}, FactorKind::linear, 64)).name = "fc6";
  const CostModel costs({{0, 1}, {}}, rates_at(1));
  EXPECT_THAT(format_plan(layers, choose_schemes(layers, costs, {}), costs),
              testing::EndsWith(
                  "  layer                   shape         scheme        bytes  why\n"
                  "  blocks.*.weight (1000)  [8, 8]        allreduce  256.0 kB  allreduce 0.002 ms; no factors\n"
                  "  blocks.*.bias (1000)    [8]           allreduce   32.0 kB  allreduce 0.000 ms; no factors\n"
                  "  fc6                     [4096, 4096]  sfb          2.1 MB  sfb 38.5 ms, allreduce 549 ms\n"));
}

TEST(Plan, FitsOnAScreenAndCountsEveryLayerOnce) {
  for (std::size_t seed = 0; seed < 60; ++seed) {
    std::mt19937_64 generator(seed);
    std::vector layers{layer({5000, 5000}, FactorKind::linear, 8)};
    layers.front().name = "largest";
    while (layers.size() < 1 + seed * 3) {
      const auto side = static_cast<std::int64_t>(1 + generator() % (1 + seed)) * 20;
      layers.push_back(layer({side, side}, generator() % 2 == 0 ? FactorKind::none : FactorKind::embedding, 1));
      layers.back().name = std::to_string(layers.size()) + "xy"[generator() % 2];
    }
    std::ranges::shuffle(layers, generator);
    Rates rates = rates_at(1);
    rates.unlike_rounding = "their CPUs differ";
    const CostModel costs({hosts_from(0, 4), hosts_from(4, 1)}, rates);
    const std::string table = format_plan(layers, choose_schemes(layers, costs, {}), costs);
    EXPECT_LE(std::ranges::count(table, '\n'), 24) << table;
    EXPECT_THAT(table, HasSubstr("\n  largest "));

    std::size_t shown = 0;
    std::istringstream rows(table.substr(table.find("why\n") + 4));
    for (std::string row; std::getline(rows, row) && !row.starts_with("  Linear layers go dense");) {
      shown += row.find('(') == std::string::npos ? 1 : std::stoul(row.substr(row.find('(') + 1));
    }
    EXPECT_EQ(shown, layers.size()) << table;
  }
}

TEST(Plan, TheSettingNamesEachSchemeAndForcesIt) {
  const Layer wide = layer({64, 64}, FactorKind::linear, 4);
  for (const SchemeType* scheme : all_schemes()) {
    EXPECT_EQ(choose(wide, two_hosts, 1, load_config({{"scheme", std::string(scheme->name)}}, {})).scheme, scheme);
  }
}

TEST(ShardShares, AreEqualUnlessALinkWouldSuffer) {
  const auto near = [](double share) { return DoubleNear(share, 1e-9); };
  EXPECT_THAT(shard_shares({{0, 0}, {0, 0, 0, 0}}), testing::Each(near(0.25)));
  EXPECT_THAT(shard_shares({{0, 1}, {0, 1}}), testing::Each(near(0.5)));
  EXPECT_THAT(shard_shares({hosts_from(0, 1024), hosts_from(0, 1024)}), testing::Each(near(1.0 / 1024)));
  EXPECT_THAT(shard_shares({{0, 1, 2}, {3, 3, 4}}), ElementsAre(near(0.25), near(0.25), near(0.5)));
  EXPECT_THAT(shard_shares({{0, 1, 2}, {0, 3, 4, 5}}),
              ElementsAre(near(0), near(1.0 / 3), near(1.0 / 3), near(1.0 / 3)));
}

}  // namespace
}  // namespace poseidon
