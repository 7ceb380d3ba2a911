// Opens an NCCL communicator.
#pragma once

#include <memory>

#include "core/device/driver.h"

namespace poseidon::cuda {

ByteString new_nccl_id();

/// On the calling thread's current device. The calls go to `stream`.
std::unique_ptr<Nccl> connect(ConstBytes id, int worker, int workers, Stream stream);

}  // namespace poseidon::cuda
