#pragma once

#include <poseidon/error.h>

namespace poseidon {

/// A call to CUDA, cuBLAS or NCCL has failed, so the state of the GPU is unknown.
class POSEIDON_API DriverError : public Error {
 public:
  using Error::Error;
};

}  // namespace poseidon
