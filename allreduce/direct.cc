#include <algorithm>

#include "allreduce/algorithms.h"
#include "core/math/tensor_view.h"
#include "core/scheme/block_sum.h"

namespace poseidon {
namespace {

/// A *slice* is a run of the values that is cut into one block for each worker. The *lanes* take the slices in
/// turn, so that the link has work while one of them waits, and each needs memory for one slice.
constexpr std::size_t slice_bytes = 2 * mebibyte;
constexpr std::size_t lane_count = 4;

Task run_lane(const Communicator& workers, const Round& round, const Tensor& values, std::size_t lane,
              std::uint64_t& bytes_sent) {
  const std::size_t slice_values = slice_bytes / size_of(values.dtype);
  const bool contributes = round.weights[workers.me()] != 0;
  BufferPool pool;
  for (std::size_t slice = lane; slice * slice_values < values.count(); slice += lane_count) {
    const std::size_t start = slice * slice_values;
    Latch done;
    for (int owner = 0; owner < workers.size(); ++owner) {
      const Range part = even_part(std::min(slice_values, values.count() - start), workers.size(), owner);
      const Bytes block = bytes_of(values, {start + part.begin, start + part.end});
      // Two workers send each other both a contribution and a result, so the owner is part of the id.
      const MessageId id = round.id.plus(slice * workers.size() + owner);
      if (owner != workers.me()) {
        exchange_block(workers.transport(), workers.peer(owner), id, round.priority, block, contributes, done);
        bytes_sent += contributes ? block.size() : 0;
      } else if (!block.empty()) {
        workers.transport().executor().spawn(sum_block(workers.transport(), workers.peers(), round,
                                                       {id, values.dtype, block.size(), block.data()}, pool),
                                             done);
        bytes_sent += block.size() * (workers.size() - 1);
      }
    }
    co_await done;
  }
}

}  // namespace

Task direct_allreduce(const Communicator& workers, const Round& round, Tensor values, std::uint64_t& bytes_sent) {
  Latch done;
  for (std::size_t lane = 0; lane < lane_count; ++lane) {
    workers.transport().executor().spawn(run_lane(workers, round, values, lane, bytes_sent), done);
  }
  co_await done;
}

}  // namespace poseidon
