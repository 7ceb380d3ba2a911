// Turns the libraries' results into errors.
#pragma once

#include <cuda_runtime_api.h>

#include <string>

#include "core/device/driver_error.h"

namespace poseidon::cuda {

inline void check(cudaError_t result, const char* call) {
  if (result == cudaSuccess) return;
  std::string text = std::string("CUDA failed in ") + call + ": " + cudaGetErrorString(result);
  if (result == cudaErrorMemoryAllocation) {
    text += ". Poseidon's buffers need room beside what the framework has reserved; use_sfb=false needs the least";
  }
  throw DriverError(text);
}

/// For destructors. After a fault, or while the process exits, every call fails, and the driver frees everything.
inline void forgive(cudaError_t /*result*/) {}

}  // namespace poseidon::cuda
