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
