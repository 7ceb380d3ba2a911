// What the library needs of a tensor view, beyond the public header.
#pragma once

#include <poseidon/tensor.h>

#include <string>
#include <string_view>

#include "core/base/bytes.h"

namespace poseidon {

constexpr bool is_half(DType dtype) { return dtype == DType::float16 || dtype == DType::bfloat16; }
constexpr bool is_floating(DType dtype) { return dtype == DType::float32 || dtype == DType::float64 || is_half(dtype); }
/// The type in which floating-point values are added.
constexpr DType sum_type(DType dtype) { return is_half(dtype) ? DType::float32 : dtype; }

inline Bytes bytes_of(const Tensor& tensor) { return {static_cast<std::byte*>(tensor.data), tensor.size_bytes()}; }
inline ConstBytes bytes_of(const ConstTensor& tensor) {
  return {static_cast<const std::byte*>(tensor.data), tensor.size_bytes()};
}

/// As in "float32 [100, 500]".
std::string describe(const ConstTensor& tensor);
std::string describe(const Shape& shape);

/// Throws, with `what` as the tensor's name, unless the extents are not negative and the size fits in 63 bits.
void check_shape(const ConstTensor& tensor, std::string_view what);
/// The same, and the data must be there and aligned for its type.
void check_tensor(const ConstTensor& tensor, std::string_view what);

/// A run of values in a tensor.
struct Range {
  std::size_t begin = 0;
  std::size_t end = 0;

  [[nodiscard]] std::size_t size() const { return end - begin; }
};

/// Part `index` of `count` values that are cut into `parts` runs, which differ in size by one at most.
Range even_part(std::size_t count, std::size_t parts, std::size_t index);

/// The bytes of a run of a tensor's values.
Bytes bytes_of(const Tensor& tensor, Range range);

}  // namespace poseidon
