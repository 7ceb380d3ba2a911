// The rotation is random signs and then a Walsh-Hadamard transform. A block is 32 rows of 8 lanes. Each lane has a
// 32-bit word of signs, and words into which its levels are packed, so no step but the transform crosses the lanes.
#include "core/code/quantiser.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "core/math/default_rounding.h"
#include "core/math/half.h"
#include "core/math/vectorised.h"

namespace poseidon {
namespace {

constexpr std::size_t block_lanes = 8;
constexpr std::size_t block_rows = quantised_block_values / block_lanes;

// Functions take these by reference, since how they are passed by value depends on the kind of CPU.
using Floats = float __attribute__((vector_size(4 * block_lanes)));
using Integers = std::int32_t __attribute__((vector_size(4 * block_lanes)));
using Bits = std::uint32_t __attribute__((vector_size(4 * block_lanes)));

struct Block {
  Floats rows[block_rows];  // NOLINT(*-c-arrays): a template's argument would lose the vector's alignment.

  void load(std::span<const float> values) {
    if (values.size() == quantised_block_values) return void(std::memcpy(rows, values.data(), sizeof(rows)));
    *this = {};
    std::memcpy(rows, values.data(), values.size_bytes());
  }
};

template <int bits>
struct Levels {
  static constexpr std::size_t per_word = 32 / bits;
  static constexpr float middle = static_cast<float>((1 << bits) - 1) / 2;

  Bits words[bits];  // NOLINT(*-c-arrays)
};

float sum_of(const Floats& each) {
  return ((each[0] + each[1]) + (each[2] + each[3])) + ((each[4] + each[5]) + (each[6] + each[7]));
}

/// Every bit of the input reaches every bit of the output. The constants are those of MurmurHash3's last step.
template <class Word>
void scramble(Word& word) {
  word = (word ^ (word >> 16)) * 0x85ebca6bU;
  word = (word ^ (word >> 13)) * 0xc2b2ae35U;
  word ^= word >> 16;
}

void flip_signs(Block& block, std::uint32_t seed, std::size_t number) {
  Bits signs = Bits{0, 1, 2, 3, 4, 5, 6, 7} + static_cast<std::uint32_t>(seed + number * block_lanes);
  scramble(signs);
#pragma GCC unroll 32
  for (std::size_t row = 0; row < block_rows; ++row) {
    block.rows[row] =
        reinterpret_cast<Floats>(reinterpret_cast<Bits>(block.rows[row]) ^ ((signs << row) & 0x80000000U));
  }
}

/// Two stages of the transform, among rows that lie `stride` apart.
template <std::size_t stride>
void mix_rows(Block& block) {
  for (std::size_t first = 0; first < block_rows; first += 4 * stride) {
    for (Floats* row = block.rows + first; row < block.rows + first + stride; ++row) {
      const Floats a = row[0] + row[stride];
      const Floats b = row[0] - row[stride];
      const Floats c = row[2 * stride] + row[3 * stride];
      const Floats d = row[2 * stride] - row[3 * stride];
      row[0] = a + c;
      row[stride] = b + d;
      row[2 * stride] = a - c;
      row[3 * stride] = b - d;
    }
  }
}

void mix_lanes(Floats& row) {
  row = __builtin_shufflevector(row, row, 1, 0, 3, 2, 5, 4, 7, 6) + row * Floats{1, -1, 1, -1, 1, -1, 1, -1};
  row = __builtin_shufflevector(row, row, 2, 3, 0, 1, 6, 7, 4, 5) + row * Floats{1, 1, -1, -1, 1, 1, -1, -1};
  row = __builtin_shufflevector(row, row, 4, 5, 6, 7, 0, 1, 2, 3) + row * Floats{1, 1, 1, 1, -1, -1, -1, -1};
}

/// Done twice, it multiplies by the block's size.
void hadamard(Block& block) {
#pragma GCC unroll 16
  for (std::size_t row = 0; row < block_rows; row += 2) {
    Floats sum = block.rows[row] + block.rows[row + 1];
    Floats difference = block.rows[row] - block.rows[row + 1];
    mix_lanes(sum);
    mix_lanes(difference);
    block.rows[row] = sum;
    block.rows[row + 1] = difference;
  }
  mix_rows<2>(block);
  mix_rows<8>(block);
}

/// Returns the levels' spacing, divided by the block's size.
template <int bits>
float round_to_levels(const Block& turned, Fit fit, Levels<bits>& levels) {
  // The spacing with the least error for normal values (J. Max, 1960), in units of their mean magnitude.
  constexpr float spacing_per_magnitude = 1.2533F * (bits == 1   ? 1.596F
                                                     : bits == 2 ? 0.996F
                                                     : bits == 4 ? 0.335F
                                                                 : 0.031F);
  // An error that is carried on and on would shrink into the subnormal numbers, which are slow.
  constexpr float least_spacing = 1e-30F;
  constexpr float middle = Levels<bits>::middle;

  Floats magnitudes{};
  for (const Floats& row : turned.rows)
    magnitudes += reinterpret_cast<Floats>(reinterpret_cast<Bits>(row) & 0x7fffffffU);
  const float spacing = sum_of(magnitudes) * (spacing_per_magnitude / quantised_block_values);
  if (!std::isfinite(spacing)) return NAN;
  if (spacing < least_spacing) return 0;

  const float inverse = 1 / spacing;
  Floats products{};
  Floats squares{};
  for (std::size_t word = 0; word < bits; ++word) {
    for (std::size_t place = 0; place < Levels<bits>::per_word; ++place) {
      const Floats value = turned.rows[word * Levels<bits>::per_word + place] * inverse;
      Integers level = __builtin_convertvector(value + (middle + 0.5F), Integers);
      level = level < 0 ? 0 : level;
      level = level > (1 << bits) - 1 ? (1 << bits) - 1 : level;
      levels.words[word] |= reinterpret_cast<Bits>(level) << (place * bits);
      const Floats rounded = __builtin_convertvector(level, Floats) - middle;
      products += rounded * value;
      squares += fit == Fit::closest ? rounded * rounded : value * value;
    }
  }
  const float ratio = sum_of(products) / sum_of(squares);
  return spacing / quantised_block_values * (fit == Fit::closest ? ratio : 1 / ratio);
}

/// sums += factor · the levels, turned back.
template <int bits>
void add_levels(const Levels<bits>& levels, float factor, std::uint32_t seed, std::size_t number,
                std::span<float> sums) {
  Block decoded;
#pragma GCC unroll 8
  for (std::size_t word = 0; word < bits; ++word) {
#pragma GCC unroll 32
    for (std::size_t place = 0; place < Levels<bits>::per_word; ++place) {
      const Bits level = (levels.words[word] >> (place * bits)) & ((1U << bits) - 1);
      decoded.rows[word * Levels<bits>::per_word + place] =
          __builtin_convertvector(reinterpret_cast<Integers>(level), Floats) - Levels<bits>::middle;
    }
  }
  hadamard(decoded);
  flip_signs(decoded, seed, number);
  const auto* const values = reinterpret_cast<const float*>(decoded.rows);
  for (std::size_t i = 0; i < sums.size(); ++i) sums[i] += factor * values[i];
}

/// Calls `visit(levels, number, its values)` for each block, with levels that are all zero.
template <class Visitor>
void for_each_block(int bits, std::span<float> values, Visitor visit) {
  const auto run = [&]<int width>(Levels<width>* /*type*/) {
    for (std::size_t number = 0; number * quantised_block_values < values.size(); ++number) {
      const std::span<float> rest = values.subspan(number * quantised_block_values);
      // The work on one block takes so long that the CPU would not fetch the next in time.
      for (std::size_t i = 2 * quantised_block_values; i < std::min(3 * quantised_block_values, rest.size()); i += 16) {
        __builtin_prefetch(rest.data() + i);
      }
      Levels<width> levels{};
      visit(levels, number, rest.first(std::min(rest.size(), quantised_block_values)));
    }
  };
  if (bits == 1) return run(static_cast<Levels<1>*>(nullptr));
  if (bits == 2) return run(static_cast<Levels<2>*>(nullptr));
  if (bits == 4) return run(static_cast<Levels<4>*>(nullptr));
  run(static_cast<Levels<8>*>(nullptr));
}

/// A seed that needs no state, so that a resumed job draws the same ones.
std::uint32_t seed_of(std::span<const float> values, std::uint32_t salt) {
  constexpr std::size_t samples = 16;
  scramble(salt);
  for (std::size_t sample = 0; sample < samples && !values.empty(); ++sample) {
    salt += std::bit_cast<std::uint32_t>(values[sample * 2654435761U % values.size()]);
    scramble(salt);
  }
  return salt;
}

}  // namespace

POSEIDON_VECTORISED
void quantise(int bits, Fit fit, std::uint32_t salt, std::span<float> values, Bytes code) {
  const DefaultRounding rounding;
  const auto put = [&](const auto& part) {
    std::memcpy(code.first(sizeof(part)).data(), &part, sizeof(part));
    code = code.subspan(sizeof(part));
  };
  const std::uint32_t seed = seed_of(values, salt);
  put(seed);
  for_each_block(bits, values, [&](auto& levels, std::size_t number, std::span<float> own) {
    Block turned;
    turned.load(own);
    flip_signs(turned, seed, number);
    hadamard(turned);
    const BFloat16 spacing(round_to_levels(turned, fit, levels));
    put(spacing);
    put(levels);
    const auto sent = static_cast<float>(spacing);
    if (std::isnan(sent)) std::ranges::fill(own, 0.0F);
    if (sent > 0) add_levels(levels, -sent, seed, number, own);
  });
}

POSEIDON_VECTORISED
void add_dequantised(int bits, ConstBytes code, float weight, std::span<float> sums) {
  const DefaultRounding rounding;
  const auto take = [&](auto& part) {
    std::memcpy(&part, code.first(sizeof(part)).data(), sizeof(part));
    code = code.subspan(sizeof(part));
  };
  std::uint32_t seed = 0;
  take(seed);
  for_each_block(bits, sums, [&](auto& levels, std::size_t number, std::span<float> own) {
    BFloat16 spacing{};
    take(spacing);
    take(levels);
    if (static_cast<float>(spacing) != 0) add_levels(levels, weight * static_cast<float>(spacing), seed, number, own);
  });
}

POSEIDON_VECTORISED
double squared_length(std::span<const float> values) {
  const DefaultRounding rounding;
  std::array<double, 32> sums{};
  for (; values.size() >= sums.size(); values = values.subspan(sums.size())) {
    for (std::size_t i = 0; i < sums.size(); ++i) sums[i] += static_cast<double>(values[i]) * values[i];
  }
  double total = 0;
  for (const float value : values) total += static_cast<double>(value) * value;
  for (const double sum : sums) total += sum;
  return total;
}

}  // namespace poseidon
