#include "sfb/allgather.h"

#include "core/gpu/nccl_group.h"

namespace poseidon {
namespace {

Task broadcast_piece(const Communicator& workers, int owner, MessageId id, Priority priority, Bytes piece) {
  Latch done;
  if (owner != workers.me()) workers.transport().receive({workers.peer(owner), id, piece.size(), piece.data()}, done);
  for (int worker = 0; owner == workers.me() && worker < workers.size(); ++worker) {
    if (worker != owner) workers.transport().send({workers.peer(worker), id, piece, priority}, done);
  }
  co_await done;
}

Task allgather_on_host(const Communicator& workers, Device& device, MessageId id, Priority priority,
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

}  // namespace

Task allgather_packs(const Communicator& workers, Device& device, MessageId id, Priority priority,
                     std::vector<TensorPack>& packs, std::vector<ConstBytes> layouts, std::uint64_t& bytes_sent) {
  std::vector<Bytes> parts;
  for (int worker = 0; worker < workers.size(); ++worker) {
    if (worker != workers.me()) co_await packs[worker].allocate(layouts[worker]);
    parts.push_back(packs[worker].bytes());
  }
  bytes_sent += parts[workers.me()].size() * (workers.size() - 1);
  NcclGroup* nccl_group = device.nccl_group();
  Task traffic = nccl_group != nullptr ? nccl_group->broadcast_each(id, priority, std::move(parts))
                                       : allgather_on_host(workers, device, id, priority, std::move(parts));
  co_await traffic;
}

}  // namespace poseidon
