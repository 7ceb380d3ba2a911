#include "runtime/job/agreement.h"

#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "core/math/tensor_view.h"

namespace poseidon {
namespace {

constexpr std::int64_t row_limit = std::int64_t{1} << 40;

void check_parameter(Device& device, const Parameter& parameter) {
  const std::string what = fmt::format("the parameter '{}'", parameter.name);
  const Tensor& weights = parameter.weights;
  check_shape(weights, what);
  if (weights.data != nullptr) {
    check_tensor(weights, what);
    device.check_holds(weights, what);
  }
  if (!is_floating(weights.dtype)) throw Error(fmt::format("{} is {}, which has no gradient", what, describe(weights)));
  if (parameter.factors != FactorKind::none && weights.shape.size() != 2) {
    throw Error(fmt::format("{} is {}, but only a matrix has factors", what, describe(weights)));
  }
  if (parameter.rows < 0 || parameter.rows > row_limit) {
    throw Error(fmt::format("{} cannot have {} rows", what, parameter.rows));
  }
}

/// What one worker expects of a layer's factors and gradient.
struct ExpectedFactors {
  std::int64_t rows = 0;
  DType type = DType::float32;
  bool allow_tf32 = false;
  bool fits_16_bits = false;

  static auto fields(auto& self) { return std::tie(self.rows, self.type, self.allow_tf32, self.fits_16_bits); }

  /// The plan goes by the dearest of the workers' factors.
  void add_to(Layer& layer) const {
    layer.fits_16_bits |= fits_16_bits;  // Another worker may have had no gradient to look at.
    if (rows == 0) return;
    const bool is_first = layer.total_rows == 0;
    if (is_first || size_of(type) > size_of(layer.factor_type())) layer.expected_factor_type = type;
    layer.allow_tf32 = allow_tf32 && (is_first || layer.allow_tf32);
    layer.most_rows = std::max(layer.most_rows, rows);
    layer.total_rows += rows;
  }
};

/// All that must be equal on the workers, in the words of the error.
std::string signature(const Parameter& parameter) {
  std::string text = fmt::format("'{}' {}", parameter.name, describe(parameter.weights));
  if (parameter.factors == FactorKind::linear) text += " with a linear layer's factors";
  if (parameter.factors == FactorKind::embedding) text += " with an embedding's factors";
  if (parameter.factors == FactorKind::tied) text += " with a tied weight's factors";
  if (parameter.factors == FactorKind::sparse) text += " with a sparse gradient";
  if (parameter.stays_exact) text += " that stays exact";
  if (parameter.weights.data == nullptr && parameter.weights.count() > 0) text += " without weights";
  return text;
}

}  // namespace

void require_equal_values(Job& job, const std::string& subject, const NamedValues& mine) {
  const auto all = job.collectives().allgather_values("the comparison of the workers' " + subject, mine);
  const NamedValues& chiefs = all.front();
  const auto other = std::ranges::find_if(all, [&](const NamedValues& each) { return each != chiefs; });
  if (other == all.end()) return;
  const auto [expected, found] = std::ranges::mismatch(chiefs, *other);
  const bool is_extra =
      expected == chiefs.end() ||
      (found != other->end() && std::ranges::count(chiefs, found->first, &NamedValues::value_type::first) == 0);
  const std::string& name = is_extra ? found->first : expected->first;
  throw Error(fmt::format("the workers' {} differ: {} is {} for {}, and {} for {}", subject, name,
                          is_extra ? "missing" : expected->second, job.worker_name(0),
                          found != other->end() && found->first == name ? found->second : "missing",
                          job.worker_name(static_cast<int>(other - all.begin()))));
}

std::vector<Layer> agree_on_model(Job& job, Device& device, const std::vector<Parameter>& parameters) {
  job.collectives().check([&] {
    std::set<std::string_view> names;
    for (const Parameter& parameter : parameters) {
      check_parameter(device, parameter);
      if (!names.insert(parameter.name).second)
        throw Error(fmt::format("two parameters are named '{}'", parameter.name));
    }
  });
  std::vector<Layer> layers;
  NamedValues signatures;
  std::vector<ExpectedFactors> expected;
  std::size_t earlier_bytes = 0;
  for (const Parameter& parameter : parameters) {
    signatures.emplace_back(fmt::format("parameter {}", layers.size()), signature(parameter));
    layers.push_back({parameter.name, parameter.weights, parameter.factors, 0, 0, parameter.why_no_factors});
    layers.back().stays_exact = parameter.stays_exact;
    layers.back().earlier_bytes = std::exchange(earlier_bytes, earlier_bytes + parameter.weights.size_bytes());
    expected.push_back({parameter.rows, parameter.factor_type.value_or(parameter.weights.dtype), parameter.allow_tf32,
                        parameter.fits_16_bits});
  }
  const auto everyones = job.collectives().allgather_values("add_model()", expected);
  require_equal_values(job, "models", signatures);
  for (const std::vector<ExpectedFactors>& theirs : everyones) {
    for (std::size_t index = 0; index < layers.size(); ++index) theirs[index].add_to(layers[index]);
  }
  return layers;
}

}  // namespace poseidon
