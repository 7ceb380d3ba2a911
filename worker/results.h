// What --save and --report write.
#pragma once

#include <poseidon/poseidon.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "worker/network/network.h"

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

std::vector<std::int64_t> from_every_worker(poseidon::Session& session, std::int64_t mine);

/// The CRC-32 of the values, in the variables' order.
std::uint32_t checksum(const std::vector<Variable>& variables);

void write_weights(const poseidon::OutputFile& file, const std::vector<Variable>& variables);
void write_report(const poseidon::OutputFile& file, const Report& report, const std::vector<Traffic>& traffic);

}  // namespace worker
