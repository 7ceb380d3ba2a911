#include "runtime/sync/buckets.h"

#include "runtime/job/host_copy.h"

namespace poseidon {

Buckets::Buckets(Job& job, Device& device, const std::vector<Parameter>& parameters, std::vector<Layer> layers,
                 CostModel costs, const Buckets* earlier)
    : job_(job), device_(device), parameters_(parameters), layers_(std::move(layers)), costs_(std::move(costs)) {
  if (earlier != nullptr) errors_ = earlier->errors_;
  plan();
}

void Buckets::plan() {
  costs_.gradient_bits = job_.compression().gradient_bits();
  const auto [choices, is_new] = job_.plans().choose(layers_, costs_, job_.config());
  if (is_new) job_.print_on_chief(format_plan(layers_, choices, costs_));

  std::map<std::string, CarriedError> earlier_errors = std::exchange(errors_, {});
  seats_.assign(layers_.size(), {});
  for (const std::vector<std::size_t>& indices : form_buckets(layers_, choices, costs_.most_bucket_bytes())) {
    std::vector<const Parameter*> members;
    Choice choice = choices[indices.front()];
    for (const std::size_t index : indices) {
      members.push_back(&parameters_[index]);
      choice.code.packing = std::max(choice.code.packing, choices[index].code.packing);
    }
    CarriedError error;
    if (const Layer& layer = layers_[indices.front()]; choice.code.bits > 0) {
      // Among sites it is their sums that are coded, on the host.
      Device& coder = costs_.sites > 1 ? host_device() : device_;
      error = earlier_errors[layer.name];
      if (!error || error->values().size() != layer.weights.count() || &error->device != &coder) {
        error = job_.carried().new_error(layer.name, layer.weights.count(), coder,
                                         [&](ConstBytes from, Bytes to) { upload(job_, coder, from, to); });
      }
      errors_[layer.name] = error;
    }
    const auto bucket =
        std::make_shared<Bucket>(job_, device_, choice, static_cast<Priority>(indices.front()), members, error);
    for (std::size_t member = 0; member < indices.size(); ++member) seats_[indices[member]] = {bucket, member};
  }

  layer_plans_.clear();
  std::vector<Channel> channels;
  for (std::size_t index = 0; index < layers_.size(); ++index) {
    const Choice& choice = choices[index];
    layer_plans_.push_back({layers_[index].name, std::string(choice.scheme->name), choice.bytes_per_step, choice.why});
    channels.push_back(seats_[index].bucket->channel());
  }
  // A program runs ahead of its GPU, so there the times of its calls say nothing of the computing.
  const std::vector<LayerId> ids = job_.recorder().register_layers(
      layers_, std::move(channels), device_.is_gpu() ? std::nullopt : std::optional(costs_.host));
  for (std::size_t index = 0; index < seats_.size(); ++index) seats_[index].id = ids[index];
}

}  // namespace poseidon
