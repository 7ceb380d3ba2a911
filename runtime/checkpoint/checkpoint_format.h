// A checkpoint's bytes, as docs/checkpoints.md gives them.
#pragma once

#include <poseidon/checkpoint.h>

#include <map>
#include <string>
#include <vector>

#include "core/base/bytes.h"

namespace poseidon {

struct CheckpointFile {
  Checkpoint checkpoint;
  std::map<std::string, std::string> facts = {};
  std::string plans = {};
  /// Whether the differences come from training with staleness.
  bool is_asynchronous = false;
};

/// The header, and then the caller's own memory.
struct EncodedCheckpoint {
  Note header;
  std::vector<ConstBytes> values;

  /// A copy of it all.
  [[nodiscard]] Note joined() const {
    Note bytes = header;
    for (const ConstBytes each : values) bytes.insert(bytes.end(), each.begin(), each.end());
    return bytes;
  }
};

EncodedCheckpoint encode_checkpoint(const CheckpointFile& file);

/// What is wrong with the bytes. Empty if they are as they were written, in whatever version of the format.
std::string damage_of(ConstBytes bytes);

/// Takes bytes without damage, to which the tensors then point. Throws if the format is a later one.
CheckpointFile decode_checkpoint(ConstBytes bytes);

}  // namespace poseidon
