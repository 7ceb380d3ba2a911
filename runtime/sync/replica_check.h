// Notices replicas that have drifted apart. It says when the workers compare their weights, and what a difference
// means. It sends nothing itself.
//
// Between two updates a program may change its weights for a moment, on each worker in another way, as SAM and weight
// noise do. So a weight has *drifted* only if an update left it different, and it still is as that update left it on
// every worker. Any other difference is the program's own, and is reported once.
//
// All weights are compared in step 2, when most mistakes show, and every 100 steps after it. The workers may also
// compare a small sample in every step, which brings the next check forward. After a check that finds a difference the
// samples rest, and the checks come after 1, 2, 4 ... steps until one finds none.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "core/base/bytes.h"

namespace poseidon {

/// A few bytes that stand for a tensor's values.
struct Fingerprint {
  std::string name;
  std::string form;  ///< As in "float32 [3, 4]". Tensors whose forms differ are not compared.
  std::uint64_t checksum = 0;
};

class POSEIDON_API ReplicaCheck {
 public:
  struct Verdict {
    std::vector<std::string> drifted;  ///< These should take the chief's values.
    std::optional<std::string> warning;
  };

  /// `advice` ends the warning about differences that stay.
  ReplicaCheck(std::function<std::string(int)> worker_name, std::string advice)
      : worker_name_(std::move(worker_name)), advice_(std::move(advice)) {}

  /// Whether the next step has a check, so that `note_update` should be told of the update before it.
  [[nodiscard]] bool is_next() const { return step_ + 1 == next_step_; }
  void note_update(const std::vector<Fingerprint>& updated);

  /// Counts a step, and returns whether it has a check. All workers must give the same argument.
  bool begin_step(bool samples_differ = false);
  [[nodiscard]] std::uint64_t step() const { return step_; }

  /// What this worker tells the others. `written` are the weights that the program has written to since their update.
  ByteString describe(const std::vector<Fingerprint>& weights, const std::set<std::string>& written = {});
  /// Takes every worker's `describe`, and comes to the same verdict on all.
  Verdict judge(std::span<const ByteString> descriptions);

 private:
  std::function<std::string(int)> worker_name_;
  std::string advice_;
  std::uint64_t step_ = 0;
  std::uint64_t next_step_ = 2;
  std::uint64_t retry_steps_ = 0;  ///< 0 if the last check found no difference.
  std::map<std::string, std::uint64_t> updated_;
  std::uint64_t repairs_ = 0;
  bool has_reported_ = false;
};

}  // namespace poseidon
