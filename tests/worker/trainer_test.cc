#include <gtest/gtest.h>
#include <poseidon/poseidon.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <ostream>
#include <utility>
#include <vector>

#include "worker/base/random.h"
#include "worker/data/batches.h"
#include "worker/network/network.h"

namespace worker {
namespace {

using Indices = std::vector<std::uint32_t>;

LayerSpec conv(std::int64_t channels, std::int64_t kernel, std::int64_t stride, std::int64_t padding) {
  return {LayerType::conv, channels, kernel, stride, padding};
}
LayerSpec max_pool(std::int64_t kernel, std::int64_t stride, std::int64_t padding) {
  return {LayerType::max_pool, 0, kernel, stride, padding};
}
LayerSpec linear(std::int64_t outputs) { return {LayerType::linear, outputs}; }
LayerSpec relu() { return {LayerType::relu}; }
LayerSpec flatten() { return {LayerType::flatten}; }

struct GradientCase {
  const char* name;
  Extent image;
  std::vector<LayerSpec> layers;
};

std::ostream& operator<<(std::ostream& out, const GradientCase& item) { return out << item.name; }

class Gradients : public testing::TestWithParam<GradientCase> {};

TEST_P(Gradients, MatchFiniteDifferences) {
  poseidon::Session session;
  Network network(fit(GetParam().layers, GetParam().image), 4, 1);
  network.join(session);
  Random random(2, Random::Use::weights, 0);
  for (float& pixel : network.images()) pixel = random.symmetric();

  // A full batch comes first, so that the short one would show anything left over from it. The rate is zero.
  network.train(std::vector<std::uint8_t>{1, 1, 1, 1}, {});
  const std::vector<std::uint8_t> labels = {2, 0, 1};
  network.train(labels, {});
  network.settle();

  const auto mean_loss_at = [&](float& weight, float value) {
    const float original = std::exchange(weight, value);
    const double loss = network.evaluate(labels).loss / static_cast<double>(labels.size());
    weight = original;
    return loss;
  };
  for (const Variable& variable : network.variables()) {
    EXPECT_GT(std::ranges::max(variable.gradient.span()), 0.01) << variable.name;
    const std::int64_t stride = variable.values.size() / 200 | 1;
    for (std::int64_t i = 0; i < variable.values.size(); i += stride) {
      constexpr float step = 2e-3F;
      float& weight = variable.values.data()[i];
      const double here = mean_loss_at(weight, weight);
      const double left = (here - mean_loss_at(weight, weight - step)) / step;
      const double right = (mean_loss_at(weight, weight + step) - here) / step;
      // Where a ReLU or a maximum switches within the step, the slope is somewhere between the two sides'.
      EXPECT_NEAR(variable.gradient.data()[i], (left + right) / 2, 1e-3 + std::abs(right - left) / 2)
          << variable.name << "[" << i << "]";
    }
  }
}

INSTANTIATE_TEST_SUITE_P(
    Layers, Gradients,
    testing::Values(GradientCase{"linear", {1, 3, 4}, {flatten(), linear(7), relu(), linear(3)}},
                    GradientCase{"panels", {1, 2, 2}, {flatten(), linear(5), linear(300), linear(3)}},
                    GradientCase{"conv", {3, 7, 6}, {conv(4, 3, 1, 1), conv(5, 3, 2, 0), flatten(), linear(3)}},
                    GradientCase{"overlapping_pool", {2, 6, 5}, {conv(3, 2, 1, 0), max_pool(3, 2, 1), flatten()}},
                    GradientCase{"cnn",
                                 {1, 9, 9},
                                 {conv(8, 3, 1, 1), relu(), max_pool(2, 2, 0), conv(16, 3, 1, 1), relu(),
                                  max_pool(2, 2, 0), flatten(), linear(12), relu(), linear(3)}}),
    testing::PrintToStringParamName());

Indices epoch_as_dealt(std::int64_t samples, std::int64_t batch, int workers, std::int64_t epoch) {
  Batches batches(samples, batch * workers, 7);
  Indices seen;
  for (std::int64_t step = 0; step < batches.steps_per_epoch(); ++step) {
    for (int rank = 0; rank < workers; ++rank) {
      const auto share = deal(batches.at(epoch * batches.steps_per_epoch() + step), rank, workers);
      EXPECT_LE(std::ssize(share), batch);
      if (rank == 0) {
        EXPECT_FALSE(share.empty());
      }
      seen.insert(seen.end(), share.begin(), share.end());
    }
  }
  return seen;
}

TEST(Batches, SharesAreDisjointAndCompleteAndEqualOneWorkersBatch) {
  for (const std::int64_t samples : {1, 3, 10, 103}) {
    Indices all(samples);
    std::iota(all.begin(), all.end(), 0U);
    for (const int workers : {1, 3, 4}) {
      for (const std::int64_t batch : {1, 5, 200}) {
        const Indices seen = epoch_as_dealt(samples, batch, workers, 1);
        EXPECT_TRUE(std::ranges::is_permutation(seen, all));
        EXPECT_EQ(seen, epoch_as_dealt(samples, batch * workers, 1, 1));
      }
    }
  }
}

TEST(Batches, GoOnFromAPositionWithAnotherSize) {
  Batches before(103, 20, 7);
  Batches after(103, 8, 7, before.position(9));
  EXPECT_EQ(after.at(9).front(), before.at(9).front());
  EXPECT_EQ(after.first_step_of(2), 9 + 6);  // 43 samples were left.
  EXPECT_EQ(after.at(14).size(), 3);
  EXPECT_EQ(after.at(15).front(), before.at(12).front());
}

TEST(Batches, TakeEachSampleOnceInAnEpochWhateverTheResizes) {
  for (std::uint64_t seed = 0; seed < 200; ++seed) {
    Random random(seed, Random::Use::order, 99);
    const auto samples = static_cast<std::int64_t>(1 + random.below(120));
    std::vector<std::vector<int>> uses(3, std::vector<int>(samples));
    for (Position start; start.epoch < 3;) {
      const auto workers = static_cast<int>(1 + random.below(5));
      Batches batches(samples, std::int64_t{3} * workers, seed, start);
      const std::int64_t end =
          std::min(start.step + static_cast<std::int64_t>(random.below(6)), batches.first_step_of(3));
      for (std::int64_t step = start.step; step < end; ++step) {
        for (int rank = 0; rank < workers; ++rank) {
          for (const std::uint32_t sample : deal(batches.at(step), rank, workers))
            ++uses[batches.position(step).epoch][sample];
        }
      }
      start = batches.position(end);
    }
    EXPECT_EQ(uses, std::vector(3, std::vector(samples, 1))) << seed;
  }
}

TEST(Batches, DependOnTheSeedAndTheStepAlone) {
  const auto batch_at = [](Batches& batches, std::int64_t step) {
    const auto batch = batches.at(step);
    return Indices(batch.begin(), batch.end());
  };
  Batches walked(103, 20, 7);
  Batches fresh(103, 20, 7);
  Batches other_seed(103, 20, 8);
  for (std::int64_t step = 0; step < 14; ++step) walked.at(step);

  const Indices expected = batch_at(fresh, 14);
  EXPECT_EQ(batch_at(walked, 14), expected);
  EXPECT_NE(batch_at(other_seed, 14), expected);
  EXPECT_NE(batch_at(fresh, 14 - fresh.steps_per_epoch()), expected);
}

}  // namespace
}  // namespace worker
