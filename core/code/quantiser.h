// The lossy code. It turns each block of values by a random rotation, which makes them nearly normal whatever their
// outliers, and rounds them to evenly spaced levels. A block takes 16 bits for the levels' spacing, and a few bits for
// each value. Every kind of CPU gives the same bits, and so does core/cuda/code_kernels.cu.
#pragma once

#include <cstdint>
#include <span>

#include "core/base/bytes.h"
#include "core/code/levels.h"

namespace poseidon {

constexpr std::size_t quantised_bytes(int bits, std::size_t count) {
  const std::size_t blocks = (count + quantised_block_values - 1) / quantised_block_values;
  return sizeof(std::uint32_t) + blocks * (sizeof(std::uint16_t) + quantised_block_values / 8 * bits);
}

/// Values, and the `quantised_bytes` of their code.
template <class Code>
struct CodedRun {
  int bits = 0;
  std::span<float> values;
  Code code;
};
using RunToCode = CodedRun<Bytes>;
using RunToDecode = CodedRun<ConstBytes>;

/// Writes `quantised_bytes` of code, at 1, 2, 4 or 8 bits a value, and leaves in `values` what it has rounded away. The
/// rotation follows from the values and the `salt`, which makes workers' errors independent where their values are not.
/// A block with a value that is not finite decodes to NaN, and leaves zeros.
void quantise(int bits, Fit fit, std::uint32_t salt, std::span<float> values, Bytes code);

/// sums += weight · the decoded values.
void add_dequantised(int bits, ConstBytes code, float weight, std::span<float> sums);

/// Adds the fresh values to the error that is to be coded with them. But first, in each run, the error is cut down to
/// their length. A larger one comes from a spike that the program has clipped or skipped, or from before a fall of its
/// loss scale, and would drown the next gradients. Zeros, as in the unused rows of a table, say nothing of that. So
/// `own` has the worker's own part of the fresh values, of any type, unless it has none.
void carry_error(ConstBytes own, std::span<const float> fresh, std::span<float> error);

/// It does not overflow, and the order of its sums is fixed.
double squared_length(std::span<const float> values);

}  // namespace poseidon
