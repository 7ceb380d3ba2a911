#include "sfb/parcel.h"

#include <algorithm>

#include "core/tensor_view.h"

namespace poseidon {
namespace {

/// A tensor's size, rounded up so that the next one is aligned for any type.
std::size_t padded_bytes(const Tensor& tensor) { return (tensor.size_bytes() + 7) / 8 * 8; }

}  // namespace

void Parcel::pack(std::span<const ConstTensor> tensors) {
  tensors_.clear();
  for (const ConstTensor& tensor : tensors) tensors_.emplace_back(nullptr, tensor.dtype, tensor.shape);
  lay_out();
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    auto* start = static_cast<std::byte*>(tensors_[i].data);
    std::fill(std::ranges::copy(bytes_of(tensors[i]), start).out, start + padded_bytes(tensors_[i]), std::byte{0});
  }
}

Note Parcel::label() const {
  Note label;
  for (const Tensor& tensor : tensors_) {
    write(label, tensor.dtype);
    write(label, tensor.shape.size());
    for (const std::int64_t extent : tensor.shape) write(label, extent);
  }
  return label;
}

void Parcel::prepare(ConstBytes label) {
  tensors_.clear();
  for (NoteReader reader(label); !reader.empty();) {
    Tensor& tensor = tensors_.emplace_back();
    tensor.dtype = reader.read<DType>();
    tensor.shape.resize(reader.read<std::size_t>());
    for (std::int64_t& extent : tensor.shape) extent = reader.read<std::int64_t>();
  }
  lay_out();
}

void Parcel::lay_out() {
  std::size_t size_bytes = 0;
  for (const Tensor& tensor : tensors_) size_bytes += padded_bytes(tensor);
  std::byte* next = memory_.resize(size_bytes).data();
  for (Tensor& tensor : tensors_) tensor.data = std::exchange(next, next + padded_bytes(tensor));
}

}  // namespace poseidon
