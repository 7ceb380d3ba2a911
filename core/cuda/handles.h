// Owners of CUDA's resources.
#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <type_traits>
#include <utility>

#include "core/cuda/allocator.h"
#include "core/cuda/check.h"

namespace poseidon::cuda {

template <auto Destroy>
struct Destroyer {
  void operator()(auto* handle) const { forgive(Destroy(handle)); }
};

using OwnedStream = std::unique_ptr<std::remove_pointer_t<cudaStream_t>, Destroyer<cudaStreamDestroy>>;
using OwnedEvent = std::unique_ptr<std::remove_pointer_t<cudaEvent_t>, Destroyer<cudaEventDestroy>>;
using OwnedPinned = std::unique_ptr<std::byte, Destroyer<cudaFreeHost>>;

/// Memory for the work of one stream, which grows and is kept.
class Scratch {
 public:
  explicit Scratch(cudaStream_t stream) : stream_(stream) {}
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() {
    if (data_ != nullptr) forgive(cudaFreeAsync(data_, stream_));
  }

  /// What it held may be lost.
  template <class T = std::byte>
  T* take(std::size_t count) {
    if (count * sizeof(T) > size_bytes_) {
      size_bytes_ = 0;
      if (data_ != nullptr) check(cudaFreeAsync(std::exchange(data_, nullptr), stream_), "cudaFreeAsync");
      data_ = allocate_async(count * sizeof(T), stream_);
      size_bytes_ = count * sizeof(T);
    }
    return static_cast<T*>(data_);
  }

 private:
  cudaStream_t stream_;
  void* data_ = nullptr;
  std::size_t size_bytes_ = 0;
};

}  // namespace poseidon::cuda
