// What a server is told about an exchange. It is all that a server knows of any model.
#pragma once

#include "core/math/tensor_view.h"
#include "core/scheme/scheme.h"
#include "core/settings/config.h"
#include "ps/shard_map.h"

namespace poseidon {

struct ReduceRequest {
  Round round;
  DType dtype = DType::float32;
  Range values;  ///< The server's.
  /// As in ps/relays.h. Block k has the turn `first_turn + k`.
  bool pooled = false;
  std::uint64_t first_turn = 0;

  [[nodiscard]] Shard shard(const Config& config) const { return {values, size_of(dtype), config.block_size}; }
};

inline ByteString encode(const ReduceRequest& request) {
  ByteString payload;
  write(payload, request.round.id);
  write(payload, request.round.priority);
  write(payload, request.round.divisor);
  write(payload, request.dtype);
  write(payload, request.values);
  write(payload, request.pooled);
  write(payload, request.first_turn);
  for (const double weight : request.round.weights) write(payload, weight);
  return payload;
}

inline ReduceRequest decode_request(ConstBytes payload) {
  ByteReader reader(payload);
  ReduceRequest request;
  request.round.id = reader.read<MessageId>();
  request.round.priority = reader.read<Priority>();
  request.round.divisor = reader.read<double>();
  request.dtype = reader.read<DType>();
  request.values = reader.read<Range>();
  request.pooled = reader.read<bool>();
  request.first_turn = reader.read<std::uint64_t>();
  while (!reader.empty()) request.round.weights.push_back(reader.read<double>());
  return request;
}

}  // namespace poseidon
