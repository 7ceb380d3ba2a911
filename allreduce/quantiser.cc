// Error feedback. A worker weights its values, adds what it has rounded away before, and codes the sum. The owner of a
// run adds its own values as they are, so its part of the error is free for what the code of the mean rounds away.
#include "core/code/quantiser.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "allreduce/coders.h"
#include "core/math/default_rounding.h"

namespace poseidon {
namespace {

class Quantiser final : public Coder {
 public:
  Quantiser(const Communicator& workers, const Round& round, Tensor values, int bits, std::span<float> error)
      : workers_(workers), round_(round), values_(std::move(values)), bits_(bits), error_(error) {}

  [[nodiscard]] std::size_t most_bytes(std::size_t count) const override { return quantised_bytes(bits_, count); }

  std::size_t encode(Range range, Bytes code) override { return encode_sum(range, {}, code); }

  void take_mean(Range range, std::span<const ConstBytes> codes) override {
    with_sum(range, /*own_weight=*/0, codes, [&](std::span<float> mean) {
      convert(DType::float32, mean.data(), values_.dtype, bytes_of(values_, range).data(), mean.size());
    });
  }

  std::size_t encode_mean(Range range, std::span<const ConstBytes> codes, Bytes code) override {
    const std::size_t used = encode_sum(range, codes, code);
    decode_mean(range, code.first(used));
    return used;
  }

  void decode_mean(Range range, ConstBytes code) override { take_mean(range, {&code, 1}); }

 private:
  template <class Use>
  void with_sum(Range range, double own_weight, std::span<const ConstBytes> codes, Use use) {
    const DefaultRounding rounding;
    // Not from the transport's spare buffers, which would then all grow from the size of a code to this one.
    thread_local std::vector<float> scratch;
    scratch.resize(std::max(scratch.size(), range.size()));
    const std::span sum = std::span(scratch).first(range.size());
    if (own_weight == 0) {
      std::ranges::fill(sum, 0.0F);
    } else {
      convert(values_.dtype, bytes_of(values_, range).data(), DType::float32, sum.data(), sum.size(), own_weight);
    }
    for (const ConstBytes code : codes) {
      if (!code.empty()) add_dequantised(bits_, code, 1, sum);
    }
    use(sum);
  }

  std::size_t encode_sum(Range range, std::span<const ConstBytes> codes, Bytes code) {
    const std::span<float> error = error_.subspan(range.begin, range.size());
    const double weight = round_.weights[workers_.me()] / round_.divisor;
    const auto is_zero = [](std::byte each) { return each == std::byte{0}; };
    const bool has_zeros = weight != 0 && std::ranges::all_of(bytes_of(values_, range), is_zero);
    with_sum(range, weight, codes, [&](std::span<float> fresh) {
      // An error never outweighs the gradient that carries it. A larger one comes from a spike that the program has
      // clipped or skipped, or from before a fall of its loss scale, and would drown the next gradients. Zeros, as
      // in the unused rows of a table, say nothing of that.
      const double room = squared_length(fresh);
      const double owed = squared_length(error);
      const std::array terms{Term{std::as_bytes(fresh).data()},
                             Term{std::as_bytes(error).data(), owed > room && !has_zeros ? std::sqrt(room / owed) : 1}};
      combine(Operation::sum, DType::float32, terms, 1, std::as_writable_bytes(error));
    });
    quantise(bits_, Fit::unbiased, workers_.me(), error, code);
    return most_bytes(range.size());
  }

  const Communicator& workers_;
  const Round& round_;
  Tensor values_;
  int bits_;
  std::span<float> error_;
};

}  // namespace

std::unique_ptr<Coder> make_quantiser(const Communicator& workers, const Round& round, Tensor values, int bits,
                                      std::span<float> error) {
  return std::make_unique<Quantiser>(workers, round, std::move(values), bits, error);
}

}  // namespace poseidon
