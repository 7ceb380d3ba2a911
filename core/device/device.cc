#include "core/device/device.h"

#include <algorithm>

namespace poseidon {
namespace {

constexpr std::size_t piece_bytes = 4 * mebibyte;
/// How many pieces are lent at a time. Those of a GPU take pinned memory. Each poll visits every message under way.
constexpr std::size_t gpu_lanes = 4;
constexpr std::size_t host_lanes = 64;

/// Every worker takes the pieces in one order, so the first that is not finished is on every host.
Task lend_in_turn(Device& device, const std::vector<Bytes>& pieces, std::size_t& next, Access access,
                  const std::function<Task(std::uint64_t, Bytes)>& use) {
  while (next < pieces.size()) {
    const std::uint64_t number = next++;
    Task loan =
        device.on_host(pieces[number], access, [&use, number](Bytes piece) { return use(number << 32, piece); });
    co_await loan;
  }
}

Task broadcast_piece(const Communicator& workers, int owner, MessageId id, Priority priority, Bytes piece) {
  Latch done;
  if (owner != workers.me()) workers.transport().receive({workers.peer(owner), id, piece.size(), piece.data()}, done);
  for (int worker = 0; owner == workers.me() && worker < workers.size(); ++worker) {
    if (worker != owner) workers.transport().send({workers.peer(worker), id, piece, priority}, done);
  }
  co_await done;
}

}  // namespace

void make_dense(Device& device, FactorKind kind, const Gradient& gradient) {
  if (gradient.factors.empty()) return;
  std::vector<ScaledFactors> pairs;
  pairs.reserve(gradient.factors.size());
  for (const Factors& factors : gradient.factors) pairs.push_back({factors});
  device.rebuild(kind, pairs, gradient.buffer, gradient.has_dense, gradient.allow_tf32);
}

Task in_pieces(Executor& executor, Device& device, std::vector<Bytes> buffers, Access access,
               std::function<Task(std::uint64_t, Bytes)> use) {
  std::vector<Bytes> pieces;
  for (Bytes rest : buffers) {
    for (; !rest.empty(); rest = rest.subspan(pieces.back().size())) {
      pieces.push_back(device.is_gpu() ? rest.first(std::min(piece_bytes, rest.size())) : rest);
    }
  }
  std::size_t next = 0;
  Latch done;
  const std::size_t lanes = std::min(device.is_gpu() ? gpu_lanes : host_lanes, pieces.size());
  for (std::size_t lane = 0; lane < lanes; ++lane)
    executor.spawn(lend_in_turn(device, pieces, next, access, use), done);
  co_await done;
}

std::size_t piece_offset_bytes(std::uint64_t parts) { return (parts >> 32) * piece_bytes; }

Task allgather_through_host(const Communicator& workers, Device& device, MessageId id, Priority priority,
                            std::vector<Bytes> parts) {
  Executor& executor = workers.transport().executor();
  Latch done;
  for (int owner = 0; workers.size() > 1 && owner < workers.size(); ++owner) {
    const auto pass = [&, owner](std::uint64_t number, Bytes piece) {
      return broadcast_piece(workers, owner, id.plus(number), priority, piece);
    };
    const Access access = owner == workers.me() ? Access::read : Access::write;
    executor.spawn(in_pieces(executor, device, {parts[owner]}, access, pass), done);
  }
  co_await done;
}

}  // namespace poseidon
