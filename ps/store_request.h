// What a worker asks of a server in asynchronous training: a control message on `store_channel`.
#pragma once

#include "core/math/tensor_view.h"
#include "core/scheme/store_client.h"
#include "core/settings/config.h"
#include "core/transport/message.h"
#include "ps/shard_map.h"

namespace poseidon {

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
