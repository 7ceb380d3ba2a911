// Measures the rates from which the planner predicts.
#pragma once

#include "core/scheme/cost.h"
#include "runtime/job/job.h"

namespace poseidon {

/// As `Job::rates`, for the workers' GPUs and the traffic among them.
GpuRates measure_gpu_rates(Job& job, Device& gpu);

constexpr const char* probe_call = "the planner's measurements";
/// The workers start together. Returns the slowest one's best time.
double slowest_best_s(Job& job, int tries, const std::function<void()>& action);

/// A collective, for `Rates::unlike_rounding`. It takes this worker's `Device::kind`, and a checksum of some products.
std::string find_unlike_rounding(Job& job, const std::string& kind, std::uint64_t sum = 0);

}  // namespace poseidon
