// What a worker's checkpoint has that the chief's lacks. Workers find that out from checksums, so that what they have
// in common never travels.
#pragma once

#include <poseidon/checkpoint.h>

#include <tuple>

namespace poseidon {

struct CheckpointSummary {
  /// By name, a text that differs whenever the entry does: its checksum, and a tensor's type and shape.
  using Fingerprints = std::map<std::string, std::string>;

  Fingerprints model;
  Fingerprints notes;
  Fingerprints state;

  static auto fields(auto& self) { return std::tie(self.model, self.notes, self.state); }
};
CheckpointSummary summary_of(const Checkpoint& checkpoint);

/// `own` is the summary of `mine`, to whose tensors the result points.
Checkpoint::Difference difference_of(const Checkpoint& mine, const CheckpointSummary& own,
                                     const CheckpointSummary& chiefs);

/// Turns the chief's checkpoint into the worker's.
void apply_difference(const Checkpoint::Difference& difference, Checkpoint& checkpoint);

}  // namespace poseidon
