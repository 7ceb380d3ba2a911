// The lossless code. It cuts float32 values into blocks, and gives each block the shortest form that keeps every bit:
// nothing for zeros, a 16-bit type if all values fit one, and four bits for each exponent if those lie close together.
#pragma once

#include <poseidon/tensor.h>

#include <span>

#include "core/base/bytes.h"

namespace poseidon {

/// A run of values may be unpacked in parts, if all but the last have a multiple of this many.
constexpr std::size_t packed_block_values = 128;

constexpr std::size_t most_packed_bytes(std::size_t count) {
  return count * sizeof(float) + 2 * (count / packed_block_values + 1);
}

/// Returns how many bytes of `code` it has used.
std::size_t pack(std::span<const float> values, bool packs_exponents, Bytes code);
/// Fills `values` from the front of `code`, and returns the rest of that.
ConstBytes unpack(ConstBytes code, std::span<float> values);

/// Whether float32 values, as far as a sample shows, all fit a 16-bit type. Zeros alone show nothing.
bool look_16_bit(const ConstTensor& values);

}  // namespace poseidon
