#include "runtime/checkpoint/checkpoint_difference.h"

#include <fmt/core.h>
#include <xxhash.h>

#include "core/math/tensor_view.h"

namespace poseidon {
namespace {

using Fingerprints = CheckpointSummary::Fingerprints;

std::string fingerprint(ConstBytes bytes) { return fmt::format("{:x}", XXH3_64bits(bytes.data(), bytes.size())); }
std::string fingerprint(const std::string& note) { return fingerprint(bytes_of(note)); }

std::string fingerprint(const ConstTensor& tensor) {
  check_tensor(tensor, "a tensor of the checkpoint");
  return describe(tensor) + fingerprint(bytes_of(tensor));
}

template <class Entries>
Fingerprints fingerprints_of(const Entries& entries) {
  Fingerprints fingerprints;
  for (const auto& [name, entry] : entries) fingerprints[name] = fingerprint(entry);
  return fingerprints;
}

template <class Entries>
Entries entries_that_differ(Entries entries, const Fingerprints& mine, const Fingerprints& chiefs) {
  std::erase_if(entries, [&](const auto& entry) {
    const auto found = chiefs.find(entry.first);
    return found != chiefs.end() && found->second == mine.at(entry.first);
  });
  return entries;
}

}  // namespace

CheckpointSummary summary_of(const Checkpoint& checkpoint) {
  return {fingerprints_of(checkpoint.model), fingerprints_of(checkpoint.notes), fingerprints_of(checkpoint.state)};
}

Checkpoint::Difference difference_of(const Checkpoint& mine, const CheckpointSummary& own,
                                     const CheckpointSummary& chiefs) {
  Checkpoint::Difference difference{.model = entries_that_differ(mine.model, own.model, chiefs.model),
                                    .state = entries_that_differ(mine.state, own.state, chiefs.state),
                                    .notes = entries_that_differ(mine.notes, own.notes, chiefs.notes)};
  for (const auto& [name, unused] : chiefs.state) {
    if (!mine.state.contains(name)) difference.missing_state.insert(name);
  }
  return difference;
}

void apply_difference(const Checkpoint::Difference& difference, Checkpoint& checkpoint) {
  for (const auto& [name, tensor] : difference.model) checkpoint.model[name] = tensor;
  for (const auto& [name, tensor] : difference.state) checkpoint.state[name] = tensor;
  for (const auto& [name, note] : difference.notes) checkpoint.notes[name] = note;
  for (const std::string& name : difference.missing_state) checkpoint.state.erase(name);
}

}  // namespace poseidon
