// The one kernel. What it computes is in the .cu files, as plain C++ that the tests can also run on the host.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "core/cuda/check.h"

namespace poseidon::cuda {

template <class Body>
__global__ void each_index(std::size_t count, Body body) {
  const std::size_t stride = std::size_t{gridDim.x} * blockDim.x;
  for (std::size_t index = std::size_t{blockIdx.x} * blockDim.x + threadIdx.x; index < count; index += stride) {
    body(index);
  }
}

/// Calls `body(index)` for every index below `count`, in any order.
template <class Body>
void for_each(cudaStream_t stream, std::size_t count, Body body) {
  constexpr std::size_t block_threads = 256;
  constexpr std::size_t most_blocks = 16384;
  if (count == 0) return;
  const auto blocks = static_cast<unsigned>(std::min((count + block_threads - 1) / block_threads, most_blocks));
  void* arguments[] = {&count, &body};
  check(cudaLaunchKernel(each_index<Body>, dim3(blocks), dim3(block_threads), arguments, 0, stream), "a kernel launch");
}

__device__ inline void atomic_add(std::uint64_t* sum, std::uint64_t term) {
  atomicAdd(reinterpret_cast<unsigned long long*>(sum), term);
}

}  // namespace poseidon::cuda
