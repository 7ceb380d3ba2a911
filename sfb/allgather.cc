#include "sfb/allgather.h"

#include "core/gpu/nccl_group.h"

namespace poseidon {
namespace {

Task pass_piece(const Communicator& workers, int owner, MessageId id, Priority priority, Bytes piece) {
  Latch done;
  if (owner != workers.me()) workers.transport().receive({workers.peer(owner), id, piece.size(), piece.data()}, done);
  for (int worker = 0; owner == workers.me() && worker < workers.size(); ++worker) {
    if (worker != owner) workers.transport().send({workers.peer(worker), id, piece, priority}, done);
  }
  co_await done;
}

Task send_through_host(const Communicator& workers, Device& device, MessageId id, Priority priority,
                       std::vector<Bytes> parts) {
  Executor& executor = workers.transport().executor();
  Latch done;
  for (int owner = 0; workers.size() > 1 && owner < workers.size(); ++owner) {
    const auto pass = [&, owner](std::uint64_t number, Bytes piece) {
      return pass_piece(workers, owner, id.plus(number), priority, piece);
    };
    const Access access = owner == workers.me() ? Access::read : Access::write;
    executor.spawn(in_pieces(executor, device, {parts[owner]}, access, pass), done);
  }
  co_await done;
}

}  // namespace

Task send_to_all(const Communicator& workers, Device& device, MessageId id, Priority priority,
                 std::vector<Parcel>& parcels, std::vector<ConstBytes> labels, std::uint64_t& bytes_sent) {
  std::vector<Bytes> parts;
  for (int worker = 0; worker < workers.size(); ++worker) {
    if (worker != workers.me()) co_await parcels[worker].prepare(labels[worker]);
    parts.push_back(parcels[worker].bytes());
  }
  bytes_sent += parts[workers.me()].size() * (workers.size() - 1);
  Fabric* fabric = device.fabric();
  Task traffic = fabric != nullptr ? fabric->broadcast_each(id, priority, std::move(parts))
                                   : send_through_host(workers, device, id, priority, std::move(parts));
  co_await traffic;
}

}  // namespace poseidon
