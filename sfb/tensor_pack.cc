#include "sfb/tensor_pack.h"

#include <utility>

#include "core/math/tensor_view.h"

namespace poseidon {
namespace {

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
  ByteString layout;
  for (const Tensor& tensor : tensors_) {
    write(layout, tensor.dtype);
    write(layout, tensor.shape.size());
    for (const std::int64_t extent : tensor.shape) write(layout, extent);
  }
  return layout;
}

Task TensorPack::allocate(ConstBytes layout) {
  tensors_.clear();
  for (ByteReader reader(layout); !reader.empty();) {
    Tensor& tensor = tensors_.emplace_back();
    tensor.dtype = reader.read<DType>();
    tensor.shape.resize(reader.read<std::size_t>());
    for (std::int64_t& extent : tensor.shape) extent = reader.read<std::int64_t>();
  }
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

}  // namespace poseidon
