// The model in memory, and its training step.
#pragma once

#include <poseidon/poseidon.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "worker/network/architecture.h"
#include "worker/network/buffer.h"
#include "worker/network/layer.h"
#include "worker/network/sgd.h"

namespace worker {

/// A weight or a bias.
struct Variable {
  std::string name;  ///< Its key in the state_dict of the equivalent torch.nn.Sequential.
  poseidon::Shape shape;
  Buffer values;
  Buffer gradient;
  Buffer velocity;

  [[nodiscard]] poseidon::Tensor weights() const { return {values.data(), shape}; }
};

struct Traffic {
  poseidon::LayerPlan plan;
  std::uint64_t bytes_sent = 0;
};

/// Sums over the samples of a batch.
struct Score {
  double loss = 0;
  std::int64_t correct = 0;
};

/// One worker's replica of the model, with a softmax loss on its last layer.
///
/// Steps are pipelined. Backward pushes each gradient as soon as it exists, and returns without waiting. The next
/// forward waits for a layer's mean and applies it just before that layer runs, while the later layers still travel.
/// Under staleness or strong compression, backward updates each layer itself and pushes its weights, and the next
/// forward pulls them.
///
/// The kernels are built for a full batch. A short one is filled with blank images, whose gradient is zero.
class Network {
 public:
  Network(const Architecture& architecture, std::int64_t batch, std::uint64_t seed);

  /// A collective, before the first step.
  void join(poseidon::Session& session, std::int64_t first_step = 0);
  /// The number in the whole job of this worker's next step, unless the job is over.
  std::optional<std::int64_t> claim_step(std::int64_t last);

  /// Where the caller puts one image for each label, before `train` or `evaluate`.
  [[nodiscard]] std::span<float> images() const { return activations_.front().span(); }

  /// One step, which every worker takes, even with no samples. Its update lands in the next step, or in `settle`.
  Score train(std::span<const std::uint8_t> labels, const Sgd& sgd);

  /// Applies the last step's update.
  void settle();
  /// For a save. The same, but where the workers exchange updates, it gives the weights that they have in common.
  void show();
  /// A collective. Every worker then has the same weights. Returns the job's count of steps.
  std::int64_t finish();

  /// Sends nothing.
  Score evaluate(std::span<const std::uint8_t> labels);

  [[nodiscard]] const std::vector<Variable>& variables() const { return variables_; }
  [[nodiscard]] std::vector<Traffic> traffic() const;

 private:
  struct Stage {
    std::unique_ptr<Layer> layer;
    std::optional<std::size_t> weight;  ///< Its index among the variables. The bias is the next.
  };

  Port add_activation(std::int64_t size);
  Port add_variable(std::string name, const poseidon::Shape& shape);
  void add_stage(const FittedLayer& layer, std::uint64_t seed);

  void follow_compression();
  void blank_spare_rows(std::int64_t rows);
  void apply_update(std::size_t variable);
  Score score(std::span<const std::uint8_t> labels);
  void backward(const Sgd& sgd);
  void update_and_push(std::size_t variable, const Sgd& sgd);

  std::int64_t batch_;
  std::int64_t image_size_;
  std::int64_t classes_;
  std::vector<Buffer> activations_;
  std::vector<Variable> variables_;
  std::vector<poseidon::Gradient> gradients_;  ///< What is pushed for each variable.
  std::vector<Stage> stages_;
  Port top_;  ///< The last stage's output.
  Buffer probabilities_;
  std::unique_ptr<Layer> softmax_;
  poseidon::Session* session_ = nullptr;
  std::int64_t steps_ = 0;
  std::int64_t joined_at_ = 0;
  std::optional<poseidon::Store> store_;
  std::optional<Sgd> pending_;            ///< The update for the gradients that are travelling.
  std::optional<poseidon::Model> model_;  ///< Last, since the buffers must outlive it.
};

}  // namespace worker
