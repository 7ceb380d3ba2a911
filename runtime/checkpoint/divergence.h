// Tells a model whose training has diverged from one that holds infinities on purpose.
#pragma once

#include <poseidon/checkpoint.h>

#include <optional>
#include <set>
#include <string>

namespace poseidon {

class DivergenceCheck {
 public:
  /// Takes what `CheckpointFolder::resume` does. A tensor without data counts as finite.
  DivergenceCheck(const NamedTensors& start, std::set<std::string> buffers);

  /// The name of a tensor that shows it, if the model has diverged.
  [[nodiscard]] std::optional<std::string> find(const NamedTensors& model) const;

 private:
  [[nodiscard]] bool is_sound(const std::string& name, const ConstTensor& tensor) const;

  std::set<std::string> buffers_;
  std::set<std::string> exempt_;
};

}  // namespace poseidon
