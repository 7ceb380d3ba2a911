// A checkpoint's bytes, as docs/checkpoints.md gives them.
#pragma once

#include <poseidon/checkpoint.h>

#include <iosfwd>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/base/bytes.h"
#include "runtime/checkpoint/origin.h"

namespace poseidon {

struct CheckpointFile {
  Checkpoint checkpoint;
  std::map<std::string, std::string> facts = {};
  std::string plans = {};
  /// Whether the differences come from training with staleness.
  bool is_asynchronous = false;
  Origin origin = {};
};

/// A safetensors file: the header, and then the caller's own memory.
struct EncodedTensors {
  ByteString header;
  std::vector<ConstBytes> values;

  /// A copy of it all.
  [[nodiscard]] ByteString joined() const {
    ByteString bytes = header;
    for (const ConstBytes each : values) bytes.insert(bytes.end(), each.begin(), each.end());
    return bytes;
  }
};
std::ostream& operator<<(std::ostream& out, const EncodedTensors& encoded);

using TensorList = std::vector<std::pair<std::string, ConstTensor>>;

/// `metadata` is a JSON object, or empty.
EncodedTensors encode_safetensors(TensorList tensors, std::string_view metadata = {});
/// It lacks its checksum, which takes a pass over all values.
EncodedTensors encode_unsealed(const CheckpointFile& file);
void seal(EncodedTensors& checkpoint);
EncodedTensors encode_checkpoint(const CheckpointFile& file);

/// A checkpoint's bytes are not as they were written.
struct DamagedCheckpoint : Error {
  using Error::Error;
};

/// Throws DamagedCheckpoint, or nothing, in whatever version of the format.
void check_intact(ConstBytes bytes);

/// Reads only the header. Empty if that makes no sense.
std::optional<Origin> read_origin(std::istream& file);

/// Takes intact bytes, to which the tensors then point. Throws if the format is a later one.
CheckpointFile decode_checkpoint(ConstBytes bytes);

}  // namespace poseidon
