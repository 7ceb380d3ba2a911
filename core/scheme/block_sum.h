// One block of a tensor, summed by the rank that owns it. A server does this, and so does a worker where the sum must
// not be rounded on its way round a ring.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "core/base/buffer.h"
#include "core/scheme/scheme.h"
#include "core/transport/transport.h"

namespace poseidon {

/// A worker's side: sends `block` to its owner, unless the worker has nothing, and receives the result in its place.
void exchange_block(Transport& transport, int owner, const MessageId& id, Priority priority, Bytes block,
                    bool contributes, Latch& done);

struct OwnedBlock {
  MessageId id;
  DType dtype = DType::float32;
  std::size_t size_bytes = 0;
  /// If the owner is one of the workers: its own values, which the result replaces.
  std::byte* own_values = nullptr;
  /// For an owner that is one of the workers: a rank that gets the sum, if anyone contributes, and returns the result.
  std::optional<int> upstream = {};
  /// Optional. Called when all contributions have come, while the result may still be on its way out.
  std::function<void()> on_summed = {};
  bool is_eager = false;  ///< Of the workers' messages, both ways.
};

/// The owner's side: adds the contributions in the workers' order, whatever their order of arrival, and sends each
/// stretch of the result back as soon as all of them have reached it. `workers` are ranks in the job.
Task sum_block(Transport& transport, const std::vector<int>& workers, const Round& round, OwnedBlock block,
               BufferPool& pool);

}  // namespace poseidon
