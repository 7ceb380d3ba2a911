// Views of the caller's tensors, and their element types.
#pragma once

#include <poseidon/error.h>

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

namespace poseidon {

/// Gradients have one of the four floating-point types. The collectives take the integers too.
enum class DType : std::uint8_t { float32, float64, float16, bfloat16, int8, uint8, int16, int32, int64 };

POSEIDON_API std::size_t size_of(DType dtype);
POSEIDON_API std::string_view name_of(DType dtype);

template <class T>
constexpr DType dtype_of() {
  using std::is_same_v;
  if constexpr (is_same_v<T, float>) {
    return DType::float32;
  } else if constexpr (is_same_v<T, double>) {
    return DType::float64;
  } else if constexpr (is_same_v<T, std::int8_t>) {
    return DType::int8;
  } else if constexpr (is_same_v<T, std::uint8_t>) {
    return DType::uint8;
  } else if constexpr (is_same_v<T, std::int16_t>) {
    return DType::int16;
  } else if constexpr (is_same_v<T, std::int32_t>) {
    return DType::int32;
  } else {
    static_assert(is_same_v<T, std::int64_t>, "this element type has no DType; pass one with the pointer");
    return DType::int64;
  }
}

using Shape = std::vector<std::int64_t>;

/// A view of the caller's memory: contiguous, in row-major order. Use it as `Tensor` or `ConstTensor`.
template <class Void>
struct BasicTensor {
  Void* data = nullptr;
  DType dtype = DType::float32;
  Shape shape;

  BasicTensor() = default;
  BasicTensor(Void* first, DType type, Shape extents) : data(first), dtype(type), shape(std::move(extents)) {}

  template <class T>
  BasicTensor(T* first, Shape extents) : BasicTensor(first, dtype_of<std::remove_const_t<T>>(), std::move(extents)) {}

  /// A `Tensor` converts to a `ConstTensor`.
  template <class Other, class = std::enable_if_t<std::is_convertible_v<Other*, Void*>>>
  BasicTensor(const BasicTensor<Other>& other) : BasicTensor(other.data, other.dtype, other.shape) {}

  [[nodiscard]] std::size_t count() const {
    std::size_t product = 1;
    for (const std::int64_t extent : shape) product *= static_cast<std::size_t>(extent);
    return product;
  }
  [[nodiscard]] std::size_t size_bytes() const { return count() * size_of(dtype); }
};

using Tensor = BasicTensor<void>;
using ConstTensor = BasicTensor<const void>;

/// How `Session::allreduce` combines the workers' values.
enum class Reduction : std::uint8_t { sum, mean, min, max };

}  // namespace poseidon
