#include "runtime/job/agreement.h"

#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "core/base/serialize.h"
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

/// All that must be equal on the workers, in the words of the error.
std::string signature(const Parameter& parameter) {
  std::string text = fmt::format("'{}' {}", parameter.name, describe(parameter.weights));
  if (parameter.factors == FactorKind::linear) text += " with a linear layer's factors";
  if (parameter.factors == FactorKind::embedding) text += " with an embedding's factors";
  if (parameter.factors == FactorKind::sparse) text += " with a sparse gradient";
  if (parameter.weights.data == nullptr && parameter.weights.count() > 0) text += " without weights";
  return text;
}

}  // namespace

void require_equal_values(const Job& job, Collectives& collectives, const std::string& subject,
                          const NamedValues& mine) {
  const std::vector<ByteString> all =
      collectives.allgather_bytes("the comparison of the workers' " + subject, serialize(mine));
  const auto other = std::ranges::find_if(all, [&](const ByteString& each) { return each != all.front(); });
  if (other == all.end()) return;
  const auto chiefs = deserialize<NamedValues>(all.front());
  const auto theirs = deserialize<NamedValues>(*other);
  const auto [expected, found] = std::ranges::mismatch(chiefs, theirs);
  const std::string& name = expected != chiefs.end() ? expected->first : found->first;
  throw Error(fmt::format("the workers' {} differ: {} is {} for {}, and {} for {}", subject, name,
                          expected != chiefs.end() ? expected->second : "missing", job.worker_name(0),
                          found != theirs.end() && found->first == name ? found->second : "missing",
                          job.worker_name(static_cast<int>(other - all.begin()))));
}

std::vector<Layer> agree_on_model(const Job& job, Collectives& collectives, Device& device,
                                  const std::vector<Parameter>& parameters) {
  collectives.check([&] {
    std::set<std::string_view> names;
    for (const Parameter& parameter : parameters) {
      check_parameter(device, parameter);
      if (!names.insert(parameter.name).second)
        throw Error(fmt::format("two parameters are named '{}'", parameter.name));
    }
  });
  std::vector<Layer> layers;
  NamedValues signatures;
  ByteString rows;
  for (const Parameter& parameter : parameters) {
    signatures.emplace_back(fmt::format("parameter {}", layers.size()), signature(parameter));
    layers.push_back({parameter.name, parameter.weights, parameter.factors});
    write(rows, parameter.rows);
  }
  const std::vector<ByteString> everyones_rows = collectives.allgather_bytes("add_model()", rows);
  require_equal_values(job, collectives, "models", signatures);
  for (const ByteString& payload : everyones_rows) {
    ByteReader theirs(payload);
    for (Layer& layer : layers) {
      const auto count = theirs.read<std::int64_t>();
      layer.most_rows = std::max(layer.most_rows, count);
      layer.total_rows += count;
    }
  }
  return layers;
}

}  // namespace poseidon
