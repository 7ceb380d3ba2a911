// A model's layers and their shapes. Nothing here allocates weights, so a bad model is refused cheaply.
#pragma once

#include <poseidon/poseidon.h>

#include <cstdint>
#include <string>
#include <vector>

#include "worker/base/extent.h"

namespace worker {

enum class LayerType : std::uint8_t { conv, max_pool, relu, flatten, linear };

struct LayerSpec {
  LayerType type = LayerType::relu;
  std::int64_t outputs = 0;  ///< Of a linear layer, or a convolution's channels.
  std::int64_t kernel = 0;
  std::int64_t stride = 0;
  std::int64_t padding = 0;
  std::string origin = {};  ///< The file and line, for messages.
  std::string text = {};    ///< The type and every key in one spelling, to compare between workers.
};

struct FittedLayer {
  LayerSpec spec;
  Extent input;
  Extent output;
  poseidon::Shape weight_shape;  ///< PyTorch's. Empty for a layer without weights.
};

struct Architecture {
  std::vector<FittedLayer> layers;
  std::int64_t parameter_count = 0;
  std::int64_t activations_per_sample = 0;

  [[nodiscard]] std::int64_t classes() const { return layers.back().output.channels; }
};

/// Carries the image's shape through at least one layer. Throws where one does not fit, or the model is too large.
Architecture fit(const std::vector<LayerSpec>& specs, Extent image);

/// Reads "cnn", "mlp" or a TOML file. Throws with the file, the line and the cause.
std::vector<LayerSpec> read_model(const std::string& name_or_path);

}  // namespace worker
