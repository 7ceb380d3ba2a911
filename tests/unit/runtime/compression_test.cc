// The choice of a compression, and the parts of the exchange of updates that need no other worker.
#include "runtime/plan/compression.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <numeric>
#include <random>

#include "runtime/job/carried.h"
#include "runtime/plan/auto_compression.h"
#include "runtime/updates/gain.h"

namespace poseidon {
namespace {

/// Twelve layers of 64K values and their biases, which is 3 MB. A step takes 70 ms.
Workload transformer_on(double megabits_per_s, int workers = 2, std::int64_t rows = 1024, double latency_s = 1e-4) {
  std::vector<int> hosts(workers);
  std::iota(hosts.begin(), hosts.end(), 0);
  Workload model{{}, CostModel({hosts, hosts}, {latency_s, megabits_per_s * 125e3, 100e9, 20e9}), 0.045};
  for (int layer = 0; layer < 12; ++layer) {
    model.layers.push_back({"weight", {nullptr, DType::float32, {256, 256}}, FactorKind::linear, rows, rows * workers});
    model.layers.push_back({"bias", {nullptr, DType::float32, {256}}});
  }
  return model;
}

std::string for_link(const Workload& model, Payloads payloads = Payloads::either) {
  return compression_for_link(0.07, {&model, 1}, {}, payloads).describe();
}

std::string for_ratio(double ratio, const Workload& model, Payloads payloads = Payloads::either) {
  return compression_for_ratio(ratio, {&model, 1}, {}, payloads).describe();
}

TEST(Compression, AutoTakesTheMildestThatHidesTheTraffic) {
  EXPECT_EQ(for_link(transformer_on(1000)), "off");
  EXPECT_EQ(for_link(transformer_on(200)), "gradients at 8 bits");
  EXPECT_EQ(for_link(transformer_on(100)), "gradients at 4 bits");
  EXPECT_EQ(for_link(transformer_on(55)), "updates at 4 bits");
  EXPECT_EQ(for_link(transformer_on(15)), "updates at 1 bit");
  // Only updates hide a round trip.
  EXPECT_EQ(for_link(transformer_on(1000, 2, 1024, 0.04)), "updates at 4 bits");
}

TEST(Compression, AutoKeepsWithinWhatIsKnownAndAllowed) {
  EXPECT_EQ(for_link(transformer_on(1)), "updates at 1 bit");
  EXPECT_EQ(for_link(transformer_on(1, 5)), "gradients at 4 bits");
  EXPECT_EQ(for_link(transformer_on(1), Payloads::gradients), "gradients at 4 bits");
  EXPECT_EQ(for_link(transformer_on(10'000), Payloads::updates), "updates at 4 bits");
  EXPECT_EQ(for_link(transformer_on(1, 2, /*rows=*/1)), "off");
}

TEST(Compression, ASlowerLinkNeverGetsAMilderCode) {
  for (const int workers : {2, 3, 4, 16}) {
    Compression last;
    for (int step = 0; step < 30; ++step) {
      const Workload model = transformer_on(1e4 / std::pow(1.4, step), workers);
      const Compression chosen = compression_for_link(0.07, {&model, 1}, {}, Payloads::either);
      EXPECT_FALSE(is_stronger(std::exchange(last, chosen), chosen)) << workers << " workers, step " << step;
    }
    EXPECT_NE(last, Compression());
  }
}

/// Trains on a link that takes any burst at once, and so always seems fast.
struct BurstyLink {
  AutoCompression chooser;
  Compression current{1, 1};
  int changes = 0;

  /// Returns the share of the time that was spent waiting.
  double train(double seconds, double megabits_per_s) {
    const Workload model = transformer_on(10'000);
    double waited_s = 0;
    for (double time_s = 0; time_s < seconds;) {
      StepMeasures step{.steps = 8, .compute_s = 0.07, .link_bytes_per_s = 1e9};
      for (const Layer& layer : model.layers)
        step.sent_bytes += estimate_updates(layer, model.costs, current).bytes_sent;
      step.wait_s = std::max(0.0, step.sent_bytes / (megabits_per_s * 125e3) - step.compute_s);
      time_s += 8 * (step.compute_s + step.wait_s);
      waited_s += 8 * step.wait_s;
      const Compression chosen = chooser.review(step, current, {model}, {}, Payloads::updates);
      changes += std::exchange(current, chosen) != chosen ? 1 : 0;
    }
    return waited_s / seconds;
  }
};

TEST(Compression, AutoIsNotFooledByBurstsAndStillFollowsTheLink) {
  BurstyLink link;
  EXPECT_LT(link.train(1000, 15), 0.02);
  EXPECT_EQ(link.current.describe(), "updates at 1 bit");
  EXPECT_LE(link.changes, 12);
  link.train(500, 100);
  EXPECT_EQ(link.current.describe(), "updates at 4 bits");
  link.train(2, 30);
  EXPECT_EQ(link.current.describe(), "updates at 2 bits");
}

TEST(Compression, AutoTakesNeitherUnevenWorkersNorOneJamForASlowLink) {
  const Workload model = transformer_on(1000);
  AutoCompression chooser;
  const auto review = [&](Compression current, double wait_s, double megabits_per_s) {
    const StepMeasures step{8, 0.07, wait_s, 3e6, megabits_per_s * 125e3};
    return chooser.review(step, current, {model}, {}, Payloads::either).describe();
  };
  EXPECT_EQ(review({}, 0.05, 1000), "off");
  EXPECT_EQ(review({4}, 0.02, 55), "gradients at 4 bits");
  EXPECT_EQ(review({4}, 0.02, 55), "updates at 4 bits");
}

TEST(Compression, ARatioTakesTheMildestThatReachesIt) {
  const Workload model = transformer_on(10'000);
  EXPECT_EQ(for_ratio(2, model), "gradients at 8 bits");
  EXPECT_EQ(for_ratio(8, model), "gradients at 4 bits");
  EXPECT_EQ(for_ratio(9, model), "updates at 2 bits");
  EXPECT_EQ(for_ratio(32, model), "updates at 1 bit");
  EXPECT_EQ(for_ratio(100, model), "updates at 1 bit, every 4 steps");
  EXPECT_EQ(for_ratio(100, model, Payloads::gradients), "gradients at 2 bits");
  EXPECT_EQ(for_ratio(32, transformer_on(10'000, 2, /*rows=*/1)), "off");
}

TEST(Compression, SmallTensorsAndSmallFactorsStayExact) {
  Workload model = transformer_on(10'000);
  model.costs.gradient_bits = 4;
  model.layers[4].stays_exact = true;
  model.layers[2].most_rows = 8;
  model.layers[2].total_rows = 16;
  const std::vector<Choice> choices = choose_schemes(model.layers, model.costs, {});
  EXPECT_EQ(choices[0].code.bits, 4);
  EXPECT_NEAR(static_cast<double>(choices[0].bytes_per_step), 65536 * (4 + 1.0 / 16) / 8, 8);
  EXPECT_EQ(choices[1].code.bits, 0);
  EXPECT_EQ(choices[4].code.bits, 0);
  EXPECT_EQ(choices[2].scheme->name, "sfb");
}

TEST(Compression, PackingIsForLinksOnWhichItPays) {
  const auto share = [](const Placement& placement, double megabits_per_s, bool fits_16_bits) {
    const Layer layer{.name = "w", .weights = {nullptr, DType::float32, {1 << 20}}, .fits_16_bits = fits_16_bits};
    return plain_allreduce()
        .estimate(layer, CostModel(placement, {1e-4, megabits_per_s * 125e3, 1e11, 2e10}))
        .code.share;
  };
  EXPECT_EQ(share({{0, 1}, {}}, 1000, false), 1);
  EXPECT_EQ(share({{0, 1}, {}}, 1000, true), 0.5);
  EXPECT_EQ(share({{0, 1}, {}}, 100, false), 0.875);
  EXPECT_EQ(share({{0, 1}, {}}, 100, true), 0.375);
  EXPECT_EQ(share({{0, 1, 2}, {}}, 1000, true), 0.75);
  EXPECT_EQ(share({{0, 0}, {}}, 100, true), 1);
  EXPECT_EQ(share({{0, 0, 0, 1, 1, 1}, {}}, 100, true), 1);
}

/// Of four workers whose gradients have that much of their variance in common. That part is the same in every step.
float gain_after(int rounds, double common_share, Adaptation adaptation) {
  std::mt19937 generator(1);
  std::normal_distribution<double> normal;
  std::array<Gain, 4> gains;
  std::array<std::array<double, Gain::probe_count>, 4> updates{};
  for (int round = 0; round < rounds; ++round) {
    std::array<std::vector<std::uint16_t>, 4> probes;
    for (std::size_t worker = 0; worker < gains.size(); ++worker) {
      for (std::size_t number = 0; double& update : updates[worker]) {
        update =
            adaptation.momentum * update + std::sqrt(common_share) + std::sqrt(1 - common_share) * normal(generator);
        gains[worker].probe(number++, static_cast<float>(update), adaptation);
      }
      gains[worker].append_probes(round + 1, probes[worker]);
    }
    const std::vector<std::span<const std::uint16_t>> everyones(probes.begin(), probes.end());
    for (Gain& gain : gains) gain.follow(everyones, 1);
  }
  return gains.front().factor();
}

TEST(Gain, IsTheLengthOfOneGradientOverThatOfTheMean) {
  for (const double momentum : {0.0, 0.9}) {
    EXPECT_FLOAT_EQ(gain_after(70, 1, {0.1, momentum}), 1);
    EXPECT_NEAR(gain_after(70, 1.0 / 3, {0.1, momentum}), std::sqrt(2), 0.08);
    EXPECT_NEAR(gain_after(70, 0, {0.1, momentum}), 2, 0.1);
    EXPECT_NEAR(gain_after(70, 0, {0.001, momentum}), 1.1, 0.02);  // The optimizer still remembers mean gradients.
  }
}

TEST(Carried, OtherWorkersShareAllThatWasCarried) {
  const std::array<float, 2> chiefs{1, 2};
  const std::array<float, 2> others{5, -8};
  const std::string key = "poseidon.carried/error/0/w";
  for (const bool is_own : {true, false}) {
    Checkpoint saved{.state = {{key, {chiefs.data(), {2}}}, {"velocity", {chiefs.data(), {2}}}}, .is_own = is_own};
    saved.differences = {{}, {.state = {{key, {others.data(), {2}}}}}, {}};
    Carried carried;
    carried.take_from(saved, /*workers=*/2);
    EXPECT_EQ(saved.state.size(), 1);
    const auto new_error = [&] {
      const CarriedError error =
          carried.new_error("w", 2, host_device(), [](ConstBytes from, Bytes to) { host_device().copy(from, to); });
      return std::vector(error->values().begin(), error->values().end());
    };
    EXPECT_THAT(new_error(), is_own ? testing::ElementsAre(1.0, 2.0) : testing::ElementsAre(3.5, -2.0));
    EXPECT_THAT(new_error(), testing::Each(0));  // Another model's.
  }
}

}  // namespace
}  // namespace poseidon
