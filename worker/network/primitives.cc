// The layers that are oneDNN primitives. Each is three lists of calls, bound to their memory once.
#include <oneapi/dnnl/dnnl.hpp>

#include <unordered_map>
#include <utility>
#include <vector>

#include "worker/network/layer.h"

namespace worker {
namespace {

using dnnl::algorithm;
using dnnl::memory;
using Layout = memory::format_tag;

constexpr auto training = dnnl::prop_kind::forward_training;
constexpr auto relu = algorithm::eltwise_relu_use_dst_for_bwd;

const dnnl::engine& cpu() {
  static const dnnl::engine engine(dnnl::engine::kind::cpu, 0);
  return engine;
}

// All that differs between oneDNN 2 and 3.
#if DNNL_VERSION_MAJOR >= 3
using PoolForward = dnnl::pooling_forward;
using PoolBackward = dnnl::pooling_backward;

template <class Primitive, class... Args>
auto describe(const Args&... args) {
  return typename Primitive::primitive_desc(cpu(), args...);
}
template <class Primitive, class Forward, class... Args>
auto describe_backward(const Forward& forward, const Args&... args) {
  return typename Primitive::primitive_desc(cpu(), args..., forward);
}
auto describe_relu(const memory::desc& data) {
  const auto forward = describe<dnnl::eltwise_forward>(training, relu, data, data, 0.0F, 0.0F);
  return std::pair(forward, describe_backward<dnnl::eltwise_backward>(forward, relu, data, data, data, 0.0F, 0.0F));
}
auto describe_softmax(const memory::desc& data) {
  return describe<dnnl::softmax_forward>(training, algorithm::softmax_accurate, data, data, 1);
}
#else
using PoolForward = dnnl::pooling_v2_forward;
using PoolBackward = dnnl::pooling_v2_backward;

template <class Primitive, class... Args>
auto describe(const Args&... args) {
  return typename Primitive::primitive_desc(typename Primitive::desc(args...), cpu());
}
template <class Primitive, class Forward, class... Args>
auto describe_backward(const Forward& forward, const Args&... args) {
  return typename Primitive::primitive_desc(typename Primitive::desc(args...), cpu(), forward);
}
auto describe_relu(const memory::desc& data) {
  const auto forward = describe<dnnl::eltwise_forward>(training, relu, data, 0.0F, 0.0F);
  return std::pair(forward, describe_backward<dnnl::eltwise_backward>(forward, relu, data, data, 0.0F, 0.0F));
}
auto describe_softmax(const memory::desc& data) { return describe<dnnl::softmax_forward>(training, data, 1); }
#endif

memory::desc floats(const memory::dims& shape, Layout layout) { return {shape, memory::data_type::f32, layout}; }

memory::desc images(std::int64_t batch, Extent extent, Layout layout = Layout::nhwc) {
  return floats({batch, extent.channels, extent.height, extent.width}, layout);
}

memory view(const memory::desc& layout, float* values) { return {layout, cpu(), values}; }

class Calls {
 public:
  using Arguments = std::unordered_map<int, memory>;

  void add(const dnnl::primitive_desc_base& description, Arguments arguments) {
    calls_.emplace_back(dnnl::primitive(description.get()), std::move(arguments));
  }
  void add_reorder(const memory& from, const memory& to) {
    add(dnnl::reorder::primitive_desc(from, to), {{DNNL_ARG_FROM, from}, {DNNL_ARG_TO, to}});
  }
  void run() {
    for (const auto& [primitive, arguments] : calls_) primitive.execute(stream_, arguments);
    stream_.wait();
  }

 private:
  dnnl::stream stream_{cpu()};
  std::vector<std::pair<dnnl::primitive, Arguments>> calls_;
};

struct PrimitiveLayer final : Layer {
  void forward() override { to_output.run(); }
  void backward_parameters() override { to_parameters.run(); }
  void backward_input() override { to_input.run(); }

  Calls to_output;
  Calls to_parameters;
  Calls to_input;
};

}  // namespace

std::unique_ptr<Layer> make_conv(const FittedLayer& layer, const Wiring& wiring) {
  const memory::desc x = images(wiring.batch, layer.input);
  const memory::desc y = images(wiring.batch, layer.output);
  const memory::desc bias = floats({layer.output.channels}, Layout::x);
  const memory::dims stride(2, layer.spec.stride);
  const memory::dims padding(2, layer.spec.padding);
  // Each direction chooses its own blocked layout for the weight, which is small beside the activations.
  const memory::desc plain = floats(layer.weight_shape, Layout::oihw);
  const memory::desc any = floats(layer.weight_shape, Layout::any);
  constexpr auto direct = algorithm::convolution_direct;
  auto result = std::make_unique<PrimitiveLayer>();

  const auto forward = describe<dnnl::convolution_forward>(training, direct, x, any, bias, y, stride, padding, padding);
  const memory forward_weight(forward.weights_desc(), cpu());
  result->to_output.add_reorder(view(plain, wiring.weight.values), forward_weight);
  result->to_output.add(forward, {{DNNL_ARG_SRC, view(x, wiring.input.values)},
                                  {DNNL_ARG_WEIGHTS, forward_weight},
                                  {DNNL_ARG_BIAS, view(bias, wiring.bias.values)},
                                  {DNNL_ARG_DST, view(y, wiring.output.values)}});

  const auto to_weight =
      describe_backward<dnnl::convolution_backward_weights>(forward, direct, x, any, bias, y, stride, padding, padding);
  const memory weight_gradient(to_weight.diff_weights_desc(), cpu());
  result->to_parameters.add(to_weight, {{DNNL_ARG_SRC, view(x, wiring.input.values)},
                                        {DNNL_ARG_DIFF_DST, view(y, wiring.output.gradient)},
                                        {DNNL_ARG_DIFF_WEIGHTS, weight_gradient},
                                        {DNNL_ARG_DIFF_BIAS, view(bias, wiring.bias.gradient)}});
  result->to_parameters.add_reorder(weight_gradient, view(plain, wiring.weight.gradient));

  const auto to_input =
      describe_backward<dnnl::convolution_backward_data>(forward, direct, x, any, y, stride, padding, padding);
  const memory backward_weight(to_input.weights_desc(), cpu());
  result->to_input.add_reorder(view(plain, wiring.weight.values), backward_weight);
  result->to_input.add(to_input, {{DNNL_ARG_DIFF_DST, view(y, wiring.output.gradient)},
                                  {DNNL_ARG_WEIGHTS, backward_weight},
                                  {DNNL_ARG_DIFF_SRC, view(x, wiring.input.gradient)}});
  return result;
}

std::unique_ptr<Layer> make_max_pool(const FittedLayer& layer, const Wiring& wiring) {
  const memory::desc x = images(wiring.batch, layer.input);
  const memory::desc y = images(wiring.batch, layer.output);
  const memory::dims stride(2, layer.spec.stride);
  const memory::dims kernel(2, layer.spec.kernel);
  const memory::dims dilation(2, 0);
  const memory::dims padding(2, layer.spec.padding);
  constexpr auto max = algorithm::pooling_max;
  const auto forward = describe<PoolForward>(training, max, x, y, stride, kernel, dilation, padding, padding);
  const auto backward = describe_backward<PoolBackward>(forward, max, x, y, stride, kernel, dilation, padding, padding);
  const memory winners(forward.workspace_desc(), cpu());

  auto result = std::make_unique<PrimitiveLayer>();
  result->to_output.add(forward, {{DNNL_ARG_SRC, view(x, wiring.input.values)},
                                  {DNNL_ARG_DST, view(y, wiring.output.values)},
                                  {DNNL_ARG_WORKSPACE, winners}});
  result->to_input.add(backward, {{DNNL_ARG_DIFF_DST, view(y, wiring.output.gradient)},
                                  {DNNL_ARG_DIFF_SRC, view(x, wiring.input.gradient)},
                                  {DNNL_ARG_WORKSPACE, winners}});
  return result;
}

std::unique_ptr<Layer> make_relu(const FittedLayer& layer, const Wiring& wiring) {
  const memory::desc data = floats({wiring.batch, layer.input.size()}, Layout::nc);
  const auto [forward, backward] = describe_relu(data);

  auto result = std::make_unique<PrimitiveLayer>();
  result->to_output.add(
      forward, {{DNNL_ARG_SRC, view(data, wiring.input.values)}, {DNNL_ARG_DST, view(data, wiring.output.values)}});
  result->to_input.add(backward, {{DNNL_ARG_DST, view(data, wiring.output.values)},
                                  {DNNL_ARG_DIFF_DST, view(data, wiring.output.gradient)},
                                  {DNNL_ARG_DIFF_SRC, view(data, wiring.input.gradient)}});
  return result;
}

std::unique_ptr<Layer> make_flatten(const FittedLayer& layer, const Wiring& wiring) {
  const memory::desc x = images(wiring.batch, layer.input);
  const memory::desc y = images(wiring.batch, layer.input, Layout::nchw);

  auto result = std::make_unique<PrimitiveLayer>();
  result->to_output.add_reorder(view(x, wiring.input.values), view(y, wiring.output.values));
  result->to_input.add_reorder(view(y, wiring.output.gradient), view(x, wiring.input.gradient));
  return result;
}

std::unique_ptr<Layer> make_softmax(std::int64_t classes, const Wiring& wiring) {
  const memory::desc data = floats({wiring.batch, classes}, Layout::nc);

  auto result = std::make_unique<PrimitiveLayer>();
  result->to_output.add(describe_softmax(data), {{DNNL_ARG_SRC, view(data, wiring.input.values)},
                                                 {DNNL_ARG_DST, view(data, wiring.output.values)}});
  return result;
}

}  // namespace worker
