#include "worker/network/network.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "worker/base/random.h"

namespace worker {
namespace {

/// In the order of `LayerType`.
constexpr std::array layer_factories{make_conv, make_max_pool, make_relu, make_flatten, make_linear};

/// He's uniform initialisation, which keeps the activations' scale through a ReLU.
void initialise(const Variable& weight, Random random) {
  const std::int64_t fan_in = weight.values.size() / weight.shape.front();
  const float bound = std::sqrt(6 / static_cast<float>(fan_in));
  for (float& value : weight.values.span()) value = bound * random.symmetric();
}

}  // namespace

Network::Network(const Architecture& architecture, std::int64_t batch, std::uint64_t seed)
    : batch_(batch),
      image_size_(architecture.layers.front().input.size()),
      classes_(architecture.classes()),
      top_(add_activation(image_size_)),
      probabilities_(batch * classes_) {
  for (const FittedLayer& layer : architecture.layers) add_stage(layer, seed);
  softmax_ = make_softmax(classes_, {.batch = batch, .input = top_, .output = {probabilities_.data()}});
}

void Network::join(poseidon::Session& session, std::int64_t first_step) {
  session_ = &session;
  steps_ = joined_at_ = first_step;
  std::vector<poseidon::Parameter> parameters;
  for (std::size_t i = 0; i < variables_.size(); ++i) {
    parameters.push_back({variables_[i].name, variables_[i].weights()});
    if (!gradients_[i].factors.empty()) {
      parameters.back().factors = poseidon::FactorKind::linear;
      parameters.back().rows = batch_;
    }
  }
  if (session.is_asynchronous() || session.exchanges_updates()) {
    store_.emplace(session.add_store(parameters, first_step));
  } else {
    model_.emplace(session.add_model(std::move(parameters)));
  }
}

std::optional<std::int64_t> Network::claim_step(std::int64_t last) {
  if (store_) return store_->claim_step(last);
  return steps_ < last ? std::optional(steps_) : std::nullopt;
}

Port Network::add_activation(std::int64_t size) {
  float* values = activations_.emplace_back(batch_ * size).data();
  return {values, activations_.emplace_back(batch_ * size).data()};
}

Port Network::add_variable(std::string name, const poseidon::Shape& shape) {
  std::int64_t size = 1;
  for (const std::int64_t extent : shape) size *= extent;
  variables_.push_back({std::move(name), shape, Buffer(size), Buffer(size), Buffer(size)});
  const Port port{variables_.back().values.data(), variables_.back().gradient.data()};
  gradients_.push_back({.buffer = {port.gradient, shape}});
  return port;
}

void Network::add_stage(const FittedLayer& layer, std::uint64_t seed) {
  const bool in_place = layer.spec.type == LayerType::relu;
  Wiring wiring{.batch = batch_, .input = top_, .output = in_place ? top_ : add_activation(layer.output.size())};
  top_ = wiring.output;

  std::optional<std::size_t> weight;
  if (!layer.weight_shape.empty()) {
    weight = variables_.size();
    const std::string index = std::to_string(stages_.size());
    wiring.weight = add_variable(index + ".weight", layer.weight_shape);
    initialise(variables_.back(), Random(seed, Random::Use::weights, stages_.size()));
    if (layer.spec.type == LayerType::linear) {
      gradients_.back().has_dense = false;
      gradients_.back().factors.push_back({{wiring.input.values, {batch_, layer.input.size()}},
                                           {wiring.output.gradient, {batch_, layer.output.size()}}});
    }
    wiring.bias = add_variable(index + ".bias", {layer.output.channels});
  }
  stages_.push_back({layer_factories.at(static_cast<std::size_t>(layer.spec.type))(layer, wiring), weight});
}

Score Network::train(std::span<const std::uint8_t> labels, const Sgd& sgd) {
  const std::int64_t rows = std::ssize(labels);
  blank_spare_rows(rows);
  if (model_) model_->set_samples(rows);
  for (const Stage& stage : stages_) {
    if (stage.weight) {
      const std::size_t weight = *stage.weight;
      apply_update(weight);
      for (poseidon::Factors& factors : gradients_[weight].factors) {
        factors.input.shape.front() = factors.output_gradient.shape.front() = rows;
        if (model_) model_->push_input(weight, factors.input);
      }
      apply_update(weight + 1);
    }
    stage.layer->forward();
  }
  const Score result = score(labels);

  // The gradient of the mean loss, with respect to the scores.
  std::fill_n(top_.gradient, batch_ * classes_, 0.0F);
  for (std::int64_t row = 0; row < rows; ++row) {
    for (std::int64_t label = 0; label < classes_; ++label) {
      const float target = label == labels[row] ? 1 : 0;
      const std::int64_t at = row * classes_ + label;
      top_.gradient[at] = (probabilities_.data()[at] - target) / static_cast<float>(rows);
    }
  }
  backward(sgd);
  pending_ = sgd;
  ++steps_;
  if (model_) follow_compression();
  return result;
}

void Network::follow_compression() {
  if (!session_->review_compression(/*can_exchange_updates=*/true)) return;
  settle();
  if (!session_->exchanges_updates()) return model_->replan();
  model_.reset();
  join(*session_, steps_);
}

void Network::show() {
  settle();
  if (!session_->exchanges_updates()) return;
  for (std::size_t variable = 0; variable < variables_.size(); ++variable) {
    store_->peek(variable, variables_[variable].weights());
  }
  pending_.emplace();
}

void Network::settle() {
  for (std::size_t variable = 0; variable < variables_.size(); ++variable) apply_update(variable);
  pending_.reset();
}

std::int64_t Network::finish() {
  if (store_) {
    steps_ = store_->finish();
    pending_.emplace();
  }
  settle();
  return steps_;
}

std::vector<Traffic> Network::traffic() const {
  std::vector<Traffic> all;
  for (std::size_t i = 0; i < variables_.size(); ++i) {
    poseidon::LayerPlan stored{variables_[i].name, "ps", variables_[i].weights().size_bytes(), ""};
    if (session_->exchanges_updates()) {
      stored = {stored.name, "allreduce", store_->bytes_sent(i) / std::max<std::int64_t>(steps_ - joined_at_, 1), ""};
    }
    all.push_back(store_ ? Traffic{stored, store_->bytes_sent(i)} : Traffic{model_->plan()[i], model_->bytes_sent(i)});
  }
  return all;
}

Score Network::evaluate(std::span<const std::uint8_t> labels) {
  settle();
  blank_spare_rows(std::ssize(labels));
  for (const Stage& stage : stages_) stage.layer->forward();
  return score(labels);
}

void Network::blank_spare_rows(std::int64_t rows) { std::ranges::fill(images().subspan(rows * image_size_), 0.0F); }

void Network::apply_update(std::size_t variable) {
  if (!pending_) return;
  const Variable& target = variables_[variable];
  if (store_) {
    store_->pull(variable, target.weights());
  } else if (model_->wait(variable)) {
    pending_->update(target.values, target.velocity, target.gradient);
  }
}

void Network::update_and_push(std::size_t variable, const Sgd& sgd) {
  const Variable& target = variables_[variable];
  sgd.update(target.values, target.velocity, target.gradient);
  store_->push(variable, target.weights());
}

Score Network::score(std::span<const std::uint8_t> labels) {
  softmax_->forward();
  Score result;
  for (std::size_t row = 0; row < labels.size(); ++row) {
    const float* scores = top_.values + row * classes_;
    const std::int64_t best = std::max_element(scores, scores + classes_) - scores;
    // The label's own probability may have underflowed. The largest cannot have.
    const double best_probability = probabilities_.data()[row * classes_ + best];
    result.loss += (scores[best] - scores[labels[row]]) - std::log(best_probability);
    if (best == labels[row]) ++result.correct;
  }
  return result;
}

void Network::backward(const Sgd& sgd) {
  for (std::size_t index = stages_.size(); index-- > 0;) {
    const auto& [layer, weight] = stages_[index];
    const bool is_lowest = weight == 0;  // Nothing before it learns.
    layer->backward_parameters();
    if (weight && model_) {
      model_->push(*weight, gradients_[*weight]);
      model_->push(*weight + 1, gradients_[*weight + 1]);
    }
    if (!is_lowest) layer->backward_input();
    if (weight && store_) {
      layer->multiply_factors();
      update_and_push(*weight, sgd);
      update_and_push(*weight + 1, sgd);
    }
    if (is_lowest) break;
  }
}

}  // namespace worker
