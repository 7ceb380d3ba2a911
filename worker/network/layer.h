// A layer's computations, and the layers that there are.
#pragma once

#include <cstdint>
#include <memory>

#include "worker/network/architecture.h"

namespace worker {

/// Some values, and the loss's gradient with respect to them.
struct Port {
  float* values = nullptr;
  float* gradient = nullptr;
};

/// The memory that a layer works on, for all its life. Activations are NHWC; parameters have PyTorch's layout.
struct Wiring {
  std::int64_t batch = 0;
  Port input;
  Port output;
  Port weight = {};
  Port bias = {};
};

class Layer {
 public:
  virtual ~Layer() = default;

  virtual void forward() = 0;
  /// Writes the parameters' gradients, except a linear weight's, which the runtime forms from its factors.
  virtual void backward_parameters() {}
  /// Writes that one too, for a worker that updates its own weights.
  virtual void multiply_factors() {}
  virtual void backward_input() = 0;
};

std::unique_ptr<Layer> make_linear(const FittedLayer& layer, const Wiring& wiring);
std::unique_ptr<Layer> make_conv(const FittedLayer& layer, const Wiring& wiring);
std::unique_ptr<Layer> make_max_pool(const FittedLayer& layer, const Wiring& wiring);
/// Works in place too.
std::unique_ptr<Layer> make_relu(const FittedLayer& layer, const Wiring& wiring);
/// Orders the values as PyTorch does: by channel, then row, then column.
std::unique_ptr<Layer> make_flatten(const FittedLayer& layer, const Wiring& wiring);
/// Forward only, since the loss and its gradient follow from the probabilities.
std::unique_ptr<Layer> make_softmax(std::int64_t classes, const Wiring& wiring);

}  // namespace worker
