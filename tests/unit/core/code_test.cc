// Properties of the two codes, on values from fixed seeds.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <random>

#include "core/code/packing.h"
#include "core/code/quantiser.h"
#include "core/math/combine.h"
#include "core/math/half.h"

namespace poseidon::test {
namespace {

using Floats = std::vector<float>;

Floats normal_values(std::size_t count, std::mt19937& generator, float deviation = 1) {
  Floats values(count);
  for (float& value : values) value = std::normal_distribution<float>(0, deviation)(generator);
  return values;
}

/// Returns the code's size in bits a value.
double expect_round_trip(const Floats& values, bool packs_exponents) {
  ByteString code(most_packed_bytes(values.size()));
  const std::size_t size_bytes = pack(values, packs_exponents, code);
  Floats back(values.size(), 7);
  EXPECT_TRUE(unpack(std::span(code).first(size_bytes), back).empty());
  EXPECT_TRUE(text_of(std::as_bytes(std::span(back))) == text_of(std::as_bytes(std::span(values))));
  return 8 * static_cast<double>(size_bytes) / static_cast<double>(values.size());
}

TEST(Packing, ReturnsEveryValueOfBoth16BitTypesFrom16Bits) {
  Floats as_bfloat16;
  Floats as_float16;
  for (std::uint32_t bits = 0; bits <= 0xffff; ++bits) {
    const auto half = static_cast<std::uint16_t>(bits);
    as_bfloat16.push_back(static_cast<float>(std::bit_cast<BFloat16>(half)));
    as_float16.push_back(static_cast<float>(std::bit_cast<Float16>(half)));
  }
  for (const bool packs_exponents : {false, true}) {
    EXPECT_LT(expect_round_trip(as_bfloat16, packs_exponents), 16.2);
    EXPECT_LT(expect_round_trip(as_float16, packs_exponents), 16.7);  // Its NaNs, a 32nd of all, keep their payloads.
  }
}

TEST(Packing, ReturnsEveryBitPatternWhateverItsNeighbours) {
  for (unsigned seed = 0; seed < 600; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 generator(seed);
    const std::uint32_t kept = std::array{0xffffffffU, 0xffff0000U, 0xffffe000U, 0xff800000U, 0x80000000U}[seed % 5];
    // Exponents from a range that is just narrow enough, or just too wide, anywhere from 0 to 255.
    const std::uint32_t lowest = std::array{0U, 1U, 100U, 113U, 239U, 241U}[seed % 6];
    const std::uint32_t width = std::array{1U, 15U, 15U, 16U, 17U, 256U, 15U}[seed % 7];
    Floats values(generator() % 400 + 1);
    for (float& value : values) {
      const std::uint32_t exponent = generator() % 9 == 0 ? 0 : (lowest + generator() % width) % 256;
      value = std::bit_cast<float>(static_cast<std::uint32_t>((generator() & 0x807fffffU) | exponent << 23) & kept);
    }
    for (const bool packs_exponents : {false, true}) expect_round_trip(values, packs_exponents);
  }
}

TEST(Packing, SavesWhatThePlanExpects) {
  std::mt19937 generator(1);
  Floats values = normal_values(1 << 15, generator, 1e-3F);
  EXPECT_FALSE(look_16_bit({values.data(), {std::ssize(values)}}));
  EXPECT_NEAR(expect_round_trip(values, false), 32, 0.2);
  EXPECT_NEAR(expect_round_trip(values, true), 28, 0.3);
  for (float& value : values) value = static_cast<float>(BFloat16(value));
  EXPECT_TRUE(look_16_bit({values.data(), {std::ssize(values)}}));
  EXPECT_NEAR(expect_round_trip(values, false), 16, 0.2);
  EXPECT_NEAR(expect_round_trip(values, true), 12, 0.3);
  std::ranges::fill(values, 0.0F);
  EXPECT_FALSE(look_16_bit({values.data(), {std::ssize(values)}}));
  EXPECT_NEAR(expect_round_trip(values, false), 0, 0.2);
}

struct Quantised {
  Quantised(int bits, Fit fit, Floats given)
      : error(std::move(given)), sent(error.size()), code(quantised_bytes(bits, error.size())) {
    quantise(bits, fit, 0, error, code);
    add_dequantised(bits, code, 1, sent);
  }

  Floats error;
  Floats sent;
  ByteString code;
};

TEST(Quantiser, WhatIsSentPlusTheErrorIsWhatWasGiven) {
  for (unsigned seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 generator(seed);
    const float deviation = std::array{1.0F, 1e-25F, 1e30F, 1e-42F, 3e-4F}[seed % 5];
    Floats given = normal_values(generator() % 700, generator, deviation);
    // Outliers, and long runs of zeros.
    for (float& value : given)
      value *= seed % 3 == 0 ? 1.0F : generator() % 50 == 0 ? 1000.0F : static_cast<float>(seed % 3 - 1);
    const Quantised result(1 << seed / 3 % 4, seed % 2 == 0 ? Fit::closest : Fit::unbiased, given);
    const double length = std::sqrt(squared_length(given));
    for (std::size_t i = 0; i < given.size(); ++i) {
      ASSERT_NEAR(static_cast<double>(result.sent[i]) + result.error[i], given[i], 2e-7 * length);
    }
    EXPECT_LE(squared_length(result.error), squared_length(given));
  }
}

TEST(Quantiser, IsNearTheBestThatEvenLevelsCanDoEvenWithOutliers) {
  std::mt19937 generator(2);
  Floats given = normal_values(1 << 14, generator);
  for (float& value : given) value = value * value * value;
  for (const auto& [bits, least_error] : {std::pair{1, 0.363}, {2, 0.119}, {4, 0.0115}, {8, 0.00009}}) {
    const Quantised closest(bits, Fit::closest, given);
    EXPECT_LT(squared_length(closest.error) / squared_length(given), 1.1 * least_error) << bits;
    const Quantised unbiased(bits, Fit::unbiased, given);
    double along = 0;
    for (std::size_t i = 0; i < given.size(); ++i) along += static_cast<double>(unbiased.sent[i]) * given[i];
    EXPECT_NEAR(along / squared_length(given), 1, 0.002) << bits;
  }
}

TEST(Quantiser, AValueThatIsNotFiniteSpoilsItsBlockAndLeavesNoError) {
  std::mt19937 generator(3);
  for (const float bad : {NAN, INFINITY, -INFINITY}) {
    Floats given = normal_values(3 * quantised_block_values, generator);
    given[quantised_block_values + 5] = bad;
    const Quantised result(4, Fit::unbiased, given);
    for (std::size_t i = 0; i < given.size(); ++i) {
      const bool is_spoilt = i / quantised_block_values == 1;
      ASSERT_EQ(std::isnan(result.sent[i]), is_spoilt);
      ASSERT_TRUE(is_spoilt ? result.error[i] == 0 : std::isfinite(result.error[i]));
    }
  }
}

/// The sanitizers' builds run other vector code than the usual one, and all must agree with this figure.
TEST(Quantiser, GivesTheSameBitsOnEveryCpu) {
  Floats given(1000);
  std::uint32_t state = 1;
  for (float& value : given) value = static_cast<float>((state = state * 1664525 + 1013904223) >> 8) * 0x1p-24F - 0.5F;
  std::uint32_t checksum = 0;
  for (const int bits : {1, 2, 4, 8}) {
    const Quantised result(bits, bits == 1 ? Fit::closest : Fit::unbiased, given);
    checksum = crc32_of(std::as_bytes(std::span(result.sent)), crc32_of(result.code, checksum));
  }
  EXPECT_EQ(checksum, 1810291779U);
}

}  // namespace
}  // namespace poseidon::test
