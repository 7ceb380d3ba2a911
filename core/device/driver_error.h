// The error for a failed call to CUDA, cuBLAS or NCCL, after which the state of the GPU is unknown.
#pragma once

#include <poseidon/error.h>

namespace poseidon {

class POSEIDON_API DriverError : public Error {
 public:
  using Error::Error;
};

}  // namespace poseidon
