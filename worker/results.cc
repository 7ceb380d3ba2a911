#include "worker/results.h"

#include <fmt/format.h>
#include <zlib.h>
#include <nlohmann/json.hpp>

#include <ostream>

namespace worker {

using Json = nlohmann::ordered_json;

std::vector<std::int64_t> from_every_worker(poseidon::Session& session, std::int64_t mine) {
  std::vector<std::int64_t> all(session.size());
  session.allgather({&mine, {1}}, {all.data(), {session.size()}});
  return all;
}

std::uint32_t checksum(const std::vector<Variable>& variables) {
  uLong sum = 0;
  for (const Variable& variable : variables) {
    sum = crc32_z(sum, reinterpret_cast<const Bytef*>(variable.values.data()), variable.values.span().size_bytes());
  }
  return static_cast<std::uint32_t>(sum);
}

void write_weights(const poseidon::OutputFile& file, const std::vector<Variable>& variables) {
  poseidon::NamedTensors weights;
  for (const Variable& variable : variables) weights[variable.name] = variable.weights();
  file.write_safetensors(weights);
}

void write_report(const poseidon::OutputFile& file, const Report& report, const std::vector<Traffic>& traffic) {
  Json json = {{"workers", report.workers},
               {"servers", report.servers},
               {"threads", report.threads},
               {"batch", report.batch},
               {"steps", report.steps},
               {"median_step_ms", report.median_step_ms ? Json(*report.median_step_ms) : Json()},
               {"test_samples", report.test_samples},
               {"test_accuracy", report.test_accuracy},
               {"test_loss", report.test_loss},
               {"trained_samples", report.trained_samples}};
  for (const std::int64_t sum : report.checksums) json["checksums"].push_back(fmt::format("{:08x}", sum));
  for (const auto& [layer, bytes_sent] : traffic) {
    json["layers"].push_back({{"name", layer.name},
                              {"scheme", layer.scheme},
                              {"bytes_sent", bytes_sent},
                              {"bytes_per_step", layer.bytes_per_step}});
  }
  file.write([&](std::ostream& out) { out << json.dump(2) << '\n'; });
}

}  // namespace worker
