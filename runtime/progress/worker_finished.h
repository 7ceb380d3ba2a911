// The one failure of a job that an adapter has a remedy for.
#pragma once

#include <poseidon/error.h>

namespace poseidon {

/// A worker has finished while others still needed it, as when the workers' data is uneven.
class POSEIDON_API WorkerFinished : public JobFailed {
 public:
  using JobFailed::JobFailed;
};

}  // namespace poseidon
