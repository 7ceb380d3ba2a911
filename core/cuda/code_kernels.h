// The kernels of compression, for core/code/quantiser.h and core/math/split.h. Each call queues its work on the stream.
// All values and codes get the bits that the host gives them, but for those within a NaN.
#pragma once

#include <vector>

#include "core/code/levels.h"
#include "core/cuda/kernels.h"
#include "core/math/split.h"

namespace poseidon::cuda {

/// The code need not be aligned.
template <class Byte>
struct CodedValues {
  float* values;
  std::size_t count;
  Byte* code;
  int bits;
};

void quantise(cudaStream_t stream, Fit fit, std::uint32_t salt, const std::vector<CodedValues<std::byte>>& runs);
void add_dequantised(cudaStream_t stream, float weight, const std::vector<CodedValues<const std::byte>>& runs);

/// How many doubles of scratch the next function needs.
std::size_t scratch_to_carry(std::size_t count);
/// `own` has `own_value_bytes` for each value, which may be 0.
void carry_error(cudaStream_t stream, const std::byte* own, std::size_t own_value_bytes, const float* fresh,
                 float* error, std::size_t count, double* scratch);

/// How many doubles of scratch the next function needs, if it is to have results.
std::size_t scratch_to_apply(const std::vector<Split>& splits);
/// The order of a result's terms is fixed, but is not the host's.
void apply(cudaStream_t stream, SplitAction action, const std::vector<Split>& splits, double* results, double* scratch);

}  // namespace poseidon::cuda
