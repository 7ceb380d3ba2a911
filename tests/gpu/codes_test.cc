// The kernels of compression give the host's bits.
#include <cmath>

#include "core/math/combine.h"
#include "tests/gpu/on_gpu.h"

namespace poseidon::test {
namespace {

class GpuCodes : public OnGpu {
 protected:
  /// Every block has a size of its own. Some are zeros, some too small for a code, and some have an outlier.
  Values draw(std::int64_t count, DType dtype = DType::float32) {
    constexpr double sizes[] = {1, 1e-3, 0, 1e-36, 1e-42, 3e4, 1e-28};
    std::vector<double> values = Values::random(DType::float32, {count}, generator).doubles();
    for (std::size_t i = 0; i < values.size(); ++i) values[i] *= sizes[i / 256 % 7] * (i % 999 == 5 ? 1e3 : 1);
    return Values::repeated(dtype, {count}, values);
  }

  static std::span<float> floats(const Tensor& tensor) { return {static_cast<float*>(tensor.data), tensor.count()}; }

  /// One NaN is as good as another.
  void expect_bits(const Tensor& on_gpu, const Values& expected) {
    const std::vector<double> found = get(on_gpu).doubles();
    std::size_t differences = 0;
    for (std::size_t i = 0; const double value : expected.doubles()) {
      const bool is_same = std::bit_cast<std::uint64_t>(value) == std::bit_cast<std::uint64_t>(found[i]);
      differences += is_same || (std::isnan(value) && std::isnan(found[i])) ? 0 : 1;
      ++i;
    }
    EXPECT_EQ(differences, 0);
  }
};

TEST_F(GpuCodes, CodeAndDecodeAsTheHostDoes) {
  for (const Fit fit : {Fit::closest, Fit::unbiased}) {
    std::vector<Values> values;
    std::vector<Tensor> values_on_gpu;
    std::vector<RunToCode> runs;
    // There are more runs than one kernel takes.
    for (int number = 0; number < 104; ++number) {
      Values& each = values.emplace_back(draw(number < 8 ? 3000 + 128 * number : number - 7));
      if (number < 8) floats(each.view())[2048 + number] = number < 4 ? NAN : INFINITY;
      const int bits = 1 << number % 4;
      const Tensor& on_gpu = values_on_gpu.emplace_back(put(each));
      runs.push_back({bits, floats(on_gpu), put(ByteString(quantised_bytes(bits, on_gpu.count())), number % 3)});
    }
    driver->quantise(fit, /*salt=*/5, runs, Queue::work);
    for (std::size_t number = 0; const auto& [bits, on_gpu, code_on_gpu] : runs) {
      SCOPED_TRACE(number);
      ByteString code(code_on_gpu.size());
      const std::span<float> on_host = floats(values[number].view());
      quantise(bits, fit, /*salt=*/5, on_host, code);
      expect_bits(values_on_gpu[number], values[number]);
      Values found = get({code_on_gpu.data(), DType::uint8, {std::ssize(code)}});
      EXPECT_TRUE(text_of(bytes_of(found.view())) == text_of(code));

      driver->add_dequantised(0.3F, std::array{RunToDecode{bits, on_gpu, code_on_gpu}}, Queue::work);
      add_dequantised(bits, code, 0.3F, on_host);
      expect_bits(values_on_gpu[number], values[number]);
      ++number;
    }
  }
}

TEST_F(GpuCodes, CutTheCarriedErrorDownAsTheHostDoes) {
  constexpr std::int64_t count = 3 * coded_run_values + 77;
  for (const bool has_own : {true, false}) {
    // In the first run the error is the smaller, and in the second there are only zeros.
    Values fresh = draw(count);
    Values error = draw(count);
    for (std::size_t i = 0; float& value : floats(fresh.view())) {
      value *= std::array{2.0F, 0.0F, 0.1F, 0.5F}[i++ / coded_run_values];
    }
    for (float& value : floats(fresh.view()).subspan(coded_run_values, coded_run_values)) value = 0;
    const ConstBytes own = has_own ? bytes_of(fresh.view()) : Bytes();
    const Tensor fresh_on_gpu = put(fresh);
    const Tensor error_on_gpu = put(error);
    driver->carry_error(bytes_of(fresh_on_gpu).first(own.size()), floats(fresh_on_gpu), floats(error_on_gpu),
                        Queue::work);
    carry_error(own, floats(fresh.view()), floats(error.view()));
    expect_bits(error_on_gpu, error);
    EXPECT_EQ(squared_length(floats(error.view()).subspan(coded_run_values, coded_run_values)) > 0, has_own);
  }
}

TEST_F(GpuCodes, TreatSplitWeightsAsTheHostDoes) {
  using enum SplitAction;
  constexpr std::int64_t count = 1001;
  for (const DType dtype : {DType::float32, DType::float16, DType::bfloat16}) {
    for (const SplitAction action : {measure, measure_shown, probe, add_update, take_write, add_write, write, merge}) {
      SCOPED_TRACE(static_cast<int>(action));
      std::array parts{Values::random(dtype, {count}, generator), draw(count), draw(count, DType::bfloat16)};
      const std::array on_gpu{put(parts[0]), put(parts[1]), put(parts[2])};
      const auto split_of = [&](const Tensor& values, const Tensor& shared, const Tensor& lead) {
        return Split{values.data, dtype, 1.3F, floats(shared).data(), lead.data, count};
      };
      const Tensor results = put(Values::filled(DType::float64, {2}, NAN));
      driver->apply(action, std::array{Split{}, split_of(on_gpu[0], on_gpu[1], on_gpu[2])},
                    static_cast<double*>(results.data), Queue::work);
      const double expected = apply(action, split_of(parts[0].view(), parts[1].view(), parts[2].view()));
      for (std::size_t part = 0; part < parts.size(); ++part) expect_bits(on_gpu[part], parts[part]);
      EXPECT_EQ(get(results).doubles()[0], 0);
      EXPECT_NEAR(get(results).doubles()[1], expected, 1e-9 * std::abs(expected));
    }
  }
}

}  // namespace
}  // namespace poseidon::test
