// The steps in which the workers bring their GPUs into a job.
#pragma once

#include <string>
#include <vector>

#include "core/device/device.h"
#include "runtime/job/collectives.h"

namespace poseidon {

/// A collective. Opens the GPU, whose work then follows `gpu.stream`.
GpuDevice& open_gpus(Job& job, Collectives& collectives, const Gpu& gpu);

/// A collective, once a job. Connects the GPUs over NCCL, unless two workers share one.
void join_gpus(Job& job, Collectives& collectives, GpuDevice& gpu);

/// Waits until the device has done the work so far. `what` names that in an error.
void catch_up(Job& job, Device& device, const std::string& what);

std::vector<std::uint64_t> checksums_on(Job& job, Device& device, Stream stream,
                                        const std::vector<ConstTensor>& tensors);

}  // namespace poseidon
