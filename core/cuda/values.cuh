// Reads and writes values of any floating-point type. The kernels are bound by memory, so they choose their types at
// run time: that costs nothing, and keeps them few.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "core/cuda/kernels.h"

namespace poseidon::cuda {

template <class Wide>
__device__ Wide load(const void* data, DType dtype, std::size_t index) {
  if (dtype == DType::float32) return static_cast<const float*>(data)[index];
  if (dtype == DType::float64) return static_cast<Wide>(static_cast<const double*>(data)[index]);
  if (dtype == DType::float16) return __half2float(static_cast<const __half*>(data)[index]);
  return __bfloat162float(static_cast<const __nv_bfloat16*>(data)[index]);
}

__device__ inline void store(Target to, std::size_t index, double value) {
  static_cast<double*>(to.data)[index] = value;
}

__device__ inline void store(Target to, std::size_t index, float value) {
  if (to.dtype == DType::float32) static_cast<float*>(to.data)[index] = value;
  if (to.dtype == DType::float16) static_cast<__half*>(to.data)[index] = __float2half_rn(value);
  if (to.dtype == DType::bfloat16) static_cast<__nv_bfloat16*>(to.data)[index] = __float2bfloat16_rn(value);
}

}  // namespace poseidon::cuda
