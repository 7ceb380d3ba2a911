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
  weights.data == nullptr ? check_shape(weights, what) : check_tensor(weights, what);
  if (weights.data != nullptr) device.check_holds(weights, what);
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

struct Entry {
  std::string_view signature = "missing";
  std::int64_t rows = 0;
};

Entry next_entry(NoteReader& reader) {
  return reader.empty() ? Entry{} : Entry{text_of(reader.read_bytes()), reader.read<std::int64_t>()};
}

}  // namespace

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
  Note mine;
  for (const Parameter& parameter : parameters) {
    layers.push_back({parameter.name, parameter.weights, parameter.factors});
    write_bytes(mine, bytes_of(signature(parameter)));
    write(mine, parameter.rows);
  }

  const std::vector<Note> notes = collectives.share("add_model()", mine);
  for (int worker = 0; worker < job.workers().size(); ++worker) {
    NoteReader chiefs(notes.front());
    NoteReader theirs(notes[worker]);
    for (std::size_t index = 0; !chiefs.empty() || !theirs.empty(); ++index) {
      const Entry expected = next_entry(chiefs);
      const Entry found = next_entry(theirs);
      if (found.signature != expected.signature) {
        throw Error(fmt::format("the workers' models differ: parameter {} is {} for {}, and {} for {}", index,
                                expected.signature, job.worker_name(0), found.signature, job.worker_name(worker)));
      }
      if (index >= layers.size()) continue;  // This worker's own turn will throw.
      layers[index].most_rows = std::max(layers[index].most_rows, found.rows);
      layers[index].total_rows += found.rows;
    }
  }
  return layers;
}

}  // namespace poseidon
