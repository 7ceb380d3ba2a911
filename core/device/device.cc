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

/// In every other site, one worker gets the piece from its owner, and passes it on.
Task share_piece(const Communicator& workers, int owner, MessageId id, Priority priority, Bytes piece) {
  Transport& transport = workers.transport();
  const auto source_in = [&](const std::vector<int>& site) {
    return workers.site_numbers()[site.front()] == workers.site_numbers()[owner] ? owner : site[owner % site.size()];
  };
  const int source = source_in(workers.own_site());
  std::vector<int> targets;
  if (source == workers.me()) targets = workers.own_site();
  for (const std::vector<int>& site : workers.sites()) {
    if (owner == workers.me()) targets.push_back(source_in(site));
  }
  std::erase(targets, workers.me());

  Latch done;
  for (const int target : targets) {
    const std::size_t released_bytes = owner == workers.me() ? piece.size() : 0;
    transport.send(eager(Outgoing{workers.peer(target), id, piece, priority, released_bytes}), done);
  }
  const auto pass_on = [&](std::size_t offset, ConstBytes fragment) {
    for (const int target : targets) transport.release(workers.peer(target), id, offset + fragment.size());
  };
  const int from = workers.peer(source == workers.me() ? owner : source);
  if (owner != workers.me()) transport.receive(eager(Incoming{from, id, piece.size(), piece.data(), pass_on}), done);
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

Task share_through_host(const Communicator& workers, Device& device, int owner, MessageId id, Priority priority,
                        Bytes bytes) {
  const auto pass = [&workers, owner, id, priority](std::uint64_t number, Bytes piece) {
    // A worker may pass on the pieces of several owners.
    return share_piece(workers, owner, id.plus(number + (static_cast<std::uint64_t>(owner) << 8)), priority, piece);
  };
  if (workers.size() == 1) bytes = {};
  const Access access = owner == workers.me() ? Access::read : Access::write;
  return in_pieces(workers.transport().executor(), device, {bytes}, access, pass);
}

Task allgather_through_host(const Communicator& workers, Device& device, MessageId id, Priority priority,
                            std::vector<Bytes> parts) {
  Latch done;
  for (int owner = 0; owner < workers.size(); ++owner) {
    workers.transport().executor().spawn(share_through_host(workers, device, owner, id, priority, parts[owner]), done);
  }
  co_await done;
}

}  // namespace poseidon
