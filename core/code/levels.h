// What the host's lossy code and the GPU's must agree on, beyond the order of their sums. A block is 32 rows of 8
// lanes. Each lane has a 32-bit word of signs, and words into which its levels are packed.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "core/math/anywhere.h"

namespace poseidon {

/// The last block of a run is filled up with zeros.
constexpr std::size_t quantised_block_values = 256;
constexpr std::size_t block_lanes = 8;
constexpr std::size_t block_rows = quantised_block_values / block_lanes;
/// A gradient is coded in runs of so many values, each with a seed of its own.
constexpr std::size_t coded_run_values = std::size_t{1} << 16;
/// `squared_length` keeps so many sums, which take the values in turn.
constexpr std::size_t length_lanes = 32;

/// How a block's levels are spaced.
enum class Fit : std::uint8_t {
  closest,   ///< So that the error is least. The decoded values are then too short, and the rest comes late.
  unbiased,  ///< So that the error is at a right angle to the values. Carried along, it grows large at 1 bit.
};

/// An error that is carried on and on would shrink into the subnormal numbers, which are slow.
constexpr float least_spacing = 1e-30F;

/// The spacing with the least error for normal values (J. Max, 1960), from the sum of a block's magnitudes.
POSEIDON_ANYWHERE float spacing_for(int bits, float magnitudes) {
  const float per_deviation = bits == 1 ? 1.596F : bits == 2 ? 0.996F : bits == 4 ? 0.335F : 0.031F;
  return magnitudes * (1.2533F * per_deviation / quantised_block_values);
}

/// What a block keeps as its spacing, once its values are rounded. The sums are those that `fit` needs.
POSEIDON_ANYWHERE float fitted_spacing(Fit fit, float spacing, float products, float squares) {
  const float ratio = products / squares;
  return spacing / quantised_block_values * (fit == Fit::closest ? ratio : 1 / ratio);
}

template <class Lanes>
POSEIDON_ANYWHERE float sum_of_lanes(const Lanes& each) {
  return ((each[0] + each[1]) + (each[2] + each[3])) + ((each[4] + each[5]) + (each[6] + each[7]));
}

/// Every bit of the input reaches every bit of the output. The constants are those of MurmurHash3's last step.
template <class Word>
POSEIDON_ANYWHERE void scramble(Word& word) {
  word = (word ^ (word >> 16)) * 0x85ebca6bU;
  word = (word ^ (word >> 13)) * 0xc2b2ae35U;
  word ^= word >> 16;
}

/// A seed that needs no state, so that a resumed job draws the same ones.
POSEIDON_ANYWHERE std::uint32_t seed_of(const float* values, std::size_t count, std::uint32_t salt) {
  constexpr std::size_t samples = 16;
  scramble(salt);
  for (std::size_t sample = 0; sample < samples && count > 0; ++sample) {
    std::uint32_t bits = 0;
    memcpy(&bits, values + sample * 2654435761U % count, sizeof(bits));
    salt += bits;
    scramble(salt);
  }
  return salt;
}

}  // namespace poseidon
