#include "core/math/sparse_product.h"

#include <gtest/gtest.h>

#include <cmath>
#include <random>
#include <vector>

namespace poseidon::test {
namespace {

/// Small multiples of a half, so that every sum is exact. Each row has one value to spare, which no product may touch.
class Grid {
 public:
  Grid(std::size_t rows, std::size_t columns, unsigned zeros_percent)
      : values_(rows * (columns + 1)), matrix_{values_.data(), rows, columns, columns + 1} {
    std::mt19937 generator(rows * columns);
    for (float& value : values_)
      value = generator() % 100 < zeros_percent ? 0 : static_cast<float>(generator() % 8) - 3.5F;
  }

  float& at(std::size_t row, std::size_t column) { return matrix_.row(row)[column]; }
  [[nodiscard]] const std::vector<float>& values() const { return values_; }
  [[nodiscard]] Matrix<float> out() const { return matrix_; }
  [[nodiscard]] Matrix<const float> in() const {
    return {matrix_.values, matrix_.rows, matrix_.columns, matrix_.stride};
  }

 private:
  std::vector<float> values_;
  Matrix<float> matrix_;
};

class SparseProduct : public testing::Test {
  void SetUp() override {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return;
#endif
    GTEST_SKIP() << "this CPU has no AVX2";
  }
};

/// The shapes end within a strip, a list of columns, and a strip's rows.
TEST_F(SparseProduct, IsExact) {
  for (const auto& [rows, height, width] : {std::array<std::size_t, 3>{64, 5, 64}, {129, 257, 127}, {300, 3, 190}}) {
    for (const bool add : {false, true}) {
      Grid dy(rows, height, 90);
      Grid x(rows, width, 10);
      Grid found(height, width, 0);
      Grid expected(height, width, 0);
      for (std::size_t m = 0; m < height; ++m) {
        for (std::size_t n = 0; n < width; ++n) {
          if (!add) expected.at(m, n) = 0;
          for (std::size_t k = 0; k < rows; ++k) expected.at(m, n) += dy.at(k, m) * x.at(k, n);
        }
      }
      ASSERT_TRUE(try_sparse_product(dy.in(), x.in(), found.out(), add));
      EXPECT_TRUE(found.values() == expected.values()) << height << " × " << width << ", add " << add;
    }
  }
}

TEST_F(SparseProduct, LeavesDenseFactorsToTheGemm) {
  const Grid factor(128, 64, 10);
  EXPECT_FALSE(try_sparse_product(factor.in(), factor.in(), Grid(64, 64, 0).out(), false));
}

/// A loss scaler looks for them.
TEST_F(SparseProduct, LosesNoNanOrInfinity) {
  for (const float odd : {NAN, INFINITY, -INFINITY}) {
    Grid dy(128, 64, 100);
    Grid x(128, 64, 0);
    Grid out(64, 64, 0);
    dy.at(5, 6) = odd;
    ASSERT_TRUE(try_sparse_product(dy.in(), x.in(), out.out(), false));
    EXPECT_FALSE(std::isfinite(out.at(6, 0)));
    x.at(127, 63) = odd;
    EXPECT_FALSE(try_sparse_product(dy.in(), x.in(), out.out(), false));
  }
}

}  // namespace
}  // namespace poseidon::test
