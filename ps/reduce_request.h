// What a server is told about an exchange. It is all that a server knows of any model.
#pragma once

#include "core/math/tensor_view.h"
#include "core/scheme/scheme.h"
#include "core/settings/config.h"
#include "ps/shard_map.h"

namespace poseidon {

struct Order {
  Round round;
  DType dtype = DType::float32;
  Range values;  ///< The server's.
  /// As in ps/relays.h. Block k has the turn `first_turn + k`.
  bool pooled = false;
  std::uint64_t first_turn = 0;

  [[nodiscard]] Shard shard(const Config& config) const { return {values, size_of(dtype), config.block_size}; }
};

inline Note encode(const Order& order) {
  Note note;
  write(note, order.round.id);
  write(note, order.round.priority);
  write(note, order.round.divisor);
  write(note, order.dtype);
  write(note, order.values);
  write(note, order.pooled);
  write(note, order.first_turn);
  for (const double weight : order.round.weights) write(note, weight);
  return note;
}

inline Order decode_order(ConstBytes note) {
  NoteReader reader(note);
  Order order;
  order.round.id = reader.read<MessageId>();
  order.round.priority = reader.read<Priority>();
  order.round.divisor = reader.read<double>();
  order.dtype = reader.read<DType>();
  order.values = reader.read<Range>();
  order.pooled = reader.read<bool>();
  order.first_turn = reader.read<std::uint64_t>();
  while (!reader.empty()) order.round.weights.push_back(reader.read<double>());
  return order;
}

}  // namespace poseidon
