// From sufficient factors to a gradient, on the GPU.
#pragma once

#include <span>

#include "core/cuda/blas.h"
#include "core/cuda/handles.h"
#include "core/cuda/kernels.h"
#include "core/math/factors.h"

namespace poseidon::cuda {

/// For one stream, and one thread at a time. cuBLAS repeats its bits only if each stream has a handle of its own.
class Products {
 public:
  /// `bad_index` is pinned. TF32 and bfloat16 products need compute capability 8.
  Products(cudaStream_t stream, int capability, std::int64_t* bad_index);

  [[nodiscard]] int blas_version() const;

  void linear(std::span<const ScaledFactors> pairs, const Tensor& gradient, bool add, bool allow_tf32);
  void embedding(std::span<const ScaledFactors> pairs, const Tensor& gradient, bool add);

 private:
  struct Destroy {
    void operator()(cublasHandle_t handle) const { static_cast<void>(blas().destroy(handle)); }
  };

  [[nodiscard]] DType stack_type(std::span<const ScaledFactors> pairs, DType gradient) const;
  /// Puts one factor of every pair into the scratch, row upon row.
  std::byte* stack(std::span<const ScaledFactors> pairs, ConstTensor Factors::*factor, bool scaled, DType dtype,
                   Scratch& scratch);

  cudaStream_t stream_;
  int capability_;
  std::int64_t* bad_index_;
  std::unique_ptr<cublasContext, Destroy> blas_;
  Scratch inputs_{stream_};
  Scratch outputs_{stream_};
  Scratch sums_{stream_};
};

}  // namespace poseidon::cuda
