// Strong compression: each worker runs its optimizer on its own gradients, and the workers exchange what that did.
//
// After an update, a worker sends a code of its lead (weights.h). That round travels during the next step. After the
// next update, its mean is added to the shared weights, and the worker's own code is taken from its lead. So the mean
// of all replicas moves by the mean update at once, as in exact training, and each replica stays a few updates from it.
//
// The workers count steps by `end_step`, which is where DDP would make them meet, and send one round for each, or for
// each period. So a worker that skips an update stays in step. Outside of collectives, a worker waits only for the
// round before its own last, which every other worker has sent before it came to that `end_step`. So no call of the
// program's own, such as a barrier of torch.distributed, can close a circle of waits.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "runtime/updates/gain.h"
#include "runtime/updates/round.h"
#include "runtime/updates/weights.h"

namespace poseidon {

/// For one caller.
class POSEIDON_API UpdateExchange {
 public:
  using Place = SplitWeights::Place;
  /// In the tensors' order. One that the program has dropped is left out.
  using Places = SplitWeights::Places;

  /// It involves no other worker. The tensors are float32 or of a 16-bit type, and all in host memory or on the GPU.
  /// Those that are as a resumed checkpoint has left them go on from its state.
  UpdateExchange(std::shared_ptr<Job> job, std::span<const std::pair<std::string, Tensor>> tensors,
                 const std::optional<Gpu>& gpu = std::nullopt);
  UpdateExchange(const UpdateExchange&) = delete;
  UpdateExchange& operator=(const UpdateExchange&) = delete;
  ~UpdateExchange();

  /// On a GPU, the next call waits for what that stream holds now. Each call returns when the GPU has done its work.
  void follow(Stream caller);

  /// Before tensors are trained or written: takes what the program has done to them, and ends `show`. Returns whether
  /// it may have written to any.
  bool note_writes(Places places);
  /// After an optimizer's step, which `write` must follow. There is an adaptation for each place.
  void note_updates(Places places, std::span<const Adaptation> adaptations);
  void write(Places places);
  /// Gives the tensors the shared weights, which are equal on workers that have sent the same rounds.
  void show(Places places);

  /// For the end of backward, when no round is due. Now and then it is a collective. Returns whether a round is due.
  /// With no samples, this worker's next updates are dropped.
  bool end_step(Places places, std::int64_t samples);
  /// For a program that has updated its weights before `end_step`: this comes first, and then `note_updates`.
  void set_samples(std::int64_t samples) { samples_ = samples; }
  /// Whether the next `end_step` may read and write the tensors. Otherwise it needs no places.
  [[nodiscard]] bool may_settle() const { return channel_ == 0 || progress_.is_asked_to_settle; }
  /// Sends that round, and takes the one before, if the workers have not settled since. `write` must follow. Returns
  /// the chief's text from the round that it has taken.
  std::string send(const std::string& text = {});
  /// A collective, when no round is due. The workers *settle*: each gets the exact mean of all replicas. If some have
  /// replaced their weights, only those count.
  void finish(Places places);

  /// What this worker has sent in the rounds that it has taken: the tensor's part by size.
  [[nodiscard]] std::uint64_t bytes_sent(std::size_t index);

 private:
  struct Group {
    Gain gain;
    bool has_changed = false;  ///< Since its last code.
  };

  /// What a resume needs beyond the weights, if it is to be the same run.
  struct Progress {
    std::uint64_t rounds = 0;
    int steps_in_period = 0;
    bool is_asked_to_settle = false;
    /// Whether the optimizers have no mean gradients to forget, so that the gains may rise at once.
    bool follows_updates = false;
    /// This worker's samples over the mean of all workers', in recent rounds. Its updates weigh that much.
    std::optional<double> share = {};
  };

  void agree(Places places);
  std::string send_round(RoundNote note);
  /// For some groups. Returns the bytes that they have sent in the `last` round.
  std::uint64_t send_groups(Range groups, UpdateRound* last, bool may_send);
  void take_notes(const std::vector<RoundNote>& notes);
  /// Returns whether this worker's weights have given way to those that others have loaded.
  bool settle(Places places);
  [[nodiscard]] Range groups_of(Range values) const;
  [[nodiscard]] std::shared_ptr<UpdateRound> new_round();
  void open_next_round();
  [[nodiscard]] std::string layout();
  void describe(const Carried::Add& add);
  void resume(std::span<const std::pair<std::string, Tensor>> tensors);

  std::shared_ptr<Job> job_;
  Device& device_;
  SplitWeights weights_;
  std::size_t group_values_;
  std::vector<Range> ranges_;
  std::vector<Group> groups_;
  std::vector<Layer> layers_;

  Channel channel_ = 0;  ///< From `agree` on.
  std::shared_ptr<CompressionControl::Entry> entry_;
  Progress progress_;
  std::int64_t samples_ = 1;
  std::int64_t period_samples_ = 0;
  bool is_asked_to_stop_ = false;
  std::uint64_t bytes_sent_ = 0;
  std::shared_ptr<UpdateRound> travelling_;
  std::shared_ptr<UpdateRound> next_;

  std::shared_ptr<Carried::Describe> describe_;
  ByteString saved_round_;
};

}  // namespace poseidon
