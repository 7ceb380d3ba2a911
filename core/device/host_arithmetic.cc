#include <algorithm>
#include <vector>

#include "core/device/arithmetic.h"
#include "core/math/combine.h"
#include "core/math/default_rounding.h"

namespace poseidon {
namespace {

/// All threads share it.
class HostArithmetic final : public Arithmetic {
 public:
  explicit HostArithmetic(bool is_for_tasks) : is_for_tasks_(is_for_tasks) {}

  [[nodiscard]] std::size_t batch_values() const override { return coded_run_values; }

  std::span<float> scratch(std::size_t count) override {
    thread_local std::vector<float> callers;
    thread_local std::vector<float> tasks;
    std::vector<float>& values = is_for_tasks_ ? tasks : callers;
    values.resize(std::max(values.size(), count));
    return std::span(values).first(count);
  }

  void zero(Bytes bytes) override { zero_out(bytes); }

  void convert(const ConstTensor& from, const Tensor& to, double scale) override {
    const DefaultRounding rounding;
    poseidon::convert(from.dtype, from.data, to.dtype, to.data, from.count(), scale);
  }

  void apply(SplitAction action, std::span<const Split> splits, std::span<double> results) override {
    for (std::size_t index = 0; index < splits.size(); ++index) {
      const double result = poseidon::apply(action, splits[index]);
      if (!results.empty()) results[index] = result;
    }
  }

  void quantise(Fit fit, std::uint32_t salt, std::span<const RunToCode> runs) override {
    for (const auto& [bits, values, code] : runs) poseidon::quantise(bits, fit, salt, values, code);
  }

  void add_dequantised(float weight, std::span<const RunToDecode> runs) override {
    for (const auto& [bits, values, code] : runs) poseidon::add_dequantised(bits, code, weight, values);
  }

  void carry_error(ConstBytes own, std::span<const float> fresh, std::span<float> error) override {
    poseidon::carry_error(own, fresh, error);
  }

  Task finish() override { co_return; }
  void finish_alone(double /*patience_s*/) override {}

 private:
  bool is_for_tasks_;
};

}  // namespace

Arithmetic& host_arithmetic(bool is_for_tasks) {
  // They last as long as the host's device.
  static auto* const callers = new HostArithmetic(/*is_for_tasks=*/false);
  static auto* const tasks = new HostArithmetic(/*is_for_tasks=*/true);
  return is_for_tasks ? *tasks : *callers;
}

}  // namespace poseidon
