// Error feedback. A worker weights its values, adds what it has rounded away before, and codes the sum. The owner of a
// run adds its own values as they are, so its part of the error is free for what the code of the mean rounds away.
#include <algorithm>
#include <vector>

#include "allreduce/coders.h"

namespace poseidon {
namespace {

class Quantiser final : public Coder {
 public:
  Quantiser(const Communicator& workers, const Round& round, Arithmetic& arithmetic, Tensor values, int bits,
            std::span<float> error)
      : workers_(workers),
        round_(round),
        arithmetic_(arithmetic),
        values_(std::move(values)),
        bits_(bits),
        error_(error) {}

  [[nodiscard]] std::size_t message_values() const override { return arithmetic_.batch_values(); }

  [[nodiscard]] std::size_t most_bytes(std::size_t count) const override {
    const std::size_t rest = count % coded_run_values;
    return count / coded_run_values * quantised_bytes(bits_, coded_run_values) +
           (rest > 0 ? quantised_bytes(bits_, rest) : 0);
  }

  std::size_t encode(Range range, Bytes code) override { return encode_mean(range, {}, code); }

  void take_mean(Range range, std::span<const ConstBytes> codes) override {
    arithmetic_.convert(flat_tensor(sum_of(range, /*own_weight=*/0, codes)), own_values(range), 1);
  }

  std::size_t encode_mean(Range range, std::span<const ConstBytes> codes, Bytes code) override {
    const std::span<float> error = error_.subspan(range.begin, range.size());
    const double weight = round_.weights[workers_.me()] / round_.divisor;
    arithmetic_.carry_error(weight != 0 ? bytes_of(values_, range) : Bytes(), sum_of(range, weight, codes), error);
    arithmetic_.quantise(Fit::unbiased, workers_.me(), runs_of(error, code));
    return most_bytes(range.size());
  }

  void keep_mean(Range range, ConstBytes code) override { decode_mean(range, code); }
  void decode_mean(Range range, ConstBytes code) override { take_mean(range, {&code, 1}); }
  Task finish() override { return arithmetic_.finish(); }

 private:
  [[nodiscard]] Tensor own_values(Range range) const {
    return {bytes_of(values_, range).data(), values_.dtype, {static_cast<std::int64_t>(range.size())}};
  }

  template <class Code>
  [[nodiscard]] std::vector<CodedRun<Code>> runs_of(std::span<float> values, Code code) const {
    std::vector<CodedRun<Code>> runs;
    for (std::size_t begin = 0; begin < values.size(); begin += coded_run_values) {
      const std::size_t count = std::min(coded_run_values, values.size() - begin);
      runs.push_back({bits_, values.subspan(begin, count), code.subspan(most_bytes(begin), most_bytes(count))});
    }
    return runs;
  }

  std::span<float> sum_of(Range range, double own_weight, std::span<const ConstBytes> codes) {
    const std::span<float> sum = arithmetic_.scratch(range.size());
    if (own_weight == 0) arithmetic_.zero(std::as_writable_bytes(sum));
    if (own_weight != 0) arithmetic_.convert(own_values(range), flat_tensor(sum), own_weight);
    for (const ConstBytes code : codes) {
      if (!code.empty()) arithmetic_.add_dequantised(1, runs_of(sum, code));
    }
    return sum;
  }

  const Communicator& workers_;
  const Round& round_;
  Arithmetic& arithmetic_;
  Tensor values_;
  int bits_;
  std::span<float> error_;
};

}  // namespace

std::unique_ptr<Coder> make_quantiser(const Communicator& workers, const Round& round, Arithmetic& arithmetic,
                                      Tensor values, int bits, std::span<float> error) {
  return std::make_unique<Quantiser>(workers, round, arithmetic, std::move(values), bits, error);
}

}  // namespace poseidon
