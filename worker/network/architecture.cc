#include "worker/network/architecture.h"

#include <algorithm>
#include <utility>

#include "worker/base/fail.h"

namespace worker {
namespace {

constexpr std::int64_t max_parameters = 1'000'000'000;
constexpr std::int64_t max_outputs_per_sample = 100'000'000;

Extent slide_kernel(const LayerSpec& spec, Extent input, std::int64_t channels) {
  if (spec.kernel > std::min(input.height, input.width) + 2 * spec.padding) {
    fail("{}: a kernel of {} does not fit the layer's {} x {} input with padding {}", spec.origin, spec.kernel,
         input.height, input.width, spec.padding);
  }
  const auto positions = [&](std::int64_t side) { return (side + 2 * spec.padding - spec.kernel) / spec.stride + 1; };
  return {channels, positions(input.height), positions(input.width)};
}

FittedLayer fit_layer(const LayerSpec& spec, Extent input, bool flat) {
  if (flat && (spec.type == LayerType::conv || spec.type == LayerType::max_pool)) {
    fail("{}: this layer needs an image, but gets a vector of {} values; move it before the flatten layer", spec.origin,
         input.size());
  }
  if (!flat && spec.type == LayerType::linear) {
    fail("{}: a linear layer needs a vector, but gets a {} x {} x {} image; put a flatten layer before it", spec.origin,
         input.channels, input.height, input.width);
  }
  switch (spec.type) {
    case LayerType::conv:
      return {spec,
              input,
              slide_kernel(spec, input, spec.outputs),
              {spec.outputs, input.channels, spec.kernel, spec.kernel}};
    case LayerType::max_pool:
      return {spec, input, slide_kernel(spec, input, input.channels), {}};
    case LayerType::flatten:
      return {spec, input, {input.size()}, {}};
    case LayerType::linear:
      return {spec, input, {spec.outputs}, {spec.outputs, input.size()}};
    case LayerType::relu:
      break;
  }
  return {spec, input, input, {}};
}

}  // namespace

Architecture fit(const std::vector<LayerSpec>& specs, Extent image) {
  Architecture model{.layers = {}, .activations_per_sample = image.size()};
  bool flat = false;
  for (const LayerSpec& spec : specs) {
    FittedLayer layer = fit_layer(spec, model.layers.empty() ? image : model.layers.back().output, flat);
    flat = flat || spec.type == LayerType::flatten;

    if (!layer.weight_shape.empty()) {
      std::int64_t weights = 1;
      for (const std::int64_t extent : layer.weight_shape) weights *= extent;
      model.parameter_count += weights + spec.outputs;
    }
    if (model.parameter_count > max_parameters) {
      fail("{}: this layer brings the model to {} parameters, and the limit is {}", spec.origin, model.parameter_count,
           max_parameters);
    }
    if (layer.output.size() > max_outputs_per_sample) {
      fail("{}: this layer gives {} values a sample, and the limit is {}", spec.origin, layer.output.size(),
           max_outputs_per_sample);
    }
    if (spec.type != LayerType::relu) model.activations_per_sample += layer.output.size();
    model.layers.push_back(std::move(layer));
  }
  if (!flat || model.parameter_count == 0) {
    fail("{}: the model must end in one trained score a class; add a flatten layer, then a linear one",
         specs.back().origin);
  }
  return model;
}

}  // namespace worker
