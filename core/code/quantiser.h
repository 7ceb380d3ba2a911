// The lossy code. It turns each block of values by a random rotation, which makes them nearly normal whatever their
// outliers, and rounds them to evenly spaced levels. A block takes 16 bits for the levels' spacing, and a few bits for
// each value. Every kind of CPU gives the same bits.
#pragma once

#include <cstdint>
#include <span>

#include "core/base/bytes.h"

namespace poseidon {

/// The last block of a run is filled up with zeros.
constexpr std::size_t quantised_block_values = 256;

constexpr std::size_t quantised_bytes(int bits, std::size_t count) {
  const std::size_t blocks = (count + quantised_block_values - 1) / quantised_block_values;
  return sizeof(std::uint32_t) + blocks * (sizeof(std::uint16_t) + quantised_block_values / 8 * bits);
}

/// How a block's levels are spaced.
enum class Fit : std::uint8_t {
  closest,   ///< So that the error is least. The decoded values are then too short, and the rest comes late.
  unbiased,  ///< So that the error is at a right angle to the values. Carried along, it grows large at 1 bit.
};

/// Writes `quantised_bytes` of code, at 1, 2, 4 or 8 bits a value, and leaves in `values` what it has rounded away. The
/// rotation follows from the values and the `salt`, which makes workers' errors independent where their values are not.
/// A block with a value that is not finite decodes to NaN, and leaves zeros.
void quantise(int bits, Fit fit, std::uint32_t salt, std::span<float> values, Bytes code);

/// sums += weight · the decoded values.
void add_dequantised(int bits, ConstBytes code, float weight, std::span<float> sums);

/// It does not overflow, and the order of its sums is fixed.
double squared_length(std::span<const float> values);

}  // namespace poseidon
