// Synchronous training: a model's gradients, averaged over the workers in every step.
#pragma once

#include <poseidon/error.h>
#include <poseidon/gpu.h>
#include <poseidon/gradient.h>
#include <poseidon/tensor.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace poseidon {

/// One trainable tensor of a model.
struct Parameter {
  std::string name;
  /// Must stay valid for as long as the Model. Every 100 steps, from the last push to the first wait, the weights are
  /// compared with the chief's, and a warning names any that differ. With a null `data`, only the shape and type
  /// count, and keeping the replicas equal is left to the caller.
  Tensor weights;
  FactorKind factors = FactorKind::none;
  /// The factor rows that this worker expects in a step (batch × tokens). Only the planner reads it.
  /// For a `tied` weight [M, N], a lookup counts as N / (M + N) of a row.
  std::int64_t rows = 0;
  /// What the plan says if the parameter has no factors, or no rows.
  std::string why_no_factors = {};
  /// The type that the factors are expected to have, if that is not the weights', as under mixed precision. Only the
  /// planner reads this and the next, which is the expected `Gradient::allow_tf32`.
  std::optional<DType> factor_type = {};
  bool allow_tf32 = false;
  /// Whether a float32 gradient's values are expected to fit a 16-bit type, as under mixed precision. Between hosts,
  /// those that do then travel in that type. No bit is lost if they do not.
  bool fits_16_bits = false;
  /// Keeps `compression` away from it, as for a statistic that is averaged along with the gradients.
  bool stays_exact = false;
};

/// How one parameter's gradient travels.
struct LayerPlan {
  std::string name;
  std::string scheme;                ///< "ps", "allreduce" or "sfb".
  std::uint64_t bytes_per_step = 0;  ///< What a worker is expected to send to other ranks.
  std::string why;
};

/// Averages one model's gradients over the workers. Made by `Session::add_model`.
///
/// In a step, every worker pushes each parameter once, in any order, and then waits for each, in any order. A
/// parameter must be waited for before it is pushed again, so the next forward may start while later layers still
/// travel. Parameters are named by their index in the list given to `add_model`. Any thread may call.
///
/// On a GPU, what is said of a call holds at that place in its `stream`: a push reads what the stream has written
/// before it, and what is queued after a wait finds the mean. A wait returns once the traffic is over, so the stream
/// never waits for another rank. These calls make the GPU the thread's current device.
///
/// The destructor waits for what is still travelling, so gradient buffers must outlive the Model. An exception that
/// destroys it between a push and its wait fails the job.
class POSEIDON_API Model {
 public:
  Model(Model&& other) noexcept;
  Model& operator=(Model&& other) noexcept;
  ~Model();

  /// Weights this worker's gradients by its sample count, from the step's first push until it is set again. Without
  /// it, every worker counts as 1. With 0, the worker's gradients are ignored, even if they are NaN.
  void set_samples(std::int64_t samples);

  /// Lets a layer's input factor leave during forward. It is only a hint: `push` takes both factors all the same,
  /// and sends the input again if it differs. Does nothing unless the layer goes by `sfb`, and nothing between the
  /// parameter's `push` and its `wait`.
  void push_input(std::size_t parameter, const ConstTensor& input, Stream stream = nullptr);

  /// Hands over a gradient, and returns without waiting for any other rank.
  void push(std::size_t parameter, const Gradient& gradient, Stream stream = nullptr);

  /// Returns once the pushed buffer holds the mean. False means that no worker had a gradient, so there is none.
  bool wait(std::size_t parameter, Stream stream = nullptr);
  void wait_all(Stream stream = nullptr);
  /// Waits until the mean of at least one pushed parameter is there, and counts as the `wait` of all whose means are.
  /// Returns those, each with what its `wait` would have returned. Returns none only if none is left to wait for.
  std::vector<std::pair<std::size_t, bool>> wait_some(Stream stream = nullptr);

  /// The mean of a `sparse` parameter, from its `wait` until its next `push`: all workers' rows in the workers' order,
  /// repeats kept, each scaled by its worker's share of the samples. With K from `row_count`, `indices` is int64 [K]
  /// and `values` is [K, N] of the weight's type. Every worker gets the same bits.
  [[nodiscard]] std::int64_t row_count(std::size_t parameter) const;
  void read_rows(std::size_t parameter, const Tensor& indices, const Tensor& values, Stream stream = nullptr);

  /// A collective, for a point at which the replicas should be equal: after all waits and updates of a step. Weights
  /// that differ from the chief's are overwritten with those. Only checksums travel for the others.
  void mend_replicas(Stream stream = nullptr);

  /// Plans again for the session's present compression: see `Session::review_compression`. Every worker calls it, after
  /// all waits of a step. It sends nothing.
  void replan();

  /// One entry a parameter.
  [[nodiscard]] const std::vector<LayerPlan>& plan() const;

  /// What this worker has sent to other ranks for the parameter, in the steps that have been waited for.
  [[nodiscard]] std::uint64_t bytes_sent(std::size_t parameter) const;

 private:
  friend class Session;
  class State;
  explicit Model(std::unique_ptr<State> state);
  std::unique_ptr<State> state_;
};

}  // namespace poseidon
