// Names a GPU and its streams, without any CUDA header.
#pragma once

struct CUstream_st;  // NOLINT(readability-identifier-naming)

namespace poseidon {

/// A `cudaStream_t`. Null is the legacy default stream. A model in host memory ignores it.
using Stream = CUstream_st*;

/// Says that a model's weights, gradients and factors all lie on one GPU. A worker uses one GPU for all its models.
struct Gpu {
  /// CUDA's number for it, as a rule `Session::take_gpu()`.
  int index = 0;
  /// The stream that has written the weights.
  Stream stream = nullptr;
};

}  // namespace poseidon
