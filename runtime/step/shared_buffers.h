// A model's buffers, such as BatchNorm's statistics, which are one worker's when a forward starts.
//
// The end of backward brings those of the *root*, mostly the chief, that differ from this worker's. They are *kept*
// aside, since the program still sees its own until the next forward takes them. Only checksums travel for the others.
#pragma once

#include <poseidon/session.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/base/bytes.h"
#include "runtime/sync/replica_check.h"

namespace poseidon {

/// Copies of this share its state.
class POSEIDON_API SharedBuffers {
 public:
  struct Entry {
    std::string name;
    std::string form;  ///< Buffers whose forms differ, as a cache that grows with the input does, are left alone.
    Bytes bytes;
    std::optional<int> gpu;
  };

  explicit SharedBuffers(Session& session);

  /// Whenever the list or its memory changes.
  void declare(std::vector<Entry> entries);
  [[nodiscard]] bool empty() const;

  /// Takes the checksums. A GPU does that when `stream` has come this far, and nobody waits for it.
  void sum(Stream stream);
  /// A collective, after `sum`. The buffers must stay as they are until `finish_keeping`.
  void start_keeping(int root);
  /// Does nothing unless that has started.
  void finish_keeping();
  void forget_kept();
  /// The places in the list for which values are kept.
  [[nodiscard]] std::vector<std::size_t> kept() const;

  /// Returns the places that it has overwritten. A buffer that the program has changed meanwhile stays as it is, and
  /// to tell that, this waits for `stream`.
  std::vector<std::size_t> take_kept(Stream stream);
  /// These two are of the buffers as `take_kept` has left them.
  [[nodiscard]] std::vector<Fingerprint> fingerprints() const;
  [[nodiscard]] std::uint64_t checksum() const;

 private:
  class State;
  std::shared_ptr<State> state_;  ///< A task that a failed job has given up may outlast this.
};

}  // namespace poseidon
