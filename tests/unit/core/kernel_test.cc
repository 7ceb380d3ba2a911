#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <omp.h>

#include <cfenv>
#include <limits>

#include "core/math/factors.h"
#include "core/math/half.h"
#include "core/math/tensor_view.h"
#include "tests/values.h"

namespace poseidon::test {
namespace {

template <class Half>
Half from_bits(std::uint32_t bits) {
  return std::bit_cast<Half>(static_cast<std::uint16_t>(bits));
}

template <class Half>
std::uint32_t bits_for(float value) {
  return std::bit_cast<std::uint16_t>(Half(value));
}

/// Every finite value against the format's definition, and the rounding on both sides of every midpoint.
template <class Half>
void check_every_value(int fraction_bits, int bias) {
  const std::uint32_t infinity = 0x7fffU >> fraction_bits << fraction_bits;
  const auto defined_value = [&](std::uint32_t bits) {
    const int exponent = static_cast<int>(bits >> fraction_bits);
    const std::uint32_t fraction = (bits & ((1U << fraction_bits) - 1)) + (exponent > 0 ? 1U << fraction_bits : 0);
    return std::ldexp(fraction, std::max(exponent, 1) - bias - fraction_bits);
  };
  for (std::uint32_t bits = 0; bits < infinity; ++bits) {
    const auto value = static_cast<float>(defined_value(bits));
    const auto midpoint = static_cast<float>((defined_value(bits) + defined_value(bits + 1)) / 2);
    const std::array<bool, 7> right{float(from_bits<Half>(bits)) == value,
                                    float(from_bits<Half>(bits | 0x8000U)) == -value,
                                    bits_for<Half>(value) == bits,
                                    bits_for<Half>(-value) == (bits | 0x8000U),
                                    bits_for<Half>(std::nextafter(midpoint, 0.0F)) == bits,
                                    bits_for<Half>(midpoint) == bits + bits % 2,
                                    bits_for<Half>(std::nextafter(midpoint, INFINITY)) == bits + 1};
    ASSERT_THAT(right, testing::Each(true)) << bits;
  }
  EXPECT_EQ(bits_for<Half>(INFINITY), infinity);
  EXPECT_EQ(bits_for<Half>(std::numeric_limits<float>::max()), infinity);
  EXPECT_EQ(float(from_bits<Half>(infinity)), INFINITY);
  EXPECT_TRUE(std::isnan(float(from_bits<Half>(infinity + 1))));
  for (const std::uint32_t nan : {0x7f800001U, 0x7fffffffU, 0xffc00000U}) {
    EXPECT_TRUE(std::isnan(float(Half(std::bit_cast<float>(nan)))));
  }
}

TEST(Half, Float16FollowsItsDefinition) { check_every_value<Float16>(10, 15); }
TEST(Half, BFloat16FollowsItsDefinition) { check_every_value<BFloat16>(7, 127); }

template <class T>
std::vector<T> combined(Operation operation, const std::vector<std::vector<T>>& inputs, std::vector<double> weights,
                        double divisor = 1) {
  std::vector<Term> terms;
  for (std::size_t i = 0; i < inputs.size(); ++i)
    terms.push_back({std::as_bytes(std::span(inputs[i])).data(), weights[i]});
  std::vector<T> out(inputs[0].size(), T{42});
  combine(operation, dtype_of<T>(), terms, divisor, std::as_writable_bytes(std::span(out)));
  return out;
}

TEST(Combine, RoundsAsPlainCodeDoesFromLeftToRight) {
  std::mt19937 generator(1);
  std::vector inputs(3, std::vector<float>(1031));
  for (auto& input : inputs) {
    for (float& value : input) value = std::normal_distribution<float>()(generator);
  }
  std::vector<float> expected(1031);
  for (std::size_t i = 0; i < expected.size(); ++i)
    expected[i] = ((3 * inputs[0][i] + inputs[1][i]) + 7 * inputs[2][i]) / 11;
  EXPECT_EQ(combined(Operation::sum, inputs, {3, 1, 7}, 11), expected);
}

TEST(Combine, IgnoresTermsOfNoWeight) {
  EXPECT_THAT(combined<float>(Operation::sum, {{NAN}, {4}}, {0, 1}, 2), testing::ElementsAre(2));
  EXPECT_THAT(combined<float>(Operation::sum, {{NAN}, {NAN}}, {0, 0}, 2), testing::ElementsAre(0));
}

TEST(Combine, LetsNanWinAndIntegersWrap) {
  for (const Operation operation : {Operation::min, Operation::max}) {
    EXPECT_THAT(combined<float>(operation, {{NAN, 1}, {1, NAN}}, {1, 1}), testing::Each(testing::IsNan()));
  }
  EXPECT_THAT(combined<std::int32_t>(Operation::sum, {{INT32_MAX}, {1}}, {1, 1}), testing::ElementsAre(INT32_MIN));
}

TEST(Kernels, IgnoreTheCallersRoundingMode) {
  std::mt19937_64 generator(3);
  const Values x = Values::random(DType::float32, {5, 40}, generator);
  const Values indices = Values::indices(DType::int64, 5, 2, generator);
  const auto results = [&](int mode) {
    std::vector outputs(3, Values(DType::float32, {40, 40}));
    std::fesetround(mode);
    rebuild(FactorKind::linear, std::array{ScaledFactors{{x.view(), x.view()}}}, outputs[0].view(), false);
    rebuild(FactorKind::embedding, std::array{ScaledFactors{{indices.view(), x.view()}, 0.3}}, outputs[1].view(),
            false);
    combine(Operation::sum, DType::float32, std::array{Term{bytes_of(outputs[0].view()).data()}}, 3,
            bytes_of(outputs[2].view()));
    EXPECT_EQ(std::fegetround(), mode);
    std::fesetround(FE_TONEAREST);
    return std::array{outputs[0].doubles(), outputs[1].doubles(), outputs[2].doubles()};
  };
  EXPECT_TRUE(results(FE_UPWARD) == results(FE_TONEAREST));
}

/// Shapes of several tiles, and pairs that overflow a panel.
TEST(Rebuild, GivesTheReferenceWithAnyNumberOfThreads) {
  struct Case {
    DType dtype;
    Shape weight;
    std::vector<std::int64_t> rows;
  };
  const int usual_threads = omp_get_max_threads();
  for (const Case& test :
       {Case{DType::float32, {1030, 1100}, {3, 0, 2}}, Case{DType::float32, {37, 1030}, {150, 150, 150, 400, 1}},
        Case{DType::bfloat16, {1030, 9}, {500}}, Case{DType::float64, {1030, 1030}, {2}}}) {
    std::mt19937_64 generator(2);
    const Values start = Values::random(test.dtype, test.weight, generator);
    Reference reference(start.view().count());
    reference.add_dense(start, 1);
    std::vector<Values> factors;
    std::vector<ScaledFactors> pairs;
    factors.reserve(2 * test.rows.size());
    for (const std::int64_t rows : test.rows) {
      const Values& x = factors.emplace_back(Values::random(test.dtype, {rows, test.weight[1]}, generator));
      const Values& dy = factors.emplace_back(Values::random(test.dtype, {rows, test.weight[0]}, generator));
      pairs.push_back({{x.view(), dy.view()}, 1.0 / static_cast<double>(pairs.size() + 3)});
      reference.add_factors(FactorKind::linear, test.weight, x, dy, pairs.back().scale);
    }
    std::vector results(2, start);
    for (const int threads : {1, 3}) {
      omp_set_num_threads(threads);
      rebuild(FactorKind::linear, pairs, results[threads / 2].view(), /*add=*/true);
    }
    omp_set_num_threads(usual_threads);
    EXPECT_LE(reference.error_of(results[0]), 1) << describe(start.view());
    EXPECT_TRUE(results[0].doubles() == results[1].doubles()) << describe(start.view());
  }
}

}  // namespace
}  // namespace poseidon::test
