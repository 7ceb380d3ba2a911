// The element-wise kernels. The vector code is chosen when the program starts, and every choice rounds alike.
#pragma once

#include <poseidon/tensor.h>

#include <cstddef>
#include <span>

#include "core/base/bytes.h"

namespace poseidon {

enum class Operation : std::uint8_t { sum, min, max };

struct Term {
  const std::byte* values = nullptr;
  /// A term of weight 0 is not read. Other weights matter to floating-point sums alone.
  double weight = 1;
};

/// out = (weight₀·values₀ + weight₁·values₁ + …) / divisor, strictly from left to right, or the terms' minimum or
/// maximum, in which NaN wins. With no term to read, `out` is zero. `out` may be one of the terms.
/// The 16-bit types are summed in float32 and rounded once. Integer sums wrap around.
void combine(Operation operation, DType dtype, std::span<const Term> terms, double divisor, Bytes out);

/// to = scale · from, for `count` values of any two floating-point types.
void convert(DType from_dtype, const void* from, DType to_dtype, void* to, std::size_t count, double scale = 1);

/// to += scale · from, where `to` is float32 or float64.
void add_scaled(DType from_dtype, const void* from, DType to_dtype, void* to, std::size_t count, double scale);

/// The CRC-32 of the bytes, after others whose CRC-32 is `start`.
std::uint32_t crc32_of(ConstBytes bytes, std::uint32_t start = 0);

}  // namespace poseidon
