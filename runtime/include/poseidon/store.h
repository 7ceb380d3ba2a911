// Training by updates: each worker runs its own optimizer, and hands over what that did.
#pragma once

#include <poseidon/error.h>
#include <poseidon/tensor.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

namespace poseidon {

/// One model's parameters on the servers, for training with `staleness`. Made by `Session::add_store`.
///
/// In a step, a worker updates its own weights with any optimizer, pushes each parameter once, and then pulls each,
/// both in any order. The servers add what the weights have changed by, divided by the number of workers. A pull waits
/// only for workers that lag more than `staleness` steps behind, in all stores together. One that is in a collective,
/// or has dropped its stores, holds nobody back.
///
/// Under `Session::exchanges_updates`, no server takes part. The workers take their steps together, and `claim_step`
/// gives all the same number. A step's last push sends a code of the updates, and waits for the mean of the step
/// before.
///
/// Tensors are in host memory, and are used during the call only. One thread calls at a time.
class POSEIDON_API Store {
 public:
  Store(Store&& other) noexcept;
  Store& operator=(Store&& other) noexcept;
  ~Store();

  /// Hands over the weights as they are now, and returns without waiting.
  void push(std::size_t parameter, const ConstTensor& weights);
  /// Overwrites them with fresh ones, which include this worker's own updates.
  void pull(std::size_t parameter, const Tensor& weights);
  /// For an evaluation or a save. With coded updates, it gives weights that are equal on all workers, and lack the last
  /// step or two. It waits for nobody then. A pull must follow before training goes on.
  void peek(std::size_t parameter, const Tensor& weights);

  /// Takes the job's next step for this worker, and returns its number, which no other worker gets. There is none once
  /// the job has taken `last` steps, or `Session::should_stop` has become true.
  std::optional<std::int64_t> claim_step(std::int64_t last);

  /// A collective. It waits until all workers have come, and returns the number of the first step that nobody has
  /// claimed. The next pulls then give every worker the same weights, with all updates. Training may go on afterwards.
  std::int64_t finish();

  /// What this worker has sent for the parameter.
  [[nodiscard]] std::uint64_t bytes_sent(std::size_t parameter) const;

 private:
  friend class Session;
  class State;
  explicit Store(std::unique_ptr<State> state);
  std::unique_ptr<State> state_;
};

}  // namespace poseidon
