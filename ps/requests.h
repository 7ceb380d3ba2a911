// What the workers ask of a server. It is all that a server knows of any model.
#pragma once

#include "core/base/serialize.h"
#include "core/math/tensor_view.h"
#include "core/scheme/scheme.h"
#include "core/scheme/store_client.h"
#include "core/settings/config.h"
#include "ps/shard_map.h"

namespace poseidon {

/// One exchange: a control message on `reduce_channel`.
struct ReduceRequest {
  Round round;
  DType dtype = DType::float32;
  Range values;  ///< The server's.
  /// As in ps/relays.h. Block k has the turn `first_turn + k`.
  bool pooled = false;
  std::uint64_t first_turn = 0;

  [[nodiscard]] Shard shard(const Config& config) const { return {values, size_of(dtype), config.block_size}; }
  static auto fields(auto& self) {
    return std::tie(self.round.id, self.round.priority, self.round.weights, self.round.divisor, self.dtype, self.values,
                    self.pooled, self.first_turn);
  }
};

/// So many more blocks than the settings allow must be under way to fill a long link. A block takes two round trips,
/// one for its grant and one for itself.
inline std::size_t blocks_in_flight(const Transport& transport, const ReduceRequest& request, const Config& config) {
  constexpr std::size_t most_blocks = 256;
  if (request.values.size() == 0) return 0;
  const std::size_t block_bytes = request.shard(config).block(0).size() * size_of(request.dtype);
  return std::min(transport.flight_bytes() / std::max(block_bytes, network_fragment_bytes), most_blocks);
}

/// For asynchronous training: a control message on `store_channel`.
struct StoreRequest {
  StoreAction action = StoreAction::rest;
  /// The store's channel, the round, and the part of the first block. A block keeps its part, which so names it.
  MessageId id;
  std::int64_t clock = 0;
  DType dtype = DType::float32;
  Range values = {};  ///< The server's.
  Priority priority = 0;
  Claim claim = {};

  [[nodiscard]] Shard shard(const Config& config) const { return {values, size_of(dtype), config.block_size}; }
};

}  // namespace poseidon
