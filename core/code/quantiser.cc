// The rotation is random signs and then a Walsh-Hadamard transform. No step but the transform crosses a block's lanes.
#include "core/code/quantiser.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "core/math/combine.h"
#include "core/math/default_rounding.h"
#include "core/math/half.h"
#include "core/math/vectorised.h"

namespace poseidon {
namespace {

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
  constexpr float middle = Levels<bits>::middle;

  Floats magnitudes{};
  for (const Floats& row : turned.rows)
    magnitudes += reinterpret_cast<Floats>(reinterpret_cast<Bits>(row) & 0x7fffffffU);
  const float spacing = spacing_for(bits, sum_of_lanes(magnitudes));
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
  return fitted_spacing(fit, spacing, sum_of_lanes(products), sum_of_lanes(squares));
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

}  // namespace

POSEIDON_VECTORISED
void quantise(int bits, Fit fit, std::uint32_t salt, std::span<float> values, Bytes code) {
  const DefaultRounding rounding;
  const auto put = [&](const auto& part) {
    std::memcpy(code.first(sizeof(part)).data(), &part, sizeof(part));
    code = code.subspan(sizeof(part));
  };
  const std::uint32_t seed = seed_of(values.data(), values.size(), salt);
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

void carry_error(ConstBytes own, std::span<const float> fresh, std::span<float> error) {
  const DefaultRounding rounding;
  for (std::size_t begin = 0; begin < fresh.size(); begin += coded_run_values) {
    const std::size_t count = std::min(coded_run_values, fresh.size() - begin);
    const std::size_t value_bytes = own.size() / fresh.size();
    const auto is_zero = [](std::byte each) { return each == std::byte{0}; };
    const bool has_zeros =
        !own.empty() && std::ranges::all_of(own.subspan(begin * value_bytes, count * value_bytes), is_zero);
    const double room = squared_length(fresh.subspan(begin, count));
    const double owed = squared_length(error.subspan(begin, count));
    const Bytes sum = std::as_writable_bytes(error.subspan(begin, count));
    const std::array terms{Term{std::as_bytes(fresh.subspan(begin)).data()},
                           Term{sum.data(), owed > room && !has_zeros ? std::sqrt(room / owed) : 1}};
    combine(Operation::sum, DType::float32, terms, 1, sum);
  }
}

POSEIDON_VECTORISED
double squared_length(std::span<const float> values) {
  const DefaultRounding rounding;
  std::array<double, length_lanes> sums{};
  for (; values.size() >= sums.size(); values = values.subspan(sums.size())) {
    for (std::size_t i = 0; i < sums.size(); ++i) sums[i] += static_cast<double>(values[i]) * values[i];
  }
  double total = 0;
  for (const float value : values) total += static_cast<double>(value) * value;
  for (const double sum : sums) total += sum;
  return total;
}

}  // namespace poseidon
