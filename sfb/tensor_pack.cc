#include "sfb/tensor_pack.h"

#include <utility>

#include "core/base/serialize.h"
#include "core/gpu/nccl_group.h"
#include "core/math/tensor_view.h"

namespace poseidon {
namespace {

using Layout = std::vector<std::pair<DType, Shape>>;

/// A tensor's size, rounded up so that the next one is aligned for any type.
std::size_t padded_bytes(const Tensor& tensor) { return (tensor.size_bytes() + 7) / 8 * 8; }

}  // namespace

void TensorPack::pack(std::span<const ConstTensor> tensors) {
  tensors_.clear();
  for (const ConstTensor& tensor : tensors) tensors_.emplace_back(nullptr, tensor.dtype, tensor.shape);
  memory_.resize(size_bytes());
  lay_out();
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const Bytes place(static_cast<std::byte*>(tensors_[i].data), padded_bytes(tensors_[i]));
    device_->copy(bytes_of(tensors[i]), place.first(tensors[i].size_bytes()));
    device_->zero(place.subspan(tensors[i].size_bytes()));
  }
}

ByteString TensorPack::layout() const {
  Layout layout;
  for (const Tensor& tensor : tensors_) layout.emplace_back(tensor.dtype, tensor.shape);
  return serialize(layout);
}

Task TensorPack::allocate(ConstBytes layout) {
  tensors_.clear();
  for (const auto& [dtype, shape] : deserialize<Layout>(layout)) tensors_.emplace_back(nullptr, dtype, shape);
  co_await device_->reserve(memory_, size_bytes());
  lay_out();
}

std::size_t TensorPack::size_bytes() const {
  std::size_t sum_bytes = 0;
  for (const Tensor& tensor : tensors_) sum_bytes += padded_bytes(tensor);
  return sum_bytes;
}

void TensorPack::lay_out() {
  std::byte* next = memory_.bytes().data();
  for (Tensor& tensor : tensors_) tensor.data = std::exchange(next, next + padded_bytes(tensor));
}

Task allgather_packs(const Communicator& workers, Device& device, MessageId id, Priority priority,
                     std::vector<TensorPack>& packs, const Layouts& layouts, std::uint64_t& bytes_sent) {
  NcclGroup* const nccl_group = nccl_group_among(workers, device);
  Latch done;
  const auto share = [&](int owner) {
    if (nccl_group != nullptr) return;
    workers.transport().executor().spawn(share_through_host(workers, device, owner, id, priority, packs[owner].bytes()),
                                         done);
  };
  share(workers.me());
  bytes_sent += packs[workers.me()].bytes().size() * (workers.size() - 1);
  co_await layouts.known;
  std::vector<Bytes> parts;
  for (int worker = 0; worker < workers.size(); ++worker) {
    if (worker != workers.me()) {
      co_await packs[worker].allocate(layouts.by_worker[worker]);
      share(worker);
    }
    parts.push_back(packs[worker].bytes());
  }
  if (nccl_group != nullptr) {
    Task traffic = nccl_group->broadcast_each(id, priority, std::move(parts));
    co_await traffic;
  }
  co_await done;
}

}  // namespace poseidon
