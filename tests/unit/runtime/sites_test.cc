// Groups of hosts that a slow link joins: how they are found, and what crosses that link.
#include "runtime/plan/sites.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "runtime/plan/plan_cache.h"
#include "tests/unit/simulated_workers.h"

namespace poseidon::test {
namespace {

using testing::ElementsAre;

/// Each is up to twice as long as it has to be.
std::vector<PairTime> noisy_times(const std::vector<int>& sites, double within_s, double between_s, unsigned seed) {
  std::mt19937 generator(seed);
  std::uniform_real_distribution noise(1.0, 2.0);
  std::vector<PairTime> times;
  for (int from = 0; from < std::ssize(sites); ++from) {
    for (int to = 0; to < from; ++to)
      times.push_back({from, to, noise(generator) * (sites[from] == sites[to] ? within_s : between_s)});
  }
  return times;
}

TEST(FindSites, FindsThemInAnyOrderAndNoneAmongHostsThatAreAlike) {
  for (unsigned seed = 0; seed < 100; ++seed) {
    std::mt19937 generator(seed);
    std::vector<int> sites{0, 0, 1};
    while (sites.size() < 3 + seed % 14) sites.push_back(static_cast<int>(generator() % (2 + seed % 3)));
    std::ranges::shuffle(sites, generator);
    const auto hosts = static_cast<int>(sites.size());
    EXPECT_EQ(group_by(find_sites(hosts, noisy_times(sites, 0.01, 0.1, seed)).numbers), group_by(sites));
    EXPECT_FALSE(find_sites(hosts, noisy_times(sites, 0.1, 0.1, seed)).are_several());
    EXPECT_FALSE(find_sites(hosts, noisy_times(sites, 0.001, 0.01, seed)).are_several());
  }
}

TEST(FindSites, GoesByAPairsBestTimeAndByTheSlowestStep) {
  EXPECT_FALSE(find_sites(3, {{0, 1, 0.01}, {1, 2, 0.2}, {0, 2, 0.2}, {1, 2, 0.02}}).are_several());
  EXPECT_THAT(find_sites(4, {{0, 2, 0.004}, {1, 3, 0.04}, {0, 1, 0.4}}).numbers, ElementsAre(0, 1, 0, 1));
}

TEST(FindSites, ACloseCaseGoesAsInTheCheckpoint) {
  const Layer layer{"w", {nullptr, DType::float32, {10}}};
  for (const bool had_sites : {false, true}) {
    const Placement placement{one_each(3), {}, {0, 0, had_sites ? 1 : 0}};
    PlanCache saved;
    saved.choose({&layer, 1}, CostModel(placement, {}), {});
    PlanCache resumed;
    resumed.adopt(saved.encode(placement, {}), {one_each(3), {}}, {});
    const auto finds_sites = [&](double ratio) {
      return find_sites(3, {{0, 1, 0.1}, {1, 2, 0.1 * ratio}}, resumed.had_sites()).are_several();
    };
    EXPECT_THAT((std::array{finds_sites(1.5), finds_sites(2.5), finds_sites(4), finds_sites(6)}),
                ElementsAre(false, had_sites, had_sites, true));
  }
}

TEST(FindSites, AHostIsNamedIfItIsSlowerThanMost) {
  const std::vector<std::string> names{"a", "b", "c", "d"};
  EXPECT_THAT(describe_sites({{0, 1, 0, 0}, 0.01, 0.1}, names),
              ElementsAre(testing::StartsWith("Sites: a, c, d | b."),
                          "b has a slow link: the other hosts reach each other 10 times as fast"));
  EXPECT_THAT(hosts_with_slow_links({{0, 1, 0, 1}}), testing::IsEmpty());
  EXPECT_THAT(hosts_with_slow_links({{0, 0, 1, 2}}), testing::IsEmpty());
}

double bytes_leaving(const SimulatedWorkers& workers, const std::vector<int>& sites, int site) {
  return workers.bytes_on_wire([&](int from, int to) { return sites[from] == site && sites[to] != site; });
}

TEST(Sites, AGradientCrossesTheSlowLinkOnceInEachDirection) {
  constexpr std::int64_t count = 200'000;
  for (const std::vector<int>& sites :
       {std::vector{0, 0, 1, 1}, {0, 1, 0, 1}, {0, 1, 1, 0}, {0, 1, 0, 0}, {0, 1, 1, 0, 1}}) {
    const auto size = static_cast<int>(sites.size());
    SimulatedWorkers workers(one_each(size), sites, 1);
    workers.average(std::vector(size, Values::filled(DType::float32, {count}, 1)), weights_of(size, false));
    for (const int site : {0, 1}) EXPECT_EQ(bytes_leaving(workers, sites, site), 4 * count);
  }
}

TEST(Sites, SoDoEachWorkersFactors) {
  const std::vector sites{0, 1, 1, 0, 1};
  SimulatedWorkers workers(one_each(5), sites, 1);
  std::vector<Values> factors;
  std::vector<Values> means(5, Values::filled(DType::float32, {64, 64}, 0));
  for (int rank = 0; rank < 5; ++rank) factors.push_back(Values::filled(DType::float32, {300, 64}, rank));
  for (int rank = 0; rank < 5; ++rank) {
    workers.start(rank, 0, {means[rank].view(), false, {{factors[rank].view(), factors[rank].view()}}}, 1, "sfb");
  }
  ASSERT_TRUE(workers.network.run_tasks());
  workers.finish();
  for (const Values& mean : means) EXPECT_THAT(mean.doubles(), testing::Each(testing::DoubleNear(1500, 0.01)));
  EXPECT_EQ(bytes_leaving(workers, sites, 0), 2 * 2 * 300 * 64 * 4);
  EXPECT_EQ(bytes_leaving(workers, sites, 1), 3 * 2 * 300 * 64 * 4);
}

TEST(Sites, OnlyWhatCrossesTheSlowLinkIsCodedAndNothingIsLost) {
  constexpr std::int64_t count = 150'000;
  const std::vector sites{0, 1, 0, 1};
  const std::vector<double> weights{1, 2, 3, 4};
  std::mt19937_64 generator(1);
  const std::vector<Values> values = draw_values(weights, DType::float32, count, DType::float32, generator);
  SimulatedWorkers exact(one_each(4), sites, 1);
  SimulatedWorkers coded(one_each(4), sites, 1, {.bits = 4, .share = 0.125}, count);
  const std::vector<double> mean = exact.average(values, weights).doubles();
  std::vector<double> sent_and_owed = coded.average(values, weights).doubles();
  EXPECT_NE(sent_and_owed, mean);
  double worst = 0;
  for (std::size_t i = 0; i < count; ++i) {
    for (const std::vector<float>& error : coded.errors) sent_and_owed[i] += error[i];
    worst = std::max(worst, std::abs(sent_and_owed[i] - mean[i]));
  }
  EXPECT_LT(worst, 2e-6);
  EXPECT_NEAR(bytes_leaving(coded, sites, 0) / bytes_leaving(exact, sites, 0), 0.127, 0.002);
  const auto stays = [&](int from, int to) { return sites[from] == sites[to]; };
  EXPECT_EQ(coded.bytes_on_wire(stays), exact.bytes_on_wire(stays));
}

TEST(Sites, ThePlanCountsWhatCrossesTheSlowLinkAndUsesNoServers) {
  const Layer layer{"w", {nullptr, DType::float32, {1000, 1000}}};
  const CostModel costs({one_each(4), {4, 5, 6, 7}, {0, 1, 0, 1}}, {1e-4, 1e8, 1e11, 1e10});
  const Choice choice = choose_schemes({&layer, 1}, costs, {}).front();
  EXPECT_EQ(choice.scheme->name, "allreduce");
  EXPECT_EQ(choice.bytes_per_step, 4'000'000);
  EXPECT_THAT(choice.why, testing::HasSubstr("servers would cross the slow link more often"));
}

TEST(Allreduce, GivesTheMeanForAnyWorkersSitesAndWeights) {
  for (unsigned seed = 0; seed < 40; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937_64 generator(seed);
    const int size = 2 + static_cast<int>(seed % 13);
    std::vector<int> hosts;
    std::vector<int> sites;
    for (int rank = 0; rank < size; ++rank) hosts.push_back(static_cast<int>(generator() % 6));
    for (const int host : hosts) sites.push_back(seed % 4 == 3 ? host % 3 : 0);
    const DType dtype = std::array{DType::float32, DType::bfloat16, DType::float64}[seed % 3];
    const auto count = static_cast<std::int64_t>(1 + generator() % (seed % 5 == 0 ? 20 : size < 6 ? 80'000 : 9000));
    const std::vector<double> weights = weights_of(size, generator() % 2 == 0);
    const std::vector<Values> values = draw_values(weights, dtype, count, dtype, generator);
    Reference reference(count);
    for (int rank = 0; rank < size; ++rank) {
      const double share = weights[rank] / (std::reduce(weights.begin(), weights.end()) + 1);
      if (share != 0) reference.add_dense(values[rank], share);
    }
    const Values mean = SimulatedWorkers(hosts, sites, seed).average(values, weights);
    EXPECT_LE(reference.error_of(mean), 1);
    EXPECT_TRUE(has_same_bits(mean, SimulatedWorkers(hosts, sites, seed + 1).average(values, weights)));
  }
}

}  // namespace
}  // namespace poseidon::test
