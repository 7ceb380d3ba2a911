// Tensors that own their memory, and the float64 arithmetic that the tests take as the truth.
#pragma once

#include <poseidon/gradient.h>

#include <cmath>
#include <random>
#include <string>
#include <vector>

#include "core/math/combine.h"

namespace poseidon::test {

class Values {
 public:
  Values(DType dtype, Shape shape)
      : view_(nullptr, dtype, std::move(shape)), memory_(view_.size_bytes() + 2 * sizeof(double), '\0') {}

  /// Floating-point values, rounded to the type.
  Values(DType dtype, Shape shape, const std::vector<double>& values) : Values(dtype, std::move(shape)) {
    convert(DType::float64, values.data(), dtype, memory_.data(), view_.count());
  }

  static Values repeated(DType dtype, const Shape& shape, const std::vector<double>& period) {
    Values result(dtype, shape);
    const std::size_t count = result.view_.count();
    auto* const bytes = reinterpret_cast<std::byte*>(result.memory_.data());
    convert(DType::float64, period.data(), dtype, bytes, std::min(period.size(), count));
    for (std::size_t done = period.size(); done < count; done *= 2) {
      std::memcpy(bytes + done * size_of(dtype), bytes, std::min(done, count - done) * size_of(dtype));
    }
    return result;
  }

  static Values filled(DType dtype, const Shape& shape, double value) { return repeated(dtype, shape, {value}); }

  static Values random(DType dtype, const Shape& shape, std::mt19937_64& generator) {
    std::vector<double> values(Tensor(nullptr, dtype, shape).count());
    for (double& value : values) value = std::uniform_real_distribution(-1.0, 1.0)(generator);
    return {dtype, shape, values};
  }

  static Values indices(DType dtype, std::int64_t count, std::int64_t bound, std::mt19937_64& generator) {
    Values result(dtype, {count});
    for (std::int64_t i = 0; i < count; ++i) {
      const auto index = static_cast<std::int32_t>(generator() % bound);
      if (dtype == DType::int32) static_cast<std::int32_t*>(result.view().data)[i] = index;
      if (dtype == DType::int64) static_cast<std::int64_t*>(result.view().data)[i] = index;
    }
    return result;
  }

  [[nodiscard]] Tensor view() { return {memory_.data(), view_.dtype, view_.shape}; }
  [[nodiscard]] ConstTensor view() const { return {memory_.data(), view_.dtype, view_.shape}; }

  [[nodiscard]] std::vector<double> doubles() const {
    std::vector<double> values(view_.count());
    const void* data = memory_.data();
    for (std::size_t i = 0; i < values.size(); ++i) {
      if (view_.dtype == DType::int32) values[i] = static_cast<const std::int32_t*>(data)[i];
      if (view_.dtype == DType::int64) values[i] = static_cast<double>(static_cast<const std::int64_t*>(data)[i]);
    }
    const bool is_index = view_.dtype == DType::int32 || view_.dtype == DType::int64;
    if (!is_index) convert(view_.dtype, data, DType::float64, values.data(), values.size());
    return values;
  }

 private:
  Tensor view_;
  std::string
      memory_;  ///< Too long to lie within the string, and so aligned. A vector would be cleared by a slow loop.
};

/// A sum in float64, with the sum of its terms' magnitudes, to which rounding errors are proportional.
class Reference {
 public:
  explicit Reference(std::size_t count) : sum_(count), magnitude_(count) {}

  void add_dense(const Values& dense, double scale) {
    const std::vector<double> values = dense.doubles();
    for (std::size_t i = 0; i < values.size(); ++i) add(i, scale * values[i]);
  }

  void add_factors(FactorKind kind, const Shape& weight, const Values& input, const Values& output, double scale) {
    const std::vector<double> x = input.doubles();
    const std::vector<double> dy = output.doubles();
    const std::int64_t height = weight[0];
    const std::int64_t width = weight[1];
    for (std::int64_t k = 0; k < input.view().shape[0]; ++k) {
      for (std::int64_t n = 0; kind == FactorKind::embedding && n < width; ++n) {
        add(static_cast<std::int64_t>(x[k]) * width + n, scale * dy[k * width + n]);
      }
      for (std::int64_t m = 0; kind == FactorKind::linear && m < height; ++m) {
        for (std::int64_t n = 0; n < width; ++n) add(m * width + n, scale * dy[k * height + m] * x[k * width + n]);
      }
    }
  }

  /// The largest error, in units of what rounding to the type explains. A right result gives at most 1.
  [[nodiscard]] double error_of(const Values& result) const {
    const DType dtype = result.view().dtype;
    const double relative = dtype == DType::float64   ? 0x1p-48
                            : dtype == DType::float32 ? 0x1p-20
                            : dtype == DType::float16 ? 0x1p-10
                                                      : 0x1p-7;
    const double absolute = dtype == DType::float16 ? 0x1p-23 : 1e-30;
    const std::vector<double> values = result.doubles();
    double worst = 0;
    for (std::size_t i = 0; i < values.size(); ++i) {
      const double error = std::abs(values[i] - sum_[i]) / (relative * magnitude_[i] + absolute);
      if (std::isnan(error)) return INFINITY;
      worst = std::max(worst, error);
    }
    return worst;
  }

 private:
  void add(std::size_t index, double term) {
    sum_[index] += term;
    magnitude_[index] += std::abs(term);
  }

  std::vector<double> sum_;
  std::vector<double> magnitude_;
};

}  // namespace poseidon::test
