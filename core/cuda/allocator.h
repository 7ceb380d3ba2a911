// Takes a GPU's memory, of which a framework may hold much more than it uses.
#pragma once

#include <cuda_runtime_api.h>

#include <atomic>

#include "core/cuda/check.h"
#include "core/device/driver.h"

namespace poseidon::cuda {

inline std::atomic<EmptyCache> empty_frameworks_cache = nullptr;

/// In the order of the stream.
inline void* allocate_async(std::size_t size_bytes, cudaStream_t stream) {
  void* memory = nullptr;
  cudaError_t result = cudaMallocAsync(&memory, size_bytes, stream);
  if (const EmptyCache empty_cache = empty_frameworks_cache; result == cudaErrorMemoryAllocation && empty_cache) {
    empty_cache();
    result = cudaMallocAsync(&memory, size_bytes, stream);
  }
  check(result, "cudaMallocAsync");
  return memory;
}

}  // namespace poseidon::cuda
