#include <algorithm>

#include "allreduce/algorithms.h"
#include "core/math/tensor_view.h"
#include "core/scheme/block_sum.h"

namespace poseidon {
namespace {

/// A *slice* is a run of the values that is cut into one block for each worker. The *lanes* take the slices in
/// turn, so that the link has work while one of them waits, and each needs memory for one slice.
constexpr std::size_t slice_bytes = 2 * mebibyte;
constexpr std::size_t least_lanes = 4;

Task run_lane(const Communicator& workers, const Round& round, const Tensor& values, std::size_t& next_slice,
              std::uint64_t& bytes_sent) {
  Transport& transport = workers.transport();
  const std::size_t slice_values = slice_bytes / size_of(values.dtype);
  BufferPool pool;
  while (next_slice * slice_values < values.count()) {
    const std::size_t slice = next_slice++;
    const auto block_of = [&, start = slice * slice_values](int owner) {
      const Range part = even_part(std::min(slice_values, values.count() - start), workers.size(), owner);
      return bytes_of(values, {start + part.begin, start + part.end});
    };
    // Two workers send each other both a contribution and a result, so the owner is part of the id.
    const auto id_of = [&](int owner) { return round.id.plus(slice * workers.size() + owner); };
    Latch done;
    for (int owner = 0; owner < workers.size(); ++owner) {
      if (owner == workers.me() || !round.contributes(workers.me())) continue;
      transport.send(eager(Outgoing{workers.peer(owner), id_of(owner), block_of(owner), round.priority}), done);
      bytes_sent += block_of(owner).size();
    }
    co_await round.roll_call;
    if (round.is_void()) co_return;
    for (int owner = 0; owner < workers.size(); ++owner) {
      const Bytes block = block_of(owner);
      if (owner != workers.me()) {
        // No byte of the result can come before the owner has the byte that it replaces.
        transport.receive(eager(Incoming{workers.peer(owner), id_of(owner), block.size(), block.data()}), done);
      } else if (!block.empty()) {
        OwnedBlock own{id_of(owner), values.dtype, block.size(), block.data()};
        own.is_eager = true;
        transport.executor().spawn(sum_block(transport, workers.peers(), round, std::move(own), pool), done);
        bytes_sent += block.size() * (workers.size() - 1);
      }
    }
    co_await done;
  }
}

}  // namespace

Task direct_allreduce(const Communicator& workers, const Round& round, Tensor values, std::uint64_t& bytes_sent) {
  // Workers may have different numbers of lanes: the first slice that is not finished is open on all.
  const std::size_t lanes =
      std::min(least_lanes + workers.transport().flight_bytes() / slice_bytes, values.size_bytes() / slice_bytes + 1);
  std::size_t next_slice = 0;
  Latch done;
  for (std::size_t lane = 0; lane < lanes; ++lane) {
    workers.transport().executor().spawn(run_lane(workers, round, values, next_slice, bytes_sent), done);
  }
  co_await done;
}

}  // namespace poseidon
