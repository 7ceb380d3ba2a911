// What --checkpoint_dir does. Without the flag, nothing is ever due.
#pragma once

#include <poseidon/poseidon.h>

#include <chrono>
#include <map>
#include <optional>

#include "worker/data/batches.h"
#include "worker/data/dataset.h"
#include "worker/network/network.h"
#include "worker/options.h"

namespace worker {

class Checkpoints {
 public:
  /// A collective. It gives the network the newest checkpoint's weights and velocities.
  Checkpoints(poseidon::Session& session, const Options& options, const Architecture& architecture,
              const Samples& samples, const Network& network);

  [[nodiscard]] Position start() const { return start_; }
  /// The combined batch from each step at which it has changed, since the job's first start.
  [[nodiscard]] const std::map<std::int64_t, std::int64_t>& combined_batches() const { return combined_batches_; }
  [[nodiscard]] bool should_stop() const { return folder_ && session_.should_stop(); }
  /// Only on the chief, unless the job compresses. Each worker then has a part to save, and this is a collective.
  [[nodiscard]] bool is_due(std::int64_t step);

  /// The network must have settled. It is written in the background, and only warns if it fails, since the disk may
  /// have room again next time.
  void save_at_interval(const Position& next);
  /// A collective, after the network has finished.
  void save_at_end(const Position& next);
  /// The same, but it only warns if it fails.
  void try_to_save_at_end(const Position& next);

 private:
  using Clock = std::chrono::steady_clock;

  void resume(const poseidon::Checkpoint& saved);
  [[nodiscard]] poseidon::Checkpoint describe(const Position& next) const;

  poseidon::Session& session_;
  const Options& options_;
  const Network& network_;
  std::optional<poseidon::CheckpointFolder> folder_;
  Position start_;
  std::map<std::int64_t, std::int64_t> combined_batches_;
  std::int64_t tried_step_ = 0;
  std::int64_t next_look_ = 0;  ///< The step at which the workers next ask the chief for the time.
  Clock::time_point tried_at_ = Clock::now();
  std::optional<std::int64_t> saved_step_;
};

}  // namespace worker
