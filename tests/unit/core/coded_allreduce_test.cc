// The scheme `allreduce` with codes, on a simulated network.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <numeric>

#include "core/code/quantiser.h"
#include "tests/unit/simulated_workers.h"
#include "tests/values.h"

namespace poseidon::test {
namespace {

/// Their ring is not in their own order.
SimulatedWorkers coded_workers(int size, Code code, std::size_t count) {
  std::vector<int> hosts = one_each(size);
  std::swap(hosts[0], hosts[1]);
  return SimulatedWorkers(hosts, {}, static_cast<unsigned>(count), code, count);
}

TEST(CodedAllreduce, PackingChangesNoBitOfTheMean) {
  for (unsigned seed = 0; seed < 18; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937_64 generator(seed);
    const int size = 2 + static_cast<int>(seed % 3);
    const std::int64_t count = seed < 3 ? 400'003 : 20'000 + static_cast<std::int64_t>(generator() % 999);
    const DType precision = std::array{DType::bfloat16, DType::float32, DType::float16}[seed / 3 % 3];
    const DType dtype = seed >= 9 && precision == DType::bfloat16 ? precision : DType::float32;
    const std::vector<double> weights = weights_of(size, seed % 2 == 1 && seed >= 3);
    const std::vector<Values> values = draw_values(weights, dtype, count, precision, generator);
    SimulatedWorkers plain = coded_workers(size, {}, count);
    SimulatedWorkers packing = coded_workers(size, {.packing = seed < 9 ? Packing::narrow : Packing::exponents}, count);
    EXPECT_TRUE(has_same_bits(packing.average(values, weights), plain.average(values, weights)));
    if (seed >= 3) continue;
    EXPECT_NEAR(packing.bytes_on_wire() / plain.bytes_on_wire(), size == 2 ? 0.5 : 0.75, 0.01);
  }
}

TEST(CodedAllreduce, WhatIsRoundedAwayIsSentLater) {
  for (unsigned seed = 0; seed < 12; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937_64 generator(seed);
    const int size = 2 + static_cast<int>(seed % 4);
    const int bits = 2 << seed % 3;
    const std::int64_t count = seed < 2 ? 200'003 : 4097;
    SimulatedWorkers workers = coded_workers(size, {.bits = bits}, count);
    std::vector<double> missing(count);
    const int steps = seed < 2 ? 1 : 4;
    for (int step = 0; step < steps; ++step) {
      const std::vector<double> weights = weights_of(size, seed % 2 == 1 && seed > 1);
      const std::vector<Values> values = draw_values(weights, DType::float32, count, DType::float32, generator);
      const double divisor = std::reduce(weights.begin(), weights.end()) + 1;
      const auto add = [&](const Values& each, double weight) {
        for (std::size_t i = 0; const double value : each.doubles()) missing[i++] += weight * value;
      };
      for (int rank = 0; rank < size; ++rank) {
        if (weights[rank] != 0) add(values[rank], weights[rank] / divisor);
      }
      add(workers.average(values, weights), -1);
    }
    for (const std::vector<float>& error : workers.errors) {
      for (std::size_t i = 0; i < error.size(); ++i) missing[i] -= error[i];
    }
    EXPECT_LT(std::ranges::max(missing), 2e-6);
    EXPECT_GT(std::ranges::min(missing), -2e-6);
    if (seed >= 2) continue;
    const double float32_bytes = 2.0 * (size - 1) * 4 * static_cast<double>(count);
    EXPECT_NEAR(workers.bytes_on_wire() / float32_bytes, (bits + 1.0 / 16) / 32, 0.002);
  }
}

TEST(CodedAllreduce, ASpikeOrANanDoesNotReachTheNextSteps) {
  for (const int size : {2, 3}) {
    for (const double spike : {1e6, static_cast<double>(NAN)}) {
      SimulatedWorkers workers = coded_workers(size, {.bits = 4}, 5000);
      const std::vector<double> weights(size, 1);
      const auto average = [&](double scale) {
        const Values values = Values::repeated(DType::float32, {5000}, {scale, -scale / 3, scale / 7});
        const std::vector<double> mean = workers.average(std::vector(size, values), weights).doubles();
        return std::sqrt(std::inner_product(mean.begin(), mean.end(), mean.begin(), 0.0));
      };
      const double usual = average(1);
      EXPECT_FALSE(average(spike) < 1e5 * usual);
      EXPECT_LT(average(1), 2.2 * usual);
      EXPECT_NEAR(average(1), usual, 0.1 * usual);
    }
  }
}

}  // namespace
}  // namespace poseidon::test
