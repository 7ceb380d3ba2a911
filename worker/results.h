// What --save and --report write.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "worker/network/network.h"
#include "worker/output_file.h"

namespace worker {

struct Report {
  int workers = 0;
  int servers = 0;
  int threads = 0;
  std::int64_t batch = 0;
  std::int64_t steps = 0;
  std::int64_t test_samples = 0;
  double test_accuracy = 0;
  double test_loss = 0;
  std::optional<double> median_step_ms = {};
  std::vector<std::int64_t> trained_samples = {};  ///< One a worker.
  std::vector<std::int64_t> checksums = {};        ///< One a worker.
};

/// The CRC-32 of the values, as `write_safetensors` lays them out.
std::uint32_t checksum(const std::vector<Variable>& variables);

void write_safetensors(const OutputFile& file, const std::vector<Variable>& variables);
void write_report(const OutputFile& file, const Report& report, const std::vector<Traffic>& traffic);

}  // namespace worker
